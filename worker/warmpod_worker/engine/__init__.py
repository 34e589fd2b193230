"""The engine's core, without I/O: sequences, the two cache layouts, the scheduler and the cost model."""
