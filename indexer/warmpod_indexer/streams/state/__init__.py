"""The state machines of an event stream. They take messages and clock readings, and do no I/O."""
