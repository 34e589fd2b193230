"""What crosses a wire: gRPC contracts, KV events, ZMQ framing, HTTP plumbing and OpenAI errors."""
