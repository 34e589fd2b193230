"""Who holds what: request to tokens to keys, the index, event streams, discovery and the scoring API."""
