"""A stream that joins a warm engine, with no replay: what it may adopt from the prompts that were routed there."""

import itertools
from array import array

import pytest

from tests.support.events import BLOCK, MODEL, POD, serve
from warmpod_indexer.index import Index
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.streams.state import routed_prompts
from warmpod_indexer.streams.state.mirror import StreamCounters
from warmpod_indexer.streams.state.routed_prompts import RoutedPrompts
from warmpod_indexer.streams.state.stream import Stream
from warmpod_proto.kv.events import BlockRemoved, encode_batch
from warmpod_proto.kv.framing import Message
from warmpod_worker.engine.block_manager import BlockManager
from warmpod_worker.engine.sequence import Adapter

PREFIX, OTHER, TAIL = list(range(100, 112)), list(range(200, 212)), list(range(300, 309))


def prompt(ids, model=MODEL, salt=None):
    return Prompt(model, array("Q", ids), salt)


class LateJoiner:
    def __init__(self, **request):
        self.engine, self.index, self.request = BlockManager(64, BLOCK), Index(), request
        serve(self.engine, [*PREFIX, 0], **request)
        self.engine.take_events()
        self.index.set_models(POD, ServedModels((MODEL,), adapters={"a": None}))
        self.routed = RoutedPrompts()
        self.stream = Stream(self.index.add(POD), StreamCounters(), 0, has_replay=False, routed=self.routed)
        self._seqs = itertools.count(1)

    def route(self, *prompts):
        for each in prompts:
            self.stream.note_routed(each, 0)

    def serve(self, ids, **changes):
        serve(self.engine, ids, **self.request)
        (store,) = self.engine.take_events()
        for name, value in changes.items():
            setattr(store, name, value)
        self.publish(store)
        return store

    def publish(self, event):
        seq = next(self._seqs)
        self.stream.receive(Message(b"", seq, encode_batch(float(seq), [event])), 0)

    def hit(self, *arguments, **options):
        return self.index.score(prompt(*arguments, **options))[0].cached_tokens


def test_the_chain_is_adopted_until_its_parent_goes():
    pod = LateJoiner()
    pod.route(prompt([*OTHER, 1]), prompt(PREFIX + TAIL), prompt(PREFIX + TAIL))
    store = pod.serve(PREFIX + TAIL)
    assert (pod.hit(PREFIX + TAIL), pod.hit([*PREFIX[:8], 7]), pod.hit([*OTHER, 1])) == (20, 8, 0)
    assert pod.index.get(POD).state == "partial"
    pod.publish(BlockRemoved([store.parent_block_hash], "GPU", 0))
    assert pod.hit(PREFIX + TAIL) == 0


def test_the_adopted_chain_keeps_its_salt_and_adapter():
    pod = LateJoiner(salt="s", adapter=Adapter("a", 1))
    pod.route(prompt(PREFIX + TAIL, "a", "s"), prompt(OTHER + TAIL))
    pod.serve(PREFIX + TAIL)
    hits = [pod.hit(PREFIX + TAIL, model, salt) for model, salt in (("a", "s"), ("a", None), (MODEL, "s"))]
    assert (hits, pod.hit(OTHER + TAIL)) == ([20, 0, 0], 0)


def test_generated_tokens_may_fill_the_block():
    pod = LateJoiner()
    pod.route(prompt(PREFIX + TAIL[:5]))
    pod.serve(PREFIX + TAIL)
    assert pod.hit(PREFIX + TAIL) == 20


@pytest.mark.parametrize(
    "routed",
    [
        [],
        [prompt(PREFIX + TAIL), prompt(OTHER + TAIL)],
        [prompt(PREFIX + TAIL), prompt(PREFIX + TAIL, salt="s")],
        [prompt(PREFIX + TAIL[:8] + TAIL)],
        [prompt(PREFIX + TAIL, "a")],
        [prompt(PREFIX[:-1] + TAIL)],
        [prompt(PREFIX + TAIL[:2])],
    ],
    ids=["none", "two prefixes", "two salts", "two places", "another adapter", "off the boundary", "too little"],
)
def test_nothing_is_adopted_without_exactly_one_answer(routed):
    pod = LateJoiner()
    pod.route(*routed)
    pod.serve(PREFIX + TAIL)
    assert pod.index.blocks == 0


@pytest.mark.parametrize(
    "changes", [{"medium": "CPU"}, {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 8}]
)
def test_only_full_attention_on_the_gpu_is_adopted(changes):
    pod = LateJoiner()
    pod.route(prompt(PREFIX + TAIL))
    pod.serve(PREFIX + TAIL, **changes)
    assert pod.index.blocks == 0


@pytest.mark.parametrize("cause", ["age", "budget"])
def test_prompts_are_not_kept(cause, monkeypatch):
    monkeypatch.setattr(routed_prompts, "_TOKENS_IN_ALL", 1000)
    pod = LateJoiner()
    pod.route(prompt(PREFIX + TAIL))
    pod.routed.expire(61) if cause == "age" else pod.route(*[prompt(OTHER)] * 20)
    pod.serve(PREFIX + TAIL)
    assert pod.index.blocks == 0
