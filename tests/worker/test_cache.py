"""Both cache layouts, by example."""

import pytest

from tests.support.models import sequence
from warmpod_proto.kv.events import AllBlocksCleared, BlockRemoved, BlockStored
from warmpod_worker.engine import cache as cache_module
from warmpod_worker.engine.block_manager import BlockManager
from warmpod_worker.engine.sequence import Adapter
from warmpod_worker.engine.slot_manager import SlotManager

B = 4
EDGES = (B - 1, B, B + 1, 2 * B)


@pytest.fixture(params=["unified", "per-sequence"])
def cache(request):
    return BlockManager(32, B) if request.param == "unified" else SlotManager(4, 8, B)


def run(cache, tokens, **fields):
    """Computes a prompt, lets go of it, and returns its hit."""
    each = sequence(tokens, **fields)
    assert cache.admit(each)
    hit = each.computed
    cache.seal(each, len(tokens))
    cache.release(each)
    return hit


def hit(cache, tokens, **fields):
    return len(cache.find_prefix(sequence(tokens, **fields))) * B


def pool_with(free):
    pool = BlockManager(8, B)
    assert pool.admit(sequence(range(100, 100 + B * (8 - free))))
    return pool


@pytest.mark.parametrize("free", [0, 1])
@pytest.mark.parametrize("length", EDGES)
def test_a_prompt_is_admitted_only_if_its_blocks_are_free(length, free):
    pool, each = pool_with(free), sequence(range(length))
    fits = free == 1 and length <= B
    assert pool.admit(each) == fits
    assert (len(each.blocks), pool.free_blocks) == ((1, 0) if fits else (0, free))


@pytest.mark.parametrize("free", [0, 1])
@pytest.mark.parametrize(("length", "held", "needs"), [(B - 1, 1, 0), (B, 1, 1), (B + 1, 2, 0), (2 * B, 2, 1)])
def test_can_grow_and_grow_agree_at_block_edges(length, held, needs, free):
    pool, each = pool_with(held + free), sequence(range(length))
    assert pool.admit(each)
    assert pool.free_blocks == free
    assert pool.can_grow(each, length + 1) == (needs <= free)
    if needs <= free:
        pool.grow(each, length + 1)
        assert (len(each.blocks), pool.free_blocks) == (held + needs, free - needs)


@pytest.mark.parametrize(("length", "cached"), [(B - 1, 0), (B, 0), (B + 1, B), (2 * B, B), (2 * B + 1, 2 * B)])
def test_the_last_token_is_always_computed(cache, length, cached):
    assert [run(cache, range(length)), run(cache, range(length))] == [0, cached]


def test_adapters_their_reloads_and_salts_never_share_blocks(cache):
    owners = [{"adapter": Adapter("a", 1)}, {"adapter": Adapter("a", 2)}, {"salt": "a"}, {}]
    assert [run(cache, range(9), **owner) for owner in owners] == [0] * 4
    assert [hit(cache, range(9), **owner) for owner in owners] == [8] * 4


def test_equal_hashes_with_other_tokens_are_no_hit(cache, monkeypatch):
    monkeypatch.setattr(cache_module, "xxh3_64_intdigest", lambda content, seed=0: seed + 1)
    run(cache, range(9))
    assert hit(cache, [0, 1, 2, 3, 9, 9, 9, 9, 9]) == B


def test_eviction_takes_the_least_recently_used_chain_from_its_tail():
    pool = BlockManager(7, B)
    old, new = range(3 * B), range(50, 50 + 3 * B)
    run(pool, new)
    run(pool, old)
    run(pool, [*new, 0])
    run(pool, range(90, 90 + 3 * B))
    assert (hit(pool, [*old, 0]), hit(pool, [*new, 0])) == (B, 3 * B)


def test_a_hit_on_running_blocks_needs_no_free_ones():
    pool, first = BlockManager(4, B), sequence(range(3 * B))
    pool.admit(first)
    pool.seal(first, 3 * B)
    second = sequence(range(3 * B + 1))
    assert pool.admit(second)
    assert second.blocks[:3] == first.blocks
    pool.release(first)
    assert pool.free_blocks == 0


def test_stores_are_in_vllms_form(cache):
    each = sequence(range(13), adapter=Adapter("a", 7), salt="s")
    cache.admit(each)
    cache.seal(each, 9)
    cache.seal(each, 13)
    first, second = cache.take_events()
    assert (first.parent_block_hash, first.token_ids, first.extra_keys) == (None, [*range(8)], [["a", "s"], ["a"]])
    assert (first.lora_id, first.lora_name, first.medium, first.block_size) == (7, "a", "GPU", B)
    assert second.parent_block_hash == first.block_hashes[1]
    assert (second.token_ids, second.extra_keys) == ([8, 9, 10, 11], [["a"]])


def test_evicting_an_adapter_announces_its_blocks_and_spares_the_rest(cache):
    adapter = Adapter("a", 1)
    run(cache, range(9))
    run(cache, range(9), adapter=adapter)
    stored = cache.take_events()[-1]
    cache.evict_adapter(adapter)
    assert cache.take_events() == [BlockRemoved(stored.block_hashes[::-1], "GPU", 0)]
    assert (hit(cache, range(9), adapter=adapter), hit(cache, range(9))) == (0, 8)


def test_clear_drops_everything_with_one_event(cache):
    run(cache, range(9))
    cache.clear()
    assert (cache.take_events(), hit(cache, range(9)), cache.usage) == ([AllBlocksCleared()], 0, 0)


def test_without_prefix_caching_nothing_is_kept_or_announced():
    pool = BlockManager(8, B, prefix_caching=False)
    assert [run(pool, range(9)), run(pool, range(9)), pool.take_events()] == [0, 0, []]


def test_a_next_turn_goes_on_in_its_slot_and_a_branch_is_copied_to_another():
    slots = SlotManager(3, 8, B)
    run(slots, range(17))
    slots.take_events()
    turn = sequence(range(22))
    slots.admit(turn)
    assert (turn.blocks[0].id, turn.computed, turn.copy_from, slots.take_events()) == (0, 16, None, [])
    slots.release(turn)

    branch = sequence([0, 1, 2, 3, 99])
    slots.admit(branch)
    slots.seal(branch, 5)
    assert (branch.blocks[0].id, branch.computed, branch.copy_from.id) == (8, B, 0)
    (copy,) = slots.take_events()
    assert isinstance(copy, BlockStored)
    assert copy.token_ids == [0, 1, 2, 3]
