"""Tells what a closed connection left in a socket's queue from a new connection's messages. No I/O.

ZMQ names a connection only by its descriptor, and the next connection often gets the same number.
"""

from warmpod_proto.kv.framing import Message

_LEFTOVERS_PER_PEER = 256


class Connections:
    def __init__(self) -> None:
        self._last: dict[int, tuple[bytes, int]] = {}
        """The topic and number of each open connection's last message."""
        self._closed: dict[int, tuple[bytes, int] | None] = {}
        """The same for closed ones, until the queue has been emptied."""
        self._reused: set[int] = set()
        self._most_leftovers = 0

    def continues(self, descriptor: int, message: Message) -> bool:
        """Whether the message follows the last one on its descriptor. If not, its connection may be a new one."""
        return _follows(self._last.get(descriptor), message)

    def admit(self, descriptor: int, message: Message) -> bool:
        """False for a leftover, which must not be taken for a live pod's message."""
        if self._closed:
            self._most_leftovers -= 1
            if self._most_leftovers < 0:
                self.drained()
            elif descriptor in self._closed and (
                descriptor not in self._reused or _follows(self._closed[descriptor], message)
            ):
                return False
        self._last[descriptor] = message.topic, message.seq
        return True

    def opened(self, descriptor: int | None) -> None:
        """None where ZMQ does not tell the descriptor, as on a dialled socket."""
        self._reused |= self._closed.keys() if descriptor is None else self._closed.keys() & {descriptor}

    def closed(self, descriptor: int, peers: int) -> None:
        self._closed[descriptor] = self._last.pop(descriptor, None) or self._closed.get(descriptor)
        self._reused.discard(descriptor)
        self._most_leftovers = _LEFTOVERS_PER_PEER * (peers + 1)

    def drained(self) -> None:
        self._closed.clear()
        self._reused.clear()


def _follows(last: tuple[bytes, int] | None, message: Message) -> bool:
    # A sidecar's heartbeats repeat the last number.
    return last is not None and message.topic == last[0] and message.seq >= max(last[1], 1)
