"""The router before pods that describe themselves as each engine does."""

import json
import time

from tests.router.test_with_events import BLOCK, COMPLETIONS, completion, is_heard, store
from tests.support import recordings
from tests.support.processes import free_endpoint
from tests.support.scripted_pods import eventually, rig
from warmpod_proto.kv.events import AllBlocksCleared, encode_batch
from warmpod_proto.kv.framing import make_topic
from warmpod_proto.kv.publisher import Publisher, PublisherSettings
from warmpod_proto.runtime.addresses import Endpoint

LLAMA_CPP = {"owner": "llamacpp", "pages": {"/props": {"total_slots": 2, "build_info": "b9222-3c585b3"}}}


def vllm(version="0.32.0", **options):
    return {"owner": "vllm", "pages": {"/version": {"version": version}}} | options


def sglang(version="1.0.1", info=None, **options):
    return {"owner": "sglang", "pages": {"/ready": {}, "/server_info": (info or {}) | {"version": version}}} | options


async def listing(it):
    return (await (await it.session.get(f"{it.admin}/v1/pods")).json())["pods"]


async def stored_blocks(it):
    return sum(pod["blocks"] for pod in await listing(it))


async def test_a_mixed_fleet_is_listed_by_engine():
    async with rig([vllm(), sglang(), LLAMA_CPP, {}]) as it:
        pods = await listing(it)
    assert [(pod["engine"], pod["engine_version"]) for pod in pods] == [
        ("vllm", "0.32.0"),
        ("sglang", "1.0.1"),
        ("llama.cpp", "b9222-3c585b3"),
        ("openai", ""),
    ]
    assert ["turn them on" in pod["remedy"] for pod in pods] == [True, True, False, True]


async def test_a_later_rank_is_known_by_its_number_within_its_pod():
    endpoint, tokens = Endpoint.parse(free_endpoint(4)), list(range(2020))
    metrics = "".join(f'vllm:num_requests_running{{engine="{rank}"}} 0\n' for rank in (2, 3))
    async with (
        rig([vllm(metrics=metrics), vllm()], events=endpoint, ranks=4) as it,
        Publisher(PublisherSettings(events_to=(endpoint,)), make_topic(it.pods[0].id, "demo"), rank=3) as publisher,
    ):
        await is_heard(it, publisher, rank=1)
        store(publisher, tokens, rank=3)
        await eventually(lambda: stored_blocks(it))
        response = await it.post(completion(tokens), COMPLETIONS)
        assert (it.seen[0].pod, it.seen[0].headers["x-data-parallel-rank"]) == (it.pods[0].id, "1")
        assert response.headers["x-warmpod-cached-tokens"] == str(2020 // BLOCK * BLOCK)


async def test_a_hybrid_model_on_sglang_is_estimated_and_keeps_its_conversations():
    endpoint, tokens = Endpoint.parse(free_endpoint()), list(range(2020))
    info = json.loads(recordings.sglang_server_info("mamba")) | {"kv_events": None}
    pods = [sglang(info=info), sglang(info=info, options=f",events={endpoint}")]
    async with (
        rig(pods) as it,
        Publisher(PublisherSettings(events=endpoint), make_topic(it.pods[1].id, "demo")) as publisher,
    ):
        await is_heard(it, publisher)
        store(publisher, tokens)
        await eventually(lambda: stored_blocks(it))
        for turn in range(4):
            await it.post(completion(tokens + [7] * 100 * turn), COMPLETIONS)
        assert {seen.pod for seen in it.seen} == {it.pods[1].id}
        (pod,) = (pod for pod in await listing(it) if pod["blocks"])
        assert (pod["state"], "upper bounds" in pod["cause"]) == ("estimated", True)


async def test_sglang_stays_exact_when_next_turns_outrun_its_events():
    endpoint = Endpoint.parse(free_endpoint())
    async with (
        rig([sglang(options=f",events={endpoint}")]) as it,
        Publisher(PublisherSettings(events=endpoint), make_topic(it.pods[0].id, "demo")) as publisher,
    ):
        await is_heard(it, publisher)
        publisher.publish(encode_batch(time.time(), [AllBlocksCleared()]))

        async def is_exact():
            return (await listing(it))[0]["state"] == "exact"

        await eventually(is_exact)
        for predicted, exact in ((96, True), (0, False)):
            for _ in range(10):
                it.server.scorer.note_outcome(it.pods[0].id, 0, predicted, 144)
            assert await is_exact() is exact
