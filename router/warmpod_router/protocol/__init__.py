"""The inference APIs: routes, bodies, usage and errors."""
