"""Live batches that wait while earlier ones are fetched."""

from warmpod_proto.kv.framing import Message

MAX_BYTES = 4 << 20
_OVERHEAD_BYTES = 256


class Backlog:
    """When it is full the oldest batches are dropped, and the stream then sees an ordinary gap."""

    def __init__(self) -> None:
        self._by_seq: dict[int, Message] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._by_seq)

    def add(self, message: Message) -> bool:
        """Returns whether it overflowed."""
        self.pop(message.seq)
        self._by_seq[message.seq] = message
        self._bytes += len(message.payload) + _OVERHEAD_BYTES
        kept = len(self._by_seq)
        while self._bytes > MAX_BYTES and len(self._by_seq) > 1:
            self.pop(next(iter(self._by_seq)))
        return len(self._by_seq) < kept

    def pop(self, seq: int) -> Message | None:
        message = self._by_seq.pop(seq, None)
        if message is not None:
            self._bytes -= len(message.payload) + _OVERHEAD_BYTES
        return message

    def take_all(self) -> list[Message]:
        """In order of arrival."""
        messages = list(self._by_seq.values())
        self._by_seq, self._bytes = {}, 0
        return messages
