"""Says, for every prompt token, why it was or was not a cache hit."""

from array import array

import msgspec

from warmpod_router.scheduling.state.prefix_tree import Keys

_SLOT_BITS = 22
_SAMPLE_TOKENS = 256


class TokenAccount(msgspec.Struct):
    """Prompt tokens that pods have served so far. Each is in exactly one of these."""

    cached: int = 0
    """Cached on the chosen pod: as the engine reported, or as predicted where it reported nothing."""
    mispredicted: int = 0
    """Predicted to be cached there, and reported not to be."""
    passed_over: int = 0
    """Cached on another pod, which was passed over for its load."""
    evicted: int = 0
    """Routed before, and now cached nowhere. Approximate: see `SeenPrefixes`."""
    block_tail: int = 0
    """After the last whole block of a known prefix. Engines cache only whole blocks."""
    never_seen: int = 0
    not_scorable: int = 0

    def record(self, tokens: int, block_size: int, *, cached: int, predicted: int, best: int, seen: int) -> None:
        """Splits a prompt at the true hit, the predicted hit, the best hit and the prefix that was seen before."""
        predicted = max(predicted, cached)
        best = max(best, predicted)
        whole_blocks = max(seen - seen % block_size, best)
        known = tokens if tokens - whole_blocks <= block_size else max(seen, whole_blocks)
        self.cached += cached
        self.mispredicted += predicted - cached
        self.passed_over += best - predicted
        self.evicted += whole_blocks - best
        self.block_tail += known - whole_blocks
        self.never_seen += tokens - known


class SeenPrefixes:
    """A filter of 16 MiB that remembers roughly the last billion distinct prompt tokens.

    It keeps a fingerprint of one block in every 256 tokens, and of each prompt's last block. A newer one may
    overwrite an older, so it errs towards "never seen".
    """

    def __init__(self, block_size: int) -> None:
        self._fingerprints = array("I", [0]) * (1 << _SLOT_BITS)
        self._stride = max(1, _SAMPLE_TOKENS // block_size)

    def visit(self, keys: Keys, known: int) -> int:
        """Notes a prompt, and returns how many of its blocks were seen before. The first `known` are cached."""
        if not keys:
            return 0
        table, stride, mask, seen = self._fingerprints, self._stride, (1 << _SLOT_BITS) - 1, 0
        last = len(keys) - 1
        for block in (*range(known // stride * stride + stride - 1, last, stride), last):
            key = keys[block]
            if table[key & mask] == key >> 32:
                seen = block + 1
            else:
                table[key & mask] = key >> 32
        return seen
