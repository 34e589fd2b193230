"""The token cache's store for several processes may forget a piece, and never gives a wrong one."""

import os
import random

import pytest

from warmpod_indexer.tokens.cache import TokenCache
from warmpod_indexer.tokens.demo import demo_tokenizer
from warmpod_indexer.tokens.shared_pieces import SharedPieces


@pytest.fixture
def stores():
    """Two views of one memory."""
    first = SharedPieces.create(2**18)
    yield first, SharedPieces(first.descriptor)
    os.close(first.descriptor)


def test_one_cache_finds_what_another_has_tokenized_unless_it_is_salted(stores):
    first, second = (TokenCache(1, shared=store) for store in stores)
    text = "".join(f"<|im_start|>user\n{f'{turn} ' * 2100}<|im_end|>\n" for turn in range(4))
    expected = first.encode(demo_tokenizer(), text, "a")
    assert second.encode(demo_tokenizer(), text, "a", 4096) == expected
    assert second.encode(demo_tokenizer(), text, "b", 4096) is None


def test_pieces_in_use_stay_while_the_ring_turns(stores):
    rng = random.Random(1)
    hot = {rng.randbytes(16): rng.randbytes(8000) for _ in range(4)}
    for key, piece in hot.items():
        stores[0].add(key, piece)
    stores[0].add(cold := rng.randbytes(16), b"x" * 8000)
    for turn in range(500):
        stores[turn % 2].add(rng.randbytes(16), rng.randbytes(rng.randrange(4000, 16000)))
        assert stores[1 - turn % 2].find(list(hot)) == list(hot.values())
    assert stores[0].find([cold]) == [None]
    assert stores[0].size <= 2**18


def test_a_write_that_is_torn_anywhere_costs_only_misses(stores):
    rng = random.Random(2)
    pieces = {rng.randbytes(16): rng.randbytes(rng.randrange(8, 9000)) for _ in range(60)}
    hits = 0
    for _ in range(3000):
        key = rng.choice(list(pieces))
        stores[0].add(key, pieces[key])
        # The table fills the first 4 KiB, after the secret and the count of bytes written.
        os.pwrite(stores[0].descriptor, rng.randbytes(8), rng.randrange(16, rng.choice([4096, 2**18 - 8])))
        for expected, found in zip(pieces.values(), stores[1].find(list(pieces)), strict=True):
            assert found in (None, expected)
            hits += found is not None
    assert hits > 3000 * 10
