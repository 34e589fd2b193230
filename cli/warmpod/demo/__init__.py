"""`warmpod demo`: a small fleet of real processes on this machine."""
