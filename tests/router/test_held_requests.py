"""Requests that wait in the router. Here they wait for a pod that runs one adapter at a time."""

import asyncio

from tests.support.scripted_pods import after, chat, eventually, hang, rig, status

ONE_SEAT = {
    "adapters": ["a", "b"],
    "metrics": 'vllm:num_requests_running 0\nvllm:lora_requests_info{max_lora="1",running_lora_adapters=""} 1\n',
}


async def test_a_held_request_waits_for_room_and_one_too_many_gets_429():
    gate = asyncio.Event()
    async with rig([ONE_SEAT], max_held=2) as it:
        it.script.append(after(gate))
        running = asyncio.create_task(it.post(chat(model="a")))
        await eventually(lambda: it.seen)
        leaving, patient = (asyncio.create_task(it.post(chat(model="b"))) for _ in range(2))
        await it.reaches(2, "router_held")
        refused = await it.post(chat(model="b"))
        assert (refused.status, (await refused.json())["error"]["code"]) == (429, "overloaded")
        assert int(refused.headers["Retry-After"]) >= 1
        leaving.cancel()
        await it.reaches(1, "router_held")
        gate.set()
        assert [(await post).status for post in (running, patient)] == [200, 200]
        assert len(it.seen) == 2
        assert await it.metric("router_held_seconds_count") == 1


async def test_a_held_request_is_not_sent_to_a_pod_that_was_ejected_meanwhile():
    async with rig([ONE_SEAT], health_interval=0.05) as it:
        it.script.append(hang)
        running = asyncio.create_task(it.post(chat(model="a")))
        await eventually(lambda: it.seen)
        held = asyncio.create_task(it.refusal(chat(model="b")))
        await it.reaches(1, "router_held")
        it.pods[0].health = status(503)
        await it.reaches(0, "pod_healthy")
        running.cancel()
        assert await held == (503, "no_pod")
        assert len(it.seen) == 1
