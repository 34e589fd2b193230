"""Copies, tiers and groups."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.indexer.index.publisher import FULL, TOKENS, Publisher, placeholder, prompt, removed, stored
from warmpod_indexer.engines.sglang import Sglang
from warmpod_indexer.engines.vllm import Vllm
from warmpod_indexer.index import Fault
from warmpod_indexer.scores import PodState

MAMBA = {"group_idx": 1, "kv_cache_spec_kind": "mamba"}


def window(tokens, group=1):
    return {"group_idx": group, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": tokens}


def test_the_last_token_is_recomputed_and_a_hole_ends_the_hit(pod):
    pod.send(stored([1, 2, 3, 4]))
    assert [pod.hit(length) for length in (0, 1, 4, 5, 16, 17, 99)] == [0, 0, 0, 4, 12, 16, 16]
    assert pod.hit(17, reads_cache=False) == pod.hit(17, estimated=True) == 0
    pod.send(removed(2))
    assert pod.hit(17) == 4
    pod.send(stored([2], 4, parent=1))
    assert pod.hit(17) == 16


def test_a_block_stays_while_any_copy_or_hash_of_it_does(pod):
    pod.send(stored([1]), stored([1]), stored([7]))
    hits = []
    for engine_hash in (1, 7, 1):
        pod.send(removed(engine_hash))
        hits.append(pod.hit(5))
    assert hits == [4, 4, 0]


def test_tiers_extend_the_hit_nearest_first(pod):
    pod.send(stored([1, 2, 3, 4, 5]), placeholder(3, medium="FS"), placeholder(2, 4), placeholder(5, medium="Tape"))
    pod.send(removed(2, 3, 4, 5))
    score = pod.score(21)
    assert (score.cached_tokens, score.tiers) == (20, {"gpu": 4, "cpu": 8, "storage": 4, "tape": 4})
    assert pod.index.llm_d_scores(prompt(20)) == {"pod": pytest.approx(1 + 0.8 + 1 + 0.8 + 1)}
    pod.send(removed(3, medium="fs"))
    assert pod.score(21).tiers == {"gpu": 4, "cpu": 4}


def test_a_placeholder_is_resolved_wherever_it_stands_in_its_batch(pod):
    pod.send(placeholder(1), stored([1, 2, 3]), removed(1, 2), placeholder(2))
    pod.send(removed(3), placeholder(3))
    assert (pod.score(13).tiers, pod.cache.state) == ({"cpu": 12}, PodState.EXACT)
    pod.send(stored([4], 12, parent=3), stored([1, 2, 3]))
    assert pod.score(17).tiers == {"gpu": 16}


def test_described_offloads_may_come_child_first(pod):
    pod.send(*(stored([block + 1], 4 * block, parent=block or None, medium="CPU") for block in reversed(range(30))))
    assert pod.score(121).tiers == {"cpu": 120}


def test_a_described_offload_keeps_the_salt_that_it_does_not_show(pod):
    pod.send(stored([1], extra_keys=[["s"]]), stored([1], medium="CPU"), removed(1))
    assert (pod.hit(5, salt="s"), pod.hit(5)) == (4, 0)
    pod.cache.drop_blocks()
    pod.cache.state = PodState.PARTIAL
    pod.send(stored([1], medium="CPU"))
    assert pod.hit(5) == 0


def test_an_old_placeholder_stands_for_its_whole_chunk(pod):
    pod.send(stored([1, 2, 3, 4, 5]), placeholder(2, 4, block_size=8), removed(2, 3, 4, 5))
    assert pod.score(21).tiers == {"gpu": 4, "cpu": 12}


def test_a_chunk_counts_only_if_all_of_it_is_gained(pod):
    chunks = [stored([1, 2], medium="CPU"), stored([3, 4], 8, parent=2, medium="CPU")]
    pod.send(stored([1, 2, 3, 4]), *chunks, removed(4))
    assert pod.hit(17) == 12
    pod.send(removed(3))
    assert pod.hit(17) == pod.hit(16) == 16
    pod.cache.state = PodState.PARTIAL
    assert pod.hit(17) == 12  # The GPU may hold a third block that was never seen.


def test_sglang_host_pages_are_not_chunks(pod):
    pod.send(stored([1, 2, 3]), stored([1, 2, 3], medium="CPU_PINNED"), removed(3))
    assert (pod.score(13).tiers, pod.hit(12)) == ({"gpu": 8, "cpu": 4}, 8)


@pytest.mark.parametrize(
    ("engine", "medium", "hit"),
    [(Sglang(), "CPU", 8), (Sglang(), "DISK", 8), (Vllm(), "CPU", 12), (Vllm(), "DISK", 12)],
)
def test_a_tier_follows_its_engine_s_rules_however_it_is_spelled(pod, engine, medium, hit):
    pod.index.set_engine("pod", engine)
    pod.send(stored([1, 2, 3]), stored([1, 2, 3], medium=medium), removed(1, 2, 3))
    assert pod.hit(12) == hit
    faults = pod.send(stored([1], medium=medium, ownership="other")).faults
    assert faults == ([Fault.FOREIGN] if engine.name == "sglang" else [])


def test_a_clear_empties_offload_tiers_that_may_have_survived(pod):
    pod.send(stored([1]), placeholder(1), {"type": "AllBlocksCleared"})
    assert (pod.hit(5), pod.cache.state) == (0, PodState.PARTIAL)


def test_a_clear_leaves_no_doubt_about_sglang_s_host_pages_or_an_empty_tier(pod):
    pod.send(stored([1]), placeholder(1), removed(1, medium="CPU"), stored([1], medium="CPU_PINNED"))
    pod.send(["AllBlocksCleared"])
    assert pod.cache.state is PodState.EXACT


def test_an_offload_hit_needs_every_group(pod):
    pod.send(stored([1, 2], **FULL), stored([2], end=8, **MAMBA), placeholder(1, 2), removed(1, 2))
    assert pod.hit(9) == 0
    pod.send(placeholder(2, group_idx=1))
    assert pod.score(9).tiers == {"cpu": 8}


@given(
    st.lists(st.sets(st.integers(1, 12), max_size=5), min_size=3, max_size=3), st.integers(2, 20), st.integers(1, 50)
)
def test_the_hit_is_the_longest_that_every_group_accepts(gone, span, length):
    pod, blocks, needed = Publisher(), range(1, 13), -(-(span - 1) // 4)
    pod.send(stored(blocks, **MAMBA), stored(blocks, **window(span, 2)), stored(blocks, **FULL))
    pod.send(*(removed(*hashes, group_idx=group) for group, hashes in enumerate(gone)))
    accepted = [
        end
        for end in range((length - 1) // 4 + 1)
        if all(block > end for block in gone[0])
        and end not in gone[1]
        and not any(end - needed < block <= end for block in gone[2])
    ]
    assert pod.hit(length) == 4 * max(accepted)


def test_groups_with_different_block_sizes(pod):
    """Hashes agree at shared boundaries, which is all that places the window's smaller blocks."""
    pod.send(stored([3, 4, 7, 8], end=32, **window(9)), stored([4, 8], size=16, extra_keys=[["s"], None], **FULL))
    assert [pod.hit(length, salt="s") for length in (16, 17, 32, 33)] == [0, 16, 16, 32]
    assert (pod.cache.state, pod.cache.block_size) == (PodState.EXACT, 16)
    pod.send(removed(7, group_idx=1))
    assert pod.hit(33, salt="s") == 16


