"""The wire formats that no recording has, and events that cannot be used."""

from itertools import pairwise

import msgspec
import pytest

from tests.indexer.index.publisher import TOKENS, Publisher, placeholder, removed, stored
from warmpod_indexer.index import Fault, Index, batch_timestamp
from warmpod_indexer.prompt import MediaSpan
from warmpod_indexer.scores import PodState


@pytest.mark.parametrize("hashes", [(1, 2), (-(2**63), -5), (2**64 - 1, 0), (b"a" * 32, b"b" * 16)])
def test_each_kind_of_hash(pod, hashes):
    first, second = hashes
    pod.send(["BlockStored", [first], None, TOKENS[:4], 4], ["BlockStored", [second], first, TOKENS[4:8], 4])
    assert pod.hit(9) == 8
    pod.send(["BlockRemoved", [second]])
    assert pod.hit(9) == 4


def test_unknown_fields_and_tags_cost_nothing(pod):
    long_array = ["BlockStored", [2], 1, TOKENS[4:8], 4, None, "GPU", None, None, None, None, None, {"new": [1]}]
    applied = pod.send(stored([1], newer={"a": [1]}), ["Future", [1]], {"type": "Future"}, long_array)
    assert (pod.hit(9), pod.cache.state, applied.faults) == (8, PodState.EXACT, [Fault.UNKNOWN_EVENT] * 2)


def test_sglang_pages_of_one_token_with_wide_pads(pod):
    tokens = [5, 2**62 + 7, 6, 8]
    pod.send(*(["BlockStored", [-1 - n], -n or None, [token], 1, None, "GPU"] for n, token in enumerate(tokens)))
    assert (pod.hit(tokens), pod.hit([5, 7, 6, 8]), pod.cache.block_size) == (3, 1, 1)


def test_sglang_token_pairs_depend_on_the_next_token(pod):
    pairs = list(pairwise(TOKENS[:9]))
    pod.send(stored([1], token_ids=pairs[:4]), stored([2], parent=1, token_ids=pairs[4:]))
    assert (pod.hit(9), pod.hit([*TOKENS[:8], 0]), pod.hit([*TOKENS[:4], 0])) == (8, 4, 0)


@pytest.mark.parametrize("as_array", [False, True])
def test_sglang_repeats_the_salt_on_every_store(pod, as_array):
    for block in (0, 1):
        event = stored([block + 1], 4 * block, parent=block or None, cache_salt="s")
        pod.send([*list(event.values())[:7], {"cache_salt": "s"}] if as_array else event)
    assert (pod.hit(9, salt="s"), pod.hit(9), pod.hit(9, salt="t")) == (8, 0, 0)


def test_media_split_the_cache_from_the_block_where_they_start(pod):
    pod.send(stored([1, 2], extra_keys=[["s"], [["cat", 2]]]))
    pod.send(stored([3, 4], 8, parent=2, extra_keys=[[["cat", -2], ["dog", 1]], None]))
    cat, dog = MediaSpan("cat", 6, 3), MediaSpan("dog", 9, 2)
    hits = [pod.hit(17, salt="s", media=media) for media in [(dog, cat), (cat,), (MediaSpan("cow", 6, 3), dog), ()]]
    assert hits == [16, 8, 4, 4]


def test_media_as_bare_strings_beside_adapter_and_salt(pod):
    pod.send(stored([1, 2, 3], lora_id=1, lora_name="a", extra_keys=[["a", "cat", "a"], ["a", "cat"], ["a"]]))
    assert pod.hit(13, "a", salt="a", media=(MediaSpan("cat", 1, 5),)) == 12
    assert pod.hit(13, "a", salt="a") == pod.hit(13, "a", media=(MediaSpan("cat", 1, 5),)) == 0


