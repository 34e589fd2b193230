"""A typed client for the scoring API, over gRPC or HTTP."""
