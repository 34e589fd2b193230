"""A KV-cache-aware router and indexer for LLM fleets."""
