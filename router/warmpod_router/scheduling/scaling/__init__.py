"""How many pods are needed, what losing one would cost, and what to prefill ahead of a change."""
