"""KV events as they cross a wire: their encoding, their ZMQ frames, and the publisher."""
