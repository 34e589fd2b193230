"""The scheduler on the real clock and the real fleet."""
