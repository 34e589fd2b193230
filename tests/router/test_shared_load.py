"""Two routers that share their load through a real Redis."""

import asyncio

import msgspec
import pytest

from tests.support.redis_server import RedisServer
from tests.support.scripted_pods import after, chat, eventually, router, scripted_pods


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


async def sees_in_flight(it, expected):
    async def seen():
        async with it.session.post(f"{it.admin}/v1/explain", json=chat()) as response:
            return {pod["pod"]: pod["in_flight"] for pod in (await response.json())["pods"] if pod["in_flight"]}

    async def agrees():
        return await seen() == expected

    await eventually(agrees, f"a load of {expected}")


async def test_a_router_avoids_the_pod_that_another_keeps_busy(redis):
    gate = asyncio.Event()
    async with scripted_pods({}, {}) as (pods, script, seen):
        specs, options = [pod.spec for pod in pods], {"redis": redis.url, "policy": "least-load"}
        async with router(specs, **options) as one, router(specs, **options) as other:
            script.append(after(gate))
            waiting = asyncio.create_task(one.post(chat()))
            busy = (await eventually(lambda: seen))[0].pod
            await sees_in_flight(other, {busy: 1})
            await sees_in_flight(one, {busy: 1})
            assert busy not in [(await other.post(chat())).headers["x-warmpod-pod"] for _ in range(4)]
            gate.set()
            await waiting
            await sees_in_flight(other, {})


async def test_no_request_waits_for_redis_and_sharing_resumes(redis):
    gate = asyncio.Event()
    async with (
        scripted_pods({}) as ((pod,), script, seen),
        router([pod.spec], redis=redis.url) as one,
        router([pod.spec], redis=redis.url) as other,
    ):
        script.append(after(gate))
        waiting = asyncio.create_task(one.post(chat()))
        await sees_in_flight(other, {pod.id: 1})
        redis.pause()
        assert [(await other.post(chat())).status for _ in range(5)] == [200] * 5
        await sees_in_flight(other, {})  # What is no longer confirmed is forgotten.
        redis.kill()
        assert (await other.post(chat())).status == 200
        await asyncio.to_thread(redis.start)
        await sees_in_flight(other, {pod.id: 1})
        gate.set()
        assert (await waiting).status == 200
    assert len(seen) == 7


async def test_corrupt_reports_are_logged_and_ignored(redis, caplog):
    async with scripted_pods({}) as ((pod,), _, _), router([pod.spec], redis=redis.url) as it:

        def report(name, in_flight, backlog):
            return msgspec.msgpack.encode([name, [[pod.id, 0, in_flight, 0, backlog, 0]]])

        with redis.client() as client:
            await eventually(lambda: client.publish("warmpod:load:v1", b"\xc1 nonsense"), "the subscription")
            for message in (b"", report("a", -5, 0.0), report("b", 1, float("nan")), report("c", 3, 0.0)):
                client.publish("warmpod:load:v1", message)
        await sees_in_flight(it, {pod.id: 3})
        assert (await it.post(chat())).status == 200
    assert "no load report" in caplog.text
