"""The prompts that were sent to a target since its last event batch, and so cannot be in the index yet."""

from collections import deque

from warmpod_router.scheduling.state.prefix_tree import Keys, common_length

_MOST_PROMPTS, _MOST_BLOCKS = 16, 2**15


class UnconfirmedPrefixes:
    def __init__(self) -> None:
        self._seq: int | None = None
        self._sent: deque[Keys] = deque(maxlen=_MOST_PROMPTS)

    def note_sent(self, keys: Keys, seq: int | None) -> None:
        if seq != self._seq:
            self._seq = seq
            self._sent.clear()
        self._sent.append(keys[:_MOST_BLOCKS] if len(keys) > _MOST_BLOCKS else keys)
        while sum(map(len, self._sent)) > _MOST_BLOCKS:
            self._sent.popleft()

    def held_blocks(self, keys: Keys, seq: int | None) -> int:
        """How many of `keys` those prompts start with. `seq` is the target's last batch now."""
        return max((common_length(keys, sent) for sent in self._sent if seq == self._seq), default=0)