def test_partial_entries_without_mamba_change_nothing(pod):
    pod.send(stored([9], 50, **FULL), stored([], 50, end=54, **window(9)))
    pod.send(stored([4], size=16, **FULL), stored([5], 16, parent=4, **FULL), stored([3, 4], end=16, **window(9)))
    assert (pod.hit(21), pod.cache.state, pod.index.faults) == (16, PodState.EXACT, {})


def test_a_mamba_state_within_a_block_is_found_through_the_full_group(pod):
    pod.send(stored(range(1, 7), **FULL), stored([4], size=16, **MAMBA), stored([6], 20, parent=5, **MAMBA))
    assert [pod.hit(length) for length in (17, 24, 25)] == [16, 16, 24]


def test_a_partial_entry_that_comes_first_is_not_taken_for_the_block_size(pod):
    pod.send(stored([9], 50, **FULL), stored([9], 50, **MAMBA))
    pod.send(stored([1, 2], size=16, **FULL), stored([2], end=32, size=16, **MAMBA))
    assert (pod.hit(33), pod.hit(32), pod.cache.block_size, pod.cache.state) == (32, 0, 16, PodState.PARTIAL)


@pytest.mark.parametrize("kind", [None, "chunked_local_attention", "unknown"])
def test_a_group_with_an_unknown_rule_gives_a_lower_bound(pod, kind):
    pod.send(stored([1, 2, 3]), stored([1, 2, 3], group_idx=1, kv_cache_spec_kind=kind), removed(2, group_idx=1))
    assert (pod.hit(13), pod.cache.state) == (4, PodState.PARTIAL)


def test_lookahead_of_several_tokens(pod):
    pod.send(stored([1, 2], lookahead_token_ids=[TOKENS[4:7], TOKENS[8:11]]))
    assert [pod.hit(11), pod.hit(10), pod.hit([*TOKENS[:10], 0])] == [8, 4, 4]
