"""The prompts that were sent to a target since its last event batch, and so cannot be in the index yet."""

from bisect import bisect_left
from collections import deque

from warmpod_router.scheduling.state.prefix_tree import Keys

_MOST_PROMPTS = 16


class UnconfirmedPrefixes:
    def __init__(self) -> None:
        self._seq: int | None = None
        self._sent: deque[Keys] = deque(maxlen=_MOST_PROMPTS)

    def note_sent(self, keys: Keys, seq: int | None) -> None:
        if seq != self._seq:
            self._seq = seq
            self._sent.clear()
        self._sent.append(keys)

    def held_blocks(self, keys: Keys, seq: int | None) -> int:
        """How many of `keys` those prompts start with. `seq` is the target's last batch now."""
        return max((_common_blocks(keys, sent) for sent in self._sent if seq == self._seq), default=0)


def _common_blocks(one: Keys, other: Keys) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda block: one[block] != other[block])
