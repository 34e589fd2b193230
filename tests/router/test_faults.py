"""The router when pods, clients and the indexer fail. Every rig also checks on exit that its load is back to zero."""

import asyncio
import json
import random
import signal
import socket

import aiohttp
import openai
import pytest
from aiohttp import web

from tests.support.processes import free_address, warmpod
from tests.support.scripted_pods import (
    ANSWER,
    DONE,
    EVENT,
    RouterClient,
    after,
    answer,
    chat,
    crash,
    eventually,
    hang,
    rig,
    scripted_pods,
    status,
    stream,
)
from warmpod_proto.runtime.addresses import Address


def raw(*steps):
    """Writes bytes straight to the socket, waits for events, and then closes it."""

    async def act(request):
        for step in steps:
            if isinstance(step, bytes):
                request.transport.write(step)
            else:
                await step.wait()
        request.transport.close()
        await hang(request)

    return act


def last_event(data):
    return json.loads(data.rstrip().rpartition(b"data: ")[2])


HALF_AN_ANSWER = raw(b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 99\r\n\r\n{"cho')
EARLY_FAULTS = {
    "crash": crash,
    "not HTTP": raw(b"\0\1\2 nonsense\r\n\r\n"),
    "half an answer": HALF_AN_ANSWER,
    "a stream's headers only": stream(crash),
    "half an event": stream(EVENT[:20], crash),
    "an empty stream": stream(),
    **{str(code): status(code) for code in (429, 500, 503)},
}


@pytest.mark.parametrize("fault", EARLY_FAULTS)
async def test_another_pod_steps_in_while_the_client_has_nothing(fault):
    async with rig() as it:
        it.script += [EARLY_FAULTS[fault], stream(EVENT, DONE)]
        response = await it.post(chat(stream=True))
        failed, served = it.seen
        assert (response.status, await response.read()) == (200, EVENT + DONE)
        assert response.headers["x-warmpod-pod"] == served.pod != failed.pod
        assert served.body == failed.body
        assert await it.metric("router_retries_total") == 1
        assert await it.metric("router_pod_failures_total", pod=failed.pod) == 1


async def test_a_request_is_tried_on_three_pods_at_most():
    async with rig(5) as it:
        it.script += [crash] * 3
        assert await it.refusal(chat()) == (502, "pod_disconnected")
        it.script += [status(503)] * 3
        response = await it.post(chat())
        assert (response.status, await response.json()) == (503, {"error": {"message": "scripted 503"}})
        assert [len({seen.pod for seen in tries}) for tries in (it.seen[:3], it.seen[3:])] == [3, 3]
        assert len(it.seen) == 6


@pytest.mark.parametrize("fault", [status(500), crash], ids=["500", "crash"])
async def test_healthy_pods_that_fail_every_request_are_set_aside_and_taken_back(fault):
    async with rig(6, policy="least-load") as it:
        for pod in it.pods[:3]:
            pod.unscripted = fault
        await asyncio.gather(*(it.post(chat()) for _ in range(18)))
        assert await it.metric("router_pods_set_aside") == 3
        it.seen.clear()
        assert {(await it.post(chat())).status for _ in range(30)} == {200}
        assert len(it.seen) <= 33

        it.pods[0].unscripted = answer

        async def is_back():
            response = await it.post(chat())
            assert response.status == 200
            return response.headers["x-warmpod-pod"] == it.pods[0].id

        await eventually(is_back)


async def test_pods_are_not_set_aside_for_being_full_nor_left_unused_when_all_fail():
    async with rig(1) as it:
        it.script += [status(429)] * 4 + [status(500), status(500), answer] * 2
        assert [(await it.post(chat())).status for _ in range(10)] == [429] * 4 + [500, 500, 200] * 2
        assert await it.metric("router_pods_set_aside") == 0
        it.script += [status(500)] * 3
        assert [(await it.post(chat())).status for _ in range(4)] == [500, 500, 500, 200]


async def test_the_clients_own_mistake_is_not_retried():
    async with rig() as it:
        it.script += [status(400), status(404)]
        assert [(await it.post(chat())).status for _ in range(2)] == [400, 404]
        assert len(it.seen) == 2


async def test_an_adapter_that_one_pod_has_just_unloaded_is_served_by_another():
    async with rig([{"adapters": ["sql"]}] * 2) as it:
        it.script.append(status(404))
        assert (await it.post(chat(model="sql"))).status == 200


async def test_a_lone_pod_gets_one_more_try_after_a_broken_connection():
    async with rig(1) as it:
        it.script.append(crash)
        assert (await it.post(chat())).status == 200
        it.script += [crash, crash]
        assert await it.refusal(chat()) == (502, "pod_disconnected")


async def test_a_dead_pod_costs_no_request_and_is_taken_back():
    async with rig(policy="round-robin", health_interval=5) as it:
        dead, living = it.pods
        await dead.stop()
        assert {(await it.post(chat())).headers["x-warmpod-pod"] for _ in range(6)} == {living.id}
        assert await it.metric("pod_healthy", pod=dead.id) == 0
        await dead.start()
        await it.reaches(1, "pod_healthy", pod=dead.id)
        assert {(await it.post(chat())).headers["x-warmpod-pod"] for _ in range(2)} == {dead.id, living.id}
        await asyncio.gather(dead.stop(), living.stop())
        assert [(await it.post(chat())).status for _ in range(2)] == [503, 503]


async def test_a_pod_that_never_accepts_is_given_up():
    async with rig(policy="round-robin", connect_timeout=0.5, health_interval=600, metrics_interval=600) as it:
        await it.pods[0].stop()
        address = ("127.0.0.1", Address.parse(it.pods[0].id).port)
        # Once a listener's backlog is full, the kernel ignores further connections.
        with socket.create_server(address, backlog=0), socket.create_connection(address):
            assert {(await it.post(chat())).headers["x-warmpod-pod"] for _ in range(2)} == {it.pods[1].id}
        assert await it.metric("router_failures_total", reason="connect") >= 1


@pytest.mark.parametrize("sent_last", [b"", EVENT[:20]])
async def test_a_stream_that_breaks_ends_in_an_error_event(sent_last):
    gate = asyncio.Event()
    async with rig() as it:
        it.script.append(stream(EVENT + sent_last, gate, crash))
        response = await it.open(chat(stream=True))
        gate.set()
        first, error, rest = (await response.read()).split(b"\n\n")
        assert (first + b"\n\n", last_event(error)["error"]["code"], rest) == (EVENT, "pod_disconnected", b"")
        assert len(it.seen) == 1
        assert await it.metric("router_requests_total", status="502") == 1


async def test_the_openai_client_raises_on_a_broken_stream():
    gate = asyncio.Event()
    async with rig() as it, openai.AsyncOpenAI(base_url=f"{it.url}/v1", api_key="none") as client:
        it.script.append(stream(EVENT, gate, crash))
        chunks = await client.chat.completions.create(**chat(), stream=True)
        gate.set()
        with pytest.raises(openai.APIError, match="connection to the pod broke"):
            _ = [chunk async for chunk in chunks]


async def test_the_error_event_of_an_anthropic_stream_is_named():
    gate = asyncio.Event()
    async with rig() as it:
        it.script.append(stream(b'event: content_block_delta\ndata: {"delta": {"text": "a"}}\n\n', gate, crash))
        response = await it.open(chat(stream=True), "/v1/messages")
        gate.set()
        assert b'\n\nevent: error\ndata: {"type":"error"' in await response.read()


@pytest.mark.parametrize("finished", [False, True])
async def test_a_stream_that_ends_with_its_connection_is_judged_by_its_last_event(finished):
    sent = EVENT + DONE * finished
    async with rig() as it:
        it.script.append(raw(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + sent))
        received = await (await it.post(chat(stream=True))).read()
        assert received.startswith(sent)
        assert received == sent if finished else "error" in last_event(received)


async def test_a_break_after_the_last_event_is_no_error():
    gate = asyncio.Event()
    async with rig() as it:
        it.script.append(stream(EVENT + DONE, gate, crash))
        response = await it.open(chat(stream=True))
        gate.set()
        assert await response.read() == EVENT + DONE


async def test_a_download_that_breaks_never_ends_cleanly():
    gate = asyncio.Event()
    head = b"HTTP/1.1 200 OK\r\nContent-Type: audio/wav\r\nTransfer-Encoding: chunked\r\n\r\n"
    async with rig() as it:
        it.script.append(raw(head + b"4\r\nRIFF\r\n", gate))
        response = await it.open({"model": "demo"}, "/v1/audio/speech")
        gate.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_only_streams_have_a_first_byte_timeout():
    gate = asyncio.Event()
    async with rig(first_byte_timeout=0.2, idle_timeout=0.2) as it:
        it.script.append(after(gate))
        long_generation = asyncio.create_task(it.post(chat()))
        await eventually(lambda: it.seen)
        it.script += [hang, stream(hang)]
        assert await it.refusal(chat(stream=True)) == (504, "pod_timeout")
        await eventually(lambda: it.seen[1].ended and it.seen[2].ended, "the pods to be told")
        gate.set()
        assert await (await long_generation).read() == ANSWER
        assert len(it.seen) == 3


async def test_the_idle_timeout_counts_from_the_latest_chunk():
    async def pause(request):
        await asyncio.sleep(0.05)

    async with rig(idle_timeout=1.0) as it:
        it.script.append(stream(*[EVENT, pause] * 30, hang))
        received = await (await it.post(chat(stream=True))).read()
        assert received.startswith(EVENT * 30)
        assert last_event(received)["error"]["code"] == "pod_timeout"


async def test_requests_leave_a_frozen_pod_but_not_a_draining_one():
    gate = asyncio.Event()
    async with rig(3, policy="least-load", health_interval=0.05, health_timeout=0.5) as it:
        it.script += [hang, after(gate)]
        posts = []
        for fault in (("frozen", True), ("health", status(503))):
            posts.append(asyncio.create_task(it.post(chat())))
            await eventually(lambda: len(it.seen) == len(posts))
            setattr(next(pod for pod in it.pods if pod.id == it.seen[-1].pod), *fault)
        frozen, draining = (seen.pod for seen in it.seen)
        assert (await posts[0]).headers["x-warmpod-pod"] not in (frozen, draining)
        gate.set()
        assert (await posts[1]).headers["x-warmpod-pod"] == draining


async def test_a_pod_too_busy_for_its_health_check_keeps_its_requests_while_it_streams():
    gate = asyncio.Event()

    async def pause(request):
        await asyncio.sleep(0.05)

    async with rig(1, health_interval=0.05, health_timeout=0.3) as it:
        it.script += [after(gate), stream(*[EVENT, pause] * 70, DONE)]
        silent = asyncio.create_task(it.post(chat()))
        await eventually(lambda: it.seen)
        streaming = await it.open(chat(stream=True))
        it.pods[0].frozen = True
        assert (await streaming.read()).endswith(DONE)
        gate.set()
        assert (await silent).status == 200
        assert await it.metric("pod_healthy") == 0


@pytest.mark.parametrize("act", [hang, stream(hang), stream(EVENT, hang)], ids=["whole", "unstarted", "started"])
async def test_a_client_that_leaves_cancels_the_pods_work(act):
    async with rig() as it:
        it.script.append(act)
        post = asyncio.create_task(it.post(chat(stream=act is not hang)))
        await eventually(lambda: it.seen)
        post.cancel()
        await eventually(lambda: it.seen[0].ended, "the pod to be told")
        await it.comes_to_rest()
        assert await it.metric("router_requests_total", status="499") == 1
        assert await it.metric("router_failures_total") == 0
        assert len(it.seen) == 1


class Flood:
    """A stream far larger than all socket buffers on its way."""

    def __init__(self, event_bytes=65_536):
        self.event, self.count = b"data: ".ljust(event_bytes - 2, b"x") + b"\n\n", 2**26 // event_bytes
        self.sent = 0

    async def act(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for self.sent in range(1, self.count + 1):  # noqa: B020
            await response.write(self.event)
            for _ in range(3):
                await asyncio.sleep(0)  # The router shares this loop, and so reads each event alone.
        return response

    async def has_stalled(self):
        before = self.sent
        await asyncio.sleep(0.3)
        return self.sent == before


@pytest.mark.parametrize("event_bytes", [4000, 65_536])
async def test_a_slow_client_holds_the_pod_back(event_bytes):
    flood = Flood(event_bytes)
    async with rig() as it:
        it.script.append(flood.act)
        response = await it.open(chat(stream=True))
        await eventually(flood.has_stalled)
        assert flood.sent < flood.count / 2
        assert sum([len(data) async for data in response.content.iter_any()]) == flood.count * len(flood.event)


async def test_a_client_that_stops_reading_is_dropped_and_no_pod_is_blamed():
    async with rig(client_timeout=0.5) as it:
        it.script.append(Flood().act)
        response = await it.open(chat(stream=True))
        await it.reaches(1, "router_requests_total", status="499")
        assert await it.metric("router_failures_total") == 0
        response.close()


@pytest.mark.parametrize("indexer_is", ["dead", "silent"])
async def test_without_its_indexer_the_router_goes_by_load(indexer_is):
    address = Address.parse(free_address())
    with socket.socket() as listener:
        if indexer_is == "silent":
            listener.bind((address.host, address.port))
            listener.listen()
        async with rig(indexer=(address,), indexer_timeout=0.05) as it:
            assert [(await it.post(chat())).status for _ in range(3)] == [200] * 3
            assert await it.metric("router_unscored_requests_total", reason="indexer_unavailable") == 3


async def test_sigterm_lets_requests_finish_and_ends_those_that_outlast_it():
    gate, listen, admin = asyncio.Event(), free_address(), free_address()
    async with scripted_pods({}) as ((pod,), script, seen), aiohttp.ClientSession() as session:
        with warmpod(
            "router", "--pod", pod.spec, "--listen", listen, "--admin", admin, "--drain-timeout", 4
        ) as process:
            await asyncio.to_thread(process.wait_for, f"http://{admin}/readyz")
            it = RouterClient(session, listen, admin)
            script += [stream(EVENT, gate, DONE), stream(EVENT, hang), after(gate, answer), hang]
            finishing, endless = await it.open(chat(stream=True)), await it.open(chat(stream=True))
            whole = asyncio.create_task(it.post(chat()))
            await eventually(lambda: len(seen) == 3)
            stuck = asyncio.create_task(it.refusal(chat()))
            await eventually(lambda: len(seen) == 4)
            process.send(signal.SIGTERM)
            await eventually(lambda: "waiting up to 4 s for 4 requests" in process.output())
            gate.set()
            assert not await it.is_ready()
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", Address.parse(listen).port))
            assert await finishing.read() == EVENT + DONE
            assert await (await whole).read() == ANSWER
            assert last_event(await endless.read())["error"]["code"] == "shutting_down"
            assert await stuck == (503, "shutting_down")
            assert await asyncio.to_thread(process.wait) == 0
            assert "Traceback" not in process.output()


async def test_load_returns_to_zero_after_a_seeded_storm_of_faults(caplog):
    dice = random.Random(7)
    acts = [answer, hang, stream(EVENT, DONE), stream(EVENT, crash), stream(EVENT, hang), *EARLY_FAULTS.values()]

    async def client(it):
        for _ in range(15):
            post = asyncio.create_task(it.post(chat("a" * dice.randrange(1, 5000), stream=dice.random() < 0.7)))
            await asyncio.wait([post], timeout=dice.choice([0, 0.001, 0.01, 0.3]))
            post.cancel()
            await asyncio.gather(post, return_exceptions=True)

    async with rig(3, first_byte_timeout=0.1, idle_timeout=0.1, max_in_flight=12) as it:
        it.script += dice.choices(acts, k=1000)
        await asyncio.gather(*(client(it) for _ in range(20)))
        await it.comes_to_rest()
        await eventually(lambda: all(seen.ended for seen in it.seen), "the pods to be told")
        assert await it.metric("router_retries_total") > 0
        assert await it.metric("router_requests_total", status="499") > 0
    assert [
        record.message for record in caplog.records if record.exc_info and "warmpod_router" in record.exc_text
    ] == []
