"""The scoring API, over HTTP and gRPC."""
