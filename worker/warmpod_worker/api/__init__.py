"""The worker's HTTP surface: OpenAI's routes, and vLLM's additions to them."""
