"""A pod's large batch or snapshot is applied in slices, with the event loop running in between."""

import asyncio
import time

import msgspec
import pytest

from tests.support.events import BLOCK, POD, ScriptedEngine, intake, serve, tokens, until
from warmpod_indexer.index import Fault, Index, slices
from warmpod_indexer.streams.state import work_queue
from warmpod_indexer.streams.state.mirror import Mirror, StreamCounters
from warmpod_proto.kv.events import BlockStored, encode_batch
from warmpod_proto.kv.framing import Message
from warmpod_worker.engine.block_manager import BlockManager


def batch_of(prompts, cache):
    for number in prompts:
        serve(cache, tokens(number))
    return encode_batch(time.time(), cache.take_events())


@pytest.mark.parametrize(("most_events", "most_bytes"), [(1, 10_000), (7, 10_000), (1000, 300)])
def test_slices_hold_every_event_once_and_in_order(monkeypatch, most_events, most_bytes):
    monkeypatch.setattr(slices, "SLICE_EVENTS", most_events)
    monkeypatch.setattr(slices, "SLICE_BYTES", most_bytes)
    batch = batch_of(range(50), BlockManager(20, BLOCK))
    parts = [part for part in slices.slices(batch) if part is not None]
    events = [msgspec.msgpack.decode(part)[1] for part in parts]
    assert [event for part in events for event in part] == msgspec.msgpack.decode(batch)[1]
    assert max(map(len, events)) <= most_events
    assert max(map(len, parts)) <= most_bytes + 16
    assert list(slices.slices(batch[: len(batch) // 2]))[-1] is Fault.UNDECODABLE_BATCH


async def test_the_loop_runs_during_a_large_batch_and_later_ones_keep_their_order(monkeypatch):
    monkeypatch.setattr(work_queue, "_MOST_WAITING_BYTES", 5000)
    async with ScriptedEngine(blocks=400) as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        engine.publish(batch_of(range(20_000), engine.cache))
        for number in range(20_000, 20_050):
            engine.serve(tokens(number))
        sizes = set()
        while indexer.standing() != ("exact", 50):
            sizes.add((indexer.standing()[0], indexer.index.blocks > 0))
            await asyncio.sleep(0)
        assert ("recovering", True) in sizes
        assert [indexer.hit(tokens(number)) for number in (0, 19_800, 19_999, 20_049)] == [0, 0, 12, 12]


async def test_an_event_that_is_too_large_costs_only_itself():
    async with ScriptedEngine() as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        serve(engine.cache, tokens(1))
        huge = BlockStored([1], None, [0] * slices.MAX_EVENT_BYTES, BLOCK, None, "GPU", None)
        engine.publish(encode_batch(time.time(), [huge, *engine.cache.take_events()]))
        await indexer.reaches("partial", 0)
        await until(lambda: indexer.hit(tokens(1)) == 12)
        assert indexer.index.faults == {Fault.LIMIT: 1}


def test_a_large_snapshot_scores_only_once_all_of_it_is_loaded():
    source = Mirror(Index().add(POD, 0, "m"), StreamCounters())
    source.start(exact=True)
    store = BlockStored(list(range(1, 100_001)), None, [0] * 100_000, 1, None, "GPU", None)
    source.apply(Message(b"", 0, encode_batch(0.0, [store])))
    mirror = Mirror(Index().add(POD, 0, "m"), StreamCounters(), defers=True)
    mirror.load(source.snapshot())
    mirror.show(hidden=False)
    mirror.step()
    assert (mirror.cache.state, 0 < mirror.cache.blocks < 100_000) == ("recovering", True)
    while mirror.work:
        mirror.step()
    assert (mirror.cache.state, mirror.cache.blocks) == ("exact", 100_000)
