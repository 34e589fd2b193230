"""Places a store whose parent was never seen, by the prompts that were just routed to its pod. No I/O.

Such a store shows neither its position nor its salt. So it is placed only if all matching prompts agree.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warmpod_indexer.prompt import Prompt, TokenIds

_KEEP_SECONDS = 60.0
_PROMPTS_PER_PUBLISHER = 128
_TOKENS_IN_ALL = 8 << 20
_LEAST_OVERLAP = 4
"""Tokens that a prompt's tail must share with a block that generated tokens fill up."""
_OVERHEAD_TOKENS = 64


@dataclass(slots=True, eq=False)
class _Routed:
    publisher: object
    prompt: Prompt
    at: float
    block_size: int = 0
    block_heads: bytes = b""

    def offsets(self, first_token: bytes, block_size: int) -> Iterator[int]:
        """The offsets of the blocks that start with `first_token`. Block 0 is left out, since it has no parent."""
        if block_size != self.block_size:
            self.block_size, self.block_heads = block_size, self.prompt.tokens[::block_size].tobytes()
        at = 0
        while (at := self.block_heads.find(first_token, at + 1)) > 0:
            if at % len(first_token) == 0:
                yield at // len(first_token) * block_size


class RoutedPrompts:
    """The recent prompts of every publisher that is not exact, within one budget."""

    def __init__(self) -> None:
        self._oldest_first: deque[_Routed] = deque()
        self._by_publisher: dict[object, deque[_Routed]] = {}
        self._tokens = 0

    def add(self, publisher: object, prompt: Prompt, now: float) -> None:
        routed = _Routed(publisher, prompt, now)
        self._oldest_first.append(routed)
        self._by_publisher.setdefault(publisher, deque(maxlen=_PROMPTS_PER_PUBLISHER)).append(routed)
        self._tokens += len(prompt.tokens) + _OVERHEAD_TOKENS
        self.expire(now)

    def expire(self, now: float) -> None:
        while self._oldest_first and (self._tokens > _TOKENS_IN_ALL or now - self._oldest_first[0].at > _KEEP_SECONDS):
            routed = self._oldest_first.popleft()
            self._tokens -= len(routed.prompt.tokens) + _OVERHEAD_TOKENS
            recent = self._by_publisher[routed.publisher]
            if recent[0] is routed:
                recent.popleft()
            if not recent:
                del self._by_publisher[routed.publisher]

    def find(
        self, publisher: object, tokens: TokenIds, block_size: int, fits: Callable[[str], bool]
    ) -> tuple[Prompt, int] | None:
        """The prompt that a store of `tokens` continues, and the offset at which it does.

        `fits` tells whether a model name means the store's adapter.
        """
        whole: list[tuple[Prompt, int]] = []
        by_tail: list[tuple[Prompt, int]] = []
        for routed in self._by_publisher.get(publisher, ()):
            prompt = routed.prompt
            if not fits(prompt.model):
                continue
            for offset in routed.offsets(tokens[:1].tobytes(), block_size):
                overlap = min(len(tokens), len(prompt.tokens) - offset)
                ends = (min(overlap, block_size), overlap)  # Most candidates fail on the cheap comparison.
                if any(prompt.tokens[offset : offset + end] != tokens[:end] for end in ends):
                    continue
                if overlap < len(tokens):
                    if overlap >= _LEAST_OVERLAP:
                        by_tail.append((prompt, offset))
                elif whole and not _same_prefix(whole[0], (prompt, offset)):
                    return None
                else:
                    whole.append((prompt, offset))
        matches = whole or by_tail
        return matches[-1] if matches and all(_same_prefix(matches[0], match) for match in matches[1:]) else None


def _same_prefix(one: tuple[Prompt, int], other: tuple[Prompt, int]) -> bool:
    """A request that was sent twice, or two turns of one conversation, give the store the same prefix."""
    (first, offset), (second, other_offset) = one, other
    return (
        offset == other_offset
        and (first.salt, first.media) == (second.salt, second.media)
        and first.tokens[:offset] == second.tokens[:offset]
    )
