"""What the scheduler keeps between messages: load, routed prefixes and learned speeds."""
