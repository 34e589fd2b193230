"""Routing by what pods have published."""

import asyncio
import time

import pytest

from tests.support.central_indexer import CentralIndexer, stored
from tests.support.processes import free_endpoint
from tests.support.scripted_pods import after, eventually, hang, rig
from warmpod_proto.kv.events import BlockStored, encode_batch
from warmpod_proto.kv.framing import make_topic
from warmpod_proto.kv.publisher import Publisher, PublisherSettings
from warmpod_proto.runtime.addresses import Address, Endpoint

COMPLETIONS = "/v1/completions"
BLOCK = 64


def completion(tokens):
    return {"model": "demo", "prompt": tokens}


def store(publisher, tokens, rank=0):
    blocks = len(tokens) // BLOCK
    event = BlockStored(list(range(1, blocks + 1)), None, tokens[: blocks * BLOCK], BLOCK, None, "GPU", None)
    publisher.publish(encode_batch(time.time(), [event], rank))


async def is_heard(it, publisher, rank=0):
    """Publishes harmless batches until one arrives, since a new subscription misses the first."""

    async def heard():
        publisher.publish(encode_batch(time.time(), [], rank))
        return any(pod.rank == rank and pod.seq is not None for pod in await it.server.scorer.list_pods())

    await eventually(heard, "the subscription")


@pytest.mark.parametrize("mode", ["dialled", "central"])
async def test_a_hit_on_one_rank_pins_that_rank(mode):
    endpoint, tokens = Endpoint.parse(free_endpoint(2)), list(range(2020))
    if mode == "dialled":
        fleet, sockets = rig([{"options": f",events={endpoint},ranks=2"}, {}]), PublisherSettings(events=endpoint)
    else:
        fleet, sockets = rig(2, events=endpoint, ranks=2), PublisherSettings(events_to=(endpoint,))
    async with fleet as it, Publisher(sockets, make_topic(it.pods[0].id, "demo"), rank=1) as publisher:
        await is_heard(it, publisher, rank=1)
        store(publisher, tokens, rank=1)

        async def indexed():
            return any(pod.blocks for pod in await it.server.scorer.list_pods())

        await eventually(indexed)
        response = await it.post(completion(tokens), COMPLETIONS)
        assert (it.seen[0].pod, it.seen[0].headers["x-data-parallel-rank"]) == (it.pods[0].id, "1")
        assert response.headers["x-warmpod-cached-tokens"] == str(2020 // BLOCK * BLOCK)


async def test_a_first_hit_does_not_wait_for_a_listing_that_stalls(monkeypatch):
    endpoint, tokens = Endpoint.parse(free_endpoint()), list(range(2020))
    async with (
        rig([{"options": f",events={endpoint}"}]) as it,
        Publisher(PublisherSettings(events=endpoint), make_topic(it.pods[0].id, "demo")) as publisher,
    ):
        await is_heard(it, publisher)
        list_pods = it.server.scorer.list_pods
        monkeypatch.setattr(it.server.scorer, "list_pods", lambda: hang(None))
        store(publisher, tokens)

        async def indexed():
            return any(pod.blocks for pod in await list_pods())

        await eventually(indexed)
        response = await asyncio.wait_for(it.post(completion(tokens), COMPLETIONS), 30)
        assert int(response.headers["x-warmpod-cached-tokens"]) > 0


async def test_a_burst_stays_together_before_any_event():
    gate, shared = asyncio.Event(), list(range(8000))
    endpoints = [Endpoint.parse(free_endpoint()) for _ in range(3)]
    async with rig([{"options": f",events={endpoint}"} for endpoint in endpoints], policy="longest-prefix") as it:
        it.script += [after(gate)] * 6
        posts = [asyncio.create_task(it.post(completion([*shared, last]), COMPLETIONS)) for last in range(6)]
        await eventually(lambda: len(it.seen) == 6)
        gate.set()
        await asyncio.gather(*posts)
        assert len({seen.pod for seen in it.seen}) == 1


async def test_a_request_that_is_not_streamed_leaves_the_queue_on_its_store_event():
    gate, endpoint, tokens = asyncio.Event(), Endpoint.parse(free_endpoint()), list(range(70_000))
    async with (
        rig([{"options": f",events={endpoint}"}]) as it,
        Publisher(PublisherSettings(events=endpoint), b"") as publisher,
    ):
        await is_heard(it, publisher)
        it.script.append(after(gate))
        post = asyncio.create_task(it.post(completion(tokens), COMPLETIONS))
        await it.reaches(len(tokens), "router_pod_queued_tokens")
        (target,) = it.server.scheduler.ledger.targets()
        predicted_end = target.free_at
        store(publisher, tokens)
        await it.reaches(0, "router_pod_queued_tokens")
        assert time.monotonic() < predicted_end
        gate.set()
        await post


async def test_a_pod_that_a_remote_indexer_knows_by_another_name_is_reported(caplog):
    with CentralIndexer() as indexer:
        await asyncio.to_thread(indexer.wait)
        await asyncio.to_thread(indexer.publish, "other-name:8000", "demo", stored(range(8)))
        async with rig(1, indexer=(Address.parse(indexer.grpc),)) as it:
            await eventually(lambda: f"the indexer lists no pod {it.pods[0].id}" in caplog.text)
    assert "other-name:8000, give both one address" in caplog.text
