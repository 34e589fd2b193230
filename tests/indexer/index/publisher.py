"""Writes events by hand into a real index."""

from array import array

import msgspec

from warmpod_indexer.index import Index
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodState

TOKENS = list(range(100, 400))
FULL = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}


def stored(hashes, start=0, end=None, parent=None, size=4, **fields):
    """A store of `TOKENS[start:end]`, which by default has a block for each hash."""
    tokens = TOKENS[start : start + size * len(hashes) if end is None else end]
    event = {"block_hashes": list(hashes), "parent_block_hash": parent, "token_ids": tokens, "block_size": size}
    return {"type": "BlockStored", **event, "lora_id": None, "medium": "GPU", "lora_name": None, **fields}


def placeholder(*hashes, medium="CPU", **fields):
    return stored(hashes, size=0, medium=medium, **fields)


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **fields}


def prompt(length, model="base", **fields):
    return Prompt(model, array("Q", TOKENS[:length] if isinstance(length, int) else length), **fields)


class Publisher:
    def __init__(self, index=None, pod="pod", rank=0, model="base"):
        self.index = index or Index()
        self.cache = self.index.add(pod, rank, model)
        self.cache.state = PodState.EXACT

    def send(self, *events, find_prefix=None):
        return self.cache.apply(msgspec.msgpack.encode([1.0, events, self.cache.rank]), find_prefix)

    def score(self, *arguments, **fields):
        scores = self.index.score(prompt(*arguments, **fields), [self.cache.pod])
        return next((score for score in scores if score.rank == self.cache.rank), None)

    def hit(self, *arguments, **fields):
        return self.score(*arguments, **fields).cached_tokens