def test_a_salt_is_not_a_picture_and_embeddings_match_no_query(pod):
    pod.send(stored([1], extra_keys=[[["x", 0]]]), stored([2], extra_keys=[[b"e" * 32]]))
    assert (pod.hit(5, salt="x"), pod.hit(5), pod.hit(5, media=(MediaSpan("x", 0, 2),))) == (0, 0, 4)


@pytest.mark.parametrize(
    ("event", "fault"),
    [
        (None, Fault.MALFORMED_EVENT),
        (["BlockStored"], Fault.MALFORMED_EVENT),
        (["BlockRemoved", [1], 7], Fault.MALFORMED_EVENT),
        (removed("text"), Fault.MALFORMED_EVENT),
        (stored([9], token_ids=[1, 2, 3, "x"]), Fault.MALFORMED_EVENT),
        (stored([9], end=5), Fault.MALFORMED_EVENT),
        (stored([8, 9], end=4), Fault.MALFORMED_EVENT),
        (stored([9], block_size=0), Fault.MALFORMED_EVENT),
        (stored([9], parent="x"), Fault.MALFORMED_EVENT),
        (stored([9], extra_keys=[None, None]), Fault.MALFORMED_EVENT),
        (stored([9], 40, parent=77), Fault.UNKNOWN_PARENT),
        (stored([9], 40, lora_id=3), Fault.UNNAMED_ADAPTER),
        (stored([9], 40, size=3), Fault.ODD_SHAPE),
        (stored([9], 40, size=8), Fault.ODD_SHAPE),
        (stored([9], 40, lookahead_token_ids=[[1]]), Fault.ODD_SHAPE),
        (placeholder(9), Fault.UNKNOWN_HASH),
    ],
)
def test_a_bad_event_costs_only_itself(pod, event, fault):
    pod.send(stored([1]))
    applied = pod.send(stored([2], 4, parent=1), event, stored([3], 8, parent=2))
    assert (applied.faults, pod.index.faults) == ([fault], {fault: 1})
    assert (pod.hit(13), pod.hit(TOKENS[40:50]), pod.cache.blocks, pod.cache.state) == (12, 0, 3, PodState.PARTIAL)


@pytest.mark.parametrize("payload", [b"", b"\xc1", b"\x92\xa1x\x90", b"\x91" * 100_000, b'{"json": 1}'])
def test_a_bad_message_costs_only_itself_until_a_clear(pod, payload):
    pod.send(stored([1]))
    assert pod.cache.apply(payload).faults == [Fault.UNDECODABLE_BATCH]
    assert (pod.hit(5), pod.cache.state, batch_timestamp(payload)) == (4, PodState.PARTIAL, None)
    assert pod.send(stored([2], 4, parent=1), ["AllBlocksCleared"], stored([3], 20)).cleared
    assert (pod.hit(9), pod.hit(TOKENS[20:25]), pod.cache.state) == (0, 4, PodState.EXACT)


@pytest.mark.parametrize("fields", [{"locality": "REMOTE", "medium": "STORAGE"}, {"ownership": "other"}])
def test_foreign_events_touch_nothing(pod, fields):
    pod.send(stored([1]), stored([2], 4, parent=1, **fields), removed(1, **fields))
    assert (pod.hit(9), pod.index.faults, pod.cache.state) == (4, {Fault.FOREIGN: 2}, PodState.EXACT)


def test_the_limit_on_blocks_is_shared_and_visible(each_kernel):
    index = Index(max_blocks=3)
    first, second = Publisher(index, "a"), Publisher(index, "b")
    first.send(stored([1, 2]))
    assert second.send(stored([1, 2])).faults == [Fault.LIMIT]
    assert (index.blocks, second.cache.state) == (2, PodState.PARTIAL)
    second.send(stored([1]))
    assert second.hit(9) == 4


@pytest.mark.parametrize("timestamp", [1.7e9, 5])
def test_the_timestamp_can_be_read_alone(timestamp):
    assert batch_timestamp(msgspec.msgpack.encode([timestamp, [], 0])) == timestamp
