"""The gRPC contracts, and the code that `make protos` generates from them."""
