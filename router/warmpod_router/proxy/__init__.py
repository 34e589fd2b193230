"""The OpenAI-compatible proxy on the inference port."""
