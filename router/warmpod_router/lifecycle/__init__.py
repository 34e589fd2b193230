"""A request from its arrival to its end, the same for the proxy and the endpoint picker."""
