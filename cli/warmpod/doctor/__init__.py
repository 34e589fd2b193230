"""`warmpod doctor`: probes each pod, and names what keeps its cache hits from being predicted."""
