"""Dropped blocks, dumps and adopted chains."""

import msgspec
import pytest

from tests.indexer.index.publisher import FULL, TOKENS, Publisher, prompt, removed, stored
from warmpod_indexer.index import DumpError, Index
from warmpod_indexer.scores import PodState

MAMBA = {"group_idx": 1, "kv_cache_spec_kind": "mamba"}


def test_a_recovering_pod_is_credited_with_nothing(pod):
    pod.send(stored([1]))
    pod.cache.state = PodState.RECOVERING
    assert (pod.hit(5), pod.index.llm_d_scores(prompt(5))) == (0, {})
    pod.cache.state = PodState.EXACT
    assert pod.hit(5) == 4


def test_dropping_blocks_keeps_groups_until_they_prove_gone(pod):
    pod.send(stored([1], **FULL), stored([1], **MAMBA))
    pod.cache.drop_blocks()
    pod.send(stored([1], **FULL))
    assert (pod.hit(5), pod.cache.block_size) == (0, 4)
    for number in range(2, 40):
        pod.send(stored([number], number, **FULL))
    assert pod.hit(5) == 4


def test_dropping_blocks_keeps_the_chunk_size(pod):
    pod.send(stored([1, 2]), stored([1, 2], medium="CPU"))
    pod.cache.drop_blocks()
    pod.send(stored([1, 2]), stored([1, 2], size=0, medium="CPU"), removed(2))
    assert pod.hit(9) == 4


@pytest.mark.parametrize("size", [2, 6, 8])
def test_a_restarted_engine_may_have_another_block_size(pod, size):
    pod.send(stored([1, 2]))
    pod.cache.drop_blocks()
    pod.send(stored([1, 2, 3], size=size))
    assert (pod.hit(99), pod.cache.block_size, pod.cache.state) == (3 * size, size, PodState.EXACT)


def test_a_dump_has_no_tokens_or_salt_and_keeps_what_is_missing(pod):
    pod.send(stored([1], token_ids=[0xABCD] * 4, extra_keys=[["secret"]]), stored([2], parent=99))
    dump, copy = pod.cache.dump(), Publisher()
    assert not any(part in dump for part in (b"secret", b"\xab\xcd", b"\xcd\xab"))
    copy.cache.load(dump)
    assert (copy.hit([0xABCD] * 5, salt="secret"), copy.cache.state) == (4, PodState.PARTIAL)


def test_an_unusable_dump_changes_nothing(pod):
    pod.send(stored([1, 2]))
    good = msgspec.msgpack.decode(dump := pod.cache.dump())
    changes = [{"version": 2}, {"shelves": [good["shelves"][0] | {"keys": b"odd"}]}, {"layout": {"unit": 3}}]
    for bad in [b"", dump[:-3], *(msgspec.msgpack.encode(good | change) for change in changes)]:
        with pytest.raises(DumpError):
            pod.cache.load(bad)
    assert pod.hit(9) == 8
    with pytest.raises(DumpError, match="limit of 1"):
        Index(max_blocks=1).add("pod").load(dump)


def continues(offset, **fields):
    def find_prefix(tokens, block_size, adapter):
        assert (list(tokens[:4]), block_size, adapter) == (TOKENS[offset : offset + 4], 4, None)
        return prompt(40, **fields), offset

    return find_prefix


def test_an_adopted_chain_lasts_as_long_as_its_parent(pod):
    orphans = stored([4, 5], 12, parent=3), stored([6], 20, parent=5)
    pod.send(*orphans, find_prefix=continues(12, salt="s"))
    assert (pod.hit(40, salt="s"), pod.hit(40), pod.cache.state) == (24, 0, PodState.PARTIAL)
    pod.send(stored([12], 8, parent=2), find_prefix=continues(8, salt="s"))
    pod.cache.load(pod.cache.dump())
    pod.send(removed(2, 12))
    assert (pod.hit(40, salt="s"), pod.cache.blocks) == (4, 5)
    pod.send(removed(3))
    assert (pod.hit(40, salt="s"), pod.cache.blocks) == (0, 3)


def test_only_full_attention_gpu_stores_that_are_still_there_are_adopted(pod):
    pod.send(stored([1], 50, **FULL), stored([1], 50, **MAMBA))
    events = stored([4], 12, parent=3, **MAMBA), stored([5], 12, parent=3, medium="CPU"), stored([6], 12, parent=3)
    pod.send(*events, removed(6), find_prefix=lambda *_: pytest.fail("nothing could be adopted"))
    pod.send(stored([7], 12, parent=3), find_prefix=continues(12, model="another"))
    assert pod.cache.blocks == 2
