"""The serving pods: which exist, which are healthy, what they serve and how busy they are."""
