"""The estimate of llama.cpp's slots. `make test-llama-cpp` holds it against the real server."""

import itertools
from array import array

from warmpod_indexer.engines.slots import SlotCache, SlotLayout

requests = itertools.count()


def packed(shared, own=0):
    """`shared` tokens that all prompts start with, and `own` that no other has."""
    return array("Q", [*range(shared), *[10**6 + next(requests)] * own]).tobytes()


def serve(cache, prompt, generated=1):
    hit, request = cache.hit(prompt), next(requests)
    cache.start(request, prompt)
    cache.finish(request, generated)
    return hit


def test_a_hit_goes_to_the_token_and_a_branch_cuts_the_old_tail_off():
    cache = SlotCache(SlotLayout(4, clears_idle=True))
    assert [serve(cache, prompt) for prompt in (packed(200), packed(200), packed(137, 50), packed(200))] == [
        0,
        199,
        137,
        137,
    ]


def test_a_busy_slot_shares_nothing():
    cache = SlotCache(SlotLayout(2, clears_idle=False))
    cache.start(-1, packed(200))
    assert cache.hit(packed(200, 5)) == 0
    cache.finish(-1, 1)
    assert cache.hit(packed(200, 5)) == 200


def test_a_sequence_in_ram_needs_a_quarter_of_itself_and_serves_once():
    cache = SlotCache(SlotLayout(1, clears_idle=False))
    serve(cache, packed(100), generated=101)
    serve(cache, packed(0, 50))
    assert (cache.hit(packed(49, 10)), cache.hit(packed(50, 10))) == (0, 50)
    cache.start(-1, packed(50, 10))
    assert cache.hit(packed(100)) == 0


def test_a_deferred_request_takes_the_next_free_slot_and_a_failed_one_leaves_nothing():
    cache, other = SlotCache(SlotLayout(1, clears_idle=False)), packed(0, 80)
    cache.start(-1, packed(100))
    cache.start(-2, other)
    cache.finish(-1, None)
    cache.finish(-2, 1)
    assert (cache.hit(other), cache.hit(packed(100))) == (79, 0)


def test_the_oldest_sequences_leave_the_ram():
    cache, prompts = SlotCache(SlotLayout(1, clears_idle=False)), [packed(0, 30_000) for _ in range(4)]
    for prompt in prompts:
        serve(cache, prompt)
    assert [cache.hit(prompt) for prompt in prompts] == [0, 29_999, 29_999, 29_999]
