"""Who gets a request. Nothing here does I/O: it takes values and a clock reading, so the simulator runs it too."""
