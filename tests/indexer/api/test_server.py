"""An indexer that dials a real worker, and the manual's list of metrics."""

import asyncio
import re
from pathlib import Path

import aiohttp
import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.fleet import INSTANT, Worker
from tests.support.processes import free_address
from tests.support.scripted_pods import eventually, rig
from warmpod import AsyncClient
from warmpod_indexer.api import scoring
from warmpod_indexer.pods import PodSpec
from warmpod_indexer.server import serve
from warmpod_indexer.settings import IndexerSettings
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.rpc import channel_options
from warmpod_proto.stubs.llm_d_pb2 import GetPodScoresRequest
from warmpod_proto.stubs.llm_d_pb2_grpc import IndexerServiceStub

TEXT = "x" * 33


def indexer_of(url, **options):
    ports = {name: Address.parse(free_address()) for name in ("http", "grpc")}
    return IndexerSettings(pod=(PodSpec.parse(url),), health_interval=0.1, health_timeout=30.0, **ports, **options)


async def readiness(settings):
    """As HTTP and gRPC tell it."""
    async with (
        aiohttp.request("GET", f"http://{settings.http}/readyz") as answer,
        grpc.aio.insecure_channel(str(settings.grpc), channel_options()) as channel,
    ):
        health = await HealthStub(channel).Check(HealthCheckRequest())
        return answer.status, HealthCheckResponse.ServingStatus.Name(health.status)


async def is_ready(settings):
    return await readiness(settings) == (200, "SERVING")


async def test_a_pod_is_followed_from_its_url_alone(monkeypatch):
    monkeypatch.setattr(scoring, "_READY_DEADLINE_SECONDS", 1000.0)
    with Worker(*INSTANT, "--block-size", 16) as worker:
        settings = indexer_of(worker.url)
        async with serve(settings), AsyncClient(str(settings.grpc)) as client:
            await eventually(lambda: is_ready(settings))
            await asyncio.to_thread(worker.complete, TEXT)

            async def hit():
                return (await client.score("demo", TEXT)).pods[0].cached_tokens == 32

            await eventually(hit)
            async with grpc.aio.insecure_channel(str(settings.grpc), channel_options()) as channel:
                request = GetPodScoresRequest(prompt=TEXT, model_name="demo", pod_identifiers=["127.0.0.1", "10.0.0.9"])
                answer = await IndexerServiceStub(channel).GetPodScores(request)
            assert [(score.pod, score.score) for score in answer.scores] == [("127.0.0.1", 2.0)]

            worker.process.kill()

            async def ejected_and_scoring_nothing():
                return (await client.pods())[0].healthy is False and not await hit()

            await eventually(ejected_and_scoring_nothing)
            assert await is_ready(settings)


async def test_asking_for_a_new_adapter_finds_it_before_the_next_poll():
    async with rig(1) as scripted:
        (pod,) = scripted.pods
        settings = indexer_of(pod.spec, models_interval=1000.0)
        async with serve(settings), AsyncClient(str(settings.grpc)) as client:

            async def scored(model):
                return (await client.score(model, [1, 2])).pods

            await eventually(lambda: scored("demo"))
            pod.adapters.append("new")
            await eventually(lambda: scored("new"))


async def test_a_dead_pod_holds_readiness_back_only_until_the_deadline(monkeypatch):
    for deadline, expected in ((1000.0, (503, "NOT_SERVING")), (0.0, (200, "SERVING"))):
        monkeypatch.setattr(scoring, "_READY_DEADLINE_SECONDS", deadline)
        settings = indexer_of(f"http://{free_address()}")
        async with serve(settings):
            assert await readiness(settings) == expected


async def test_the_manual_lists_every_metric(indexer):
    manual = (Path(__file__).parents[3] / "docs" / "monitoring.md").read_text()
    pages = [indexer.call("GET", "/metrics")[1]]
    async with rig(1, indexer=(Address.parse(indexer.grpc),)) as router:
        pages.append(await (await router.session.get(f"{router.admin}/metrics")).text())
    names = set(re.findall(r"^# TYPE warmpod_(?:router_)?(\w+)(?<!_created) ", "".join(pages), re.MULTILINE))
    assert len(names) > 30
    assert {name for name in names if f"`{name}`" not in manual} == set()
