"""The ZMQ sockets that feed the state machines in `state`."""

from warmpod_indexer.streams.sockets.curve import Curve

__all__ = ["Curve"]
