"""An estimate of a cache that is made of slots, as in llama.cpp's server, from the requests that were sent there.

A slot holds one sequence. A request takes an idle slot and hits their common prefix, to the token. A sequence that
leaves its slot goes to a cache in RAM, from which one later request can take it.
"""

from collections import deque
from typing import NamedTuple

_TOKEN_BYTES = 8
# A slot is chosen for its content if it has over this share of the prompt. Otherwise the least recently used one is.
_LEAST_SHARE_OF_PROMPT = 0.1
# A chosen slot that keeps less than this share of its sequence is saved first, and may get a better one from RAM.
_SAVED_BELOW_SHARE = 0.5
# A sequence in RAM is used only by a prompt that keeps this share of it.
_LEAST_SHARE_OF_SAVED = 0.25
# The server does not report the size of its cache in RAM. Its default of 8 GiB holds this much of a 4B model.
_SAVED_TOKENS, _SAVED_SEQUENCES = 65_536, 256


class SlotLayout(NamedTuple):
    slots: int
    clears_idle: bool
    """Whether each new request moves the sequences of all idle slots to RAM."""


class _SlotSequence(NamedTuple):
    prompt: bytes = b""
    length: int = 0
    """In tokens, with the generated ones, whose ids are not known."""


class _SlotChoice(NamedTuple):
    slot: int | None
    """An index into the idle slots. None if all are busy."""
    saves: bool
    restores: _SlotSequence | None
    common: int


class SlotCache:
    """Prompts are packed token ids. A request is named by any number."""

    def __init__(self, layout: SlotLayout) -> None:
        self.layout = layout
        self._idle = [_SlotSequence()] * layout.slots
        """Least recently used first."""
        self._busy: dict[int, bytes] = {}
        self._deferred: dict[int, bytes] = {}
        self._saved: deque[_SlotSequence] = deque()

    def hit(self, prompt: bytes) -> int:
        """The last token is always computed."""
        return max(0, min(self._choose(prompt).common, len(prompt) // _TOKEN_BYTES - 1))

    def start(self, request: int, prompt: bytes) -> None:
        choice = self._choose(prompt)
        if choice.slot is None:
            self._deferred[request] = prompt
            return
        self._busy[request], before = prompt, self._idle.pop(choice.slot)
        if choice.saves:
            self._save(before)
        if choice.restores and choice.restores in self._saved:
            self._saved.remove(choice.restores)
        if self.layout.clears_idle:
            for sequence in self._idle:
                self._save(sequence)
            self._idle = [_SlotSequence()] * len(self._idle)

    def finish(self, request: int, generated: int | None) -> None:
        """`generated` is None for a request that the server refused or failed."""
        self._deferred.pop(request, None)
        if (prompt := self._busy.pop(request, None)) is None:
            return
        if generated is None:
            self._idle.insert(0, _SlotSequence())
        else:
            self._idle.append(_SlotSequence(prompt, len(prompt) // _TOKEN_BYTES + max(0, generated - 1)))
        if self._deferred:
            waiting = next(iter(self._deferred))
            self.start(waiting, self._deferred.pop(waiting))

    def _choose(self, prompt: bytes) -> _SlotChoice:
        commons = [_common_tokens(sequence.prompt, prompt) for sequence in self._idle]
        slot, common, kept = None, 0, -1.0
        if commons:
            similar = max(commons) * _TOKEN_BYTES > _LEAST_SHARE_OF_PROMPT * len(prompt)
            slot = commons.index(max(commons)) if similar else 0
            common, length = commons[slot], self._idle[slot].length
            kept = common / length if length else -1.0
            if similar and kept >= _SAVED_BELOW_SHARE:
                return _SlotChoice(slot, False, None, common)
        best = None
        for sequence in self._saved:
            if sequence.prompt.startswith(prompt[: (common + 1) * _TOKEN_BYTES]):
                shared = _common_tokens(sequence.prompt, prompt)
                if shared > common and kept < shared / sequence.length >= _LEAST_SHARE_OF_SAVED:
                    best, common, kept = sequence, shared, shared / sequence.length
        return _SlotChoice(slot, True, best, common)

    def _save(self, sequence: _SlotSequence) -> None:
        """Of two sequences of which one starts with the other, only the longer is kept."""
        if not sequence.prompt or any(_continues(saved, sequence) for saved in self._saved):
            return
        self._saved = saved = deque(each for each in self._saved if not _continues(sequence, each))
        saved.append(sequence)
        tokens = sum(each.length for each in saved)
        while len(saved) > 1 and (tokens > _SAVED_TOKENS or len(saved) > _SAVED_SEQUENCES):
            tokens -= saved.popleft().length


def _continues(longer: _SlotSequence, shorter: _SlotSequence) -> bool:
    return longer.length >= shorter.length and longer.prompt.startswith(shorter.prompt)


def _common_tokens(one: bytes, other: bytes) -> int:
    low, high = 0, min(len(one), len(other)) // _TOKEN_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(other[low * _TOKEN_BYTES : middle * _TOKEN_BYTES], low * _TOKEN_BYTES):
            low = middle
        else:
            high = middle - 1
    return low
