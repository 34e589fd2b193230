"""What runs in a serving pod: the engine, its models and the sidecar."""
