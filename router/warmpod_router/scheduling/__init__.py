"""Chooses a pod for each leg of a request. It does no I/O, so the simulator runs it too."""
