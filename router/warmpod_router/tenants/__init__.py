"""Teams that share a fleet: who they are, their limits, and their usage."""
