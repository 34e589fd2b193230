"""A trace run through LRU caches: the events that they publish, and the right answer to each query."""

import itertools
import json
import random
from collections import OrderedDict
from functools import cache
from typing import NamedTuple

import msgspec

BLOCK_SIZE = 16
FLEET_TOKENS = 8_400_000
REQUESTS, QUERIES = 2000, 300
_PIECE_TOKENS = 512
_VOCABULARY = 128_000


class Query(NamedTuple):
    tokens: list[int]
    held: list[int]
    """For each pod, the leading tokens that it holds in whole blocks."""


class Workload(NamedTuple):
    batches: list[tuple[int, bytes]]
    """Pod and payload. The last one of each pod stores the block `END_MARK`."""
    stored: int
    removed: int
    queries: list[Query]


END_MARK = [_VOCABULARY] * BLOCK_SIZE


def read_trace(path):
    """Length and piece ids of the first requests in a Mooncake trace. With no path, seeded conversations like them."""
    if path:
        with path.open() as lines:
            requests = map(json.loads, itertools.islice(lines, REQUESTS))
            return [(request["input_length"], request["hash_ids"]) for request in requests]
    rng, ids, requests = random.Random(0), itertools.count(1), []
    for _ in range(REQUESTS):
        earlier = rng.choice(requests[-400:])[1][:-1] if requests and rng.random() < 0.25 else [0]
        added = 1 + int(rng.expovariate(1 / (4 if len(earlier) > 1 else 24)))
        pieces = [*earlier, *itertools.islice(ids, min(added, 200))]
        requests.append((len(pieces) * _PIECE_TOKENS - rng.randrange(_PIECE_TOKENS), pieces))
    return requests


@cache
def _piece(piece_id):
    """Its tokens, and its blocks' hashes. Equal ids mean an equal prefix."""
    rng = random.Random(piece_id)
    tokens = rng.choices(_TOKEN_IDS, k=_PIECE_TOKENS)
    return tokens, [rng.getrandbits(64) for _ in range(_PIECE_TOKENS // BLOCK_SIZE)]


_TOKEN_IDS = list(range(_VOCABULARY))


def _prompt(length, pieces):
    tokens, hashes = zip(*map(_piece, pieces), strict=True)
    return list(itertools.chain(*tokens))[:length], list(itertools.chain(*hashes))[: length // BLOCK_SIZE]


def _leading(hashes, held):
    return next((number for number, block in enumerate(hashes) if block not in held), len(hashes))


def _store(hashes, parent, tokens):
    return ["BlockStored", hashes, parent, tokens, BLOCK_SIZE, None, "GPU"]


def build(requests, pods):
    capacity = FLEET_TOKENS // BLOCK_SIZE // pods
    caches, batches, stored, removed = [OrderedDict() for _ in range(pods)], [], 0, 0

    def publish(pod, events):
        batches.append((pod, msgspec.msgpack.encode([1e9 + len(batches), events, 0])))

    for length, pieces in requests:
        tokens, hashes = _prompt(min(length, capacity * BLOCK_SIZE), pieces)
        pod = pieces[:2][-1] % pods  # All share their first piece, so the second names the conversation.
        held, hit = caches[pod], _leading(hashes, caches[pod])
        for block in reversed(hashes):
            held[block] = None
            held.move_to_end(block)
        events = [["BlockRemoved", [held.popitem(last=False)[0]], "GPU"] for _ in range(len(held) - capacity)]
        stored, removed = stored + len(hashes) - hit, removed + len(events)
        if hit < len(hashes):
            parent = hashes[hit - 1] if hit else None
            publish(pod, [*events, _store(hashes[hit:], parent, tokens[hit * BLOCK_SIZE : len(hashes) * BLOCK_SIZE])])
    for pod in range(pods):
        publish(pod, [_store([1], None, END_MARK)])
    prompts = [_prompt(*request) for request in requests[-QUERIES:]]
    queries = [Query(tokens, [BLOCK_SIZE * _leading(hashes, held) for held in caches]) for tokens, hashes in prompts]
    return Workload(batches, stored + pods, removed, queries)
