"""A broken pod draws no traffic, and a good one is not blamed for a request or for the router."""

import asyncio
import json
import resource
import sys
import time
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

from tests.router.test_ext_proc import gateway
from tests.support.processes import Process, free_address
from tests.support.scripted_pods import (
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
from warmpod_router.lifecycle import admission, verdict
from warmpod_router.proxy import upstream


def event(payload, name=None):
    return (f"event: {name}\n" if name else "").encode() + b"data: %b\n\n" % json.dumps(payload).encode()


ROLE = event({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}]})
ERROR = event({"error": {"message": "generation failed", "code": 500}})
PING = b": ping\n\n"
NO_OUTPUT = {
    "nothing": b"",
    "a role": ROLE,
    "comments": PING * 3,
    "an empty completion": event({"choices": [{"index": 0, "text": "", "logprobs": None}]}),
    "a message's start": event({"type": "message_start", "message": {}}, "message_start")
    + event({"type": "content_block_start", "content_block": {"type": "text", "text": ""}}, "content_block_start")
    + event({"type": "content_block_delta", "delta": {"type": "text_delta", "text": ""}}, "content_block_delta"),
    "a response's start": event({"type": "response.created", "response": {"error": None}}, "response.created")
    + event({"type": "response.output_item.added", "item": {}}, "response.output_item.added"),
}
ERRORS = {
    "OpenAI's": ERROR + DONE,
    "Anthropic's": event({"type": "error", "error": {"type": "api_error"}}, "error"),
    "a failed response": event({"type": "response.failed", "response": {"error": None}}, "response.failed"),
}


async def pause(request):
    await asyncio.sleep(0.02)


async def error_under_200(request):
    return web.json_response({"error": {"message": "out of memory", "code": 500}})


@pytest.mark.parametrize(
    ("opening", "ending"), [*((name, "OpenAI's") for name in NO_OUTPUT), *(("a role", name) for name in ERRORS)]
)
async def test_an_error_event_before_any_output_is_retried_unseen(opening, ending):
    async with rig() as it:
        it.script += [stream(NO_OUTPUT[opening], pause, ERRORS[ending]), stream(ROLE, pause, EVENT, DONE)]
        assert await (await it.post(chat(stream=True))).read() == ROLE + EVENT + DONE
        assert await it.metric("router_pod_failures_total", pod=it.seen[0].pod) == 1


async def empty_under_200(request):
    return web.Response(content_type="application/json")


ABORT = event({"choices": [{"index": 0, "delta": {"content": ""}, "finish_reason": "abort"}]})


@pytest.mark.parametrize(
    "fault",
    [
        stream(ROLE, pause, crash),
        stream(ROLE),
        stream(ROLE, DONE),
        stream(ABORT, DONE),
        error_under_200,
        empty_under_200,
    ],
)
async def test_so_are_other_endings_without_output(fault):
    async with rig() as it:
        it.script += [fault, stream(EVENT, DONE)]
        assert await (await it.post(chat(stream=True))).read() == EVENT + DONE


async def test_an_error_event_that_cannot_be_retried_passes_and_is_counted():
    mistake = event({"error": {"message": "too long", "code": 400}}) + DONE
    async with rig() as it:
        it.script += [stream(EVENT, pause, ERROR, DONE), stream(mistake), stream(mistake)]
        assert await (await it.post(chat("one", stream=True))).read() == EVENT + ERROR + DONE
        assert await (await it.post(chat("two", stream=True))).read() == mistake
        assert await it.metric("router_failures_total") == 1
        assert [await it.metric("router_requests_total", status=code) for code in ("200", "400", "500")] == [0, 1, 1]


async def test_the_word_error_in_an_answer_is_none():
    sent = event({"choices": [{"delta": {"content": "error"}}], "error": None}) * 2 + DONE
    async with rig() as it:
        it.script.append(stream(sent))
        assert await (await it.post(chat(stream=True))).read() == sent
        assert await it.metric("router_failures_total") == 0


@pytest.mark.parametrize("before", [b"", EVENT], ids=["first byte", "idle"])
async def test_pings_do_not_keep_a_silent_stream_alive(before):
    async with rig(1, first_byte_timeout=0.3, idle_timeout=0.3) as it:
        it.script.append(stream(before, *[PING, pause] * 10_000))
        assert b"pod_timeout" in await (await it.post(chat(stream=True))).read()


@pytest.mark.parametrize("code", [400, 401, 404, 501])
async def test_a_pod_that_refuses_what_others_take_is_ejected(code):
    async with rig(4, policy="round-robin") as it:
        it.pods[0].unscripted = status(code)
        statuses = Counter([(await it.post(chat(f"Topic {number}"))).status for number in range(24)])
        assert statuses == {200: 23, code: 1}
        assert await it.metric("router_pods_set_aside") == 1
        assert await it.metric("router_pod_failures_total", pod=it.pods[0].id) >= 3


@pytest.mark.parametrize("code", [400, 429, 500])
async def test_a_pod_that_fails_at_once_gets_no_more_than_its_share(code):
    gate = asyncio.Event()
    async with rig(4) as it:
        for pod in it.pods:
            pod.unscripted = stream(EVENT, gate, DONE)
        it.pods[0].unscripted = status(code)
        responses = [await it.open(chat(f"{number} is the topic", stream=True)) for number in range(40)]
        gate.set()
        await asyncio.gather(*(response.read() for response in responses))
        sent = Counter(seen.pod for seen in it.seen)
        assert sent.pop(it.pods[0].id) <= max(sent.values()) + 1


@pytest.mark.parametrize("code", [400, 500])
async def test_requests_that_fail_everywhere_eject_no_pod(code):
    async def judge(request):
        return await (status(code) if b"poison" in await request.read() else answer)(request)

    async with rig(4) as it:
        for pod in it.pods:
            pod.unscripted = judge
        for number in range(30):
            assert (await it.post(chat(f"poison {number // 3}"))).status == code
            assert await it.metric("router_pods_set_aside") == 0
        assert (await it.post(chat())).status == 200
        assert await it.metric("router_pods_set_aside") == 0


async def test_a_refused_key_counts_against_no_pod_when_another_key_sends_the_same_body():
    async def check_key(request):
        return await (answer if request.headers["Authorization"] == "Bearer right" else status(401))(request)

    async with rig(policy="longest-prefix") as it:
        for pod in it.pods:
            pod.unscripted = check_key
        body = chat("A warm prefix. " * 20)
        answers = [await it.post(body, headers={"Authorization": f"Bearer {key}"}) for key in ("right", "no", "right")]
        assert [each.status for each in answers] == [200, 401, 200]
        assert len({each.headers["x-warmpod-pod"] for each in answers}) == 1


async def test_the_picker_too_sees_an_error_under_200_on_a_route_without_a_prompt():
    async with gateway(1) as it:
        exchange = it.exchange()
        await exchange.request(b'{"model": "demo", "input": "a"}', "/v1/embeddings")
        await exchange.start_answer(kind="application/json")
        await exchange.relay(b'{"error": {"code": 500}}', end=True)
        assert await it.metric("router_failures_total") == 1


async def test_most_of_a_pool_is_never_ejected():
    async with rig([{}] * 5 + [{"models": ["other"]}] * 5, policy="round-robin") as it:
        for pod in it.pods[:4]:
            pod.unscripted = status(500)
        for number in range(40):
            await it.post(chat(f"Topic {number}"))
        assert await it.metric("router_pods_set_aside") == 2


@pytest.mark.parametrize("streamed", [True, False])
async def test_a_client_that_gave_up_on_a_silent_pod_is_sent_elsewhere(monkeypatch, streamed):
    monkeypatch.setattr(verdict, "_LEAST_SILENCE_SECONDS", 0.0)
    body = chat("A warm prefix. " * 20, stream=streamed)
    async with rig(3, policy="longest-prefix") as it:
        warm = (await it.post(body)).headers["x-warmpod-pod"]
        it.script.append(hang)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(it.post(body), 0.5)
        await it.comes_to_rest()
        assert (await it.post(body)).headers["x-warmpod-pod"] != warm == it.seen[1].pod
        assert await it.metric("router_failures_total", reason="timeout") == streamed


@pytest.mark.parametrize("in_fleet", [True, False])
async def test_waiting_requests_leave_a_pod_that_has_closed_its_port_and_started_streams_stay(in_fleet):
    gate = asyncio.Event()
    async with rig(policy="longest-prefix", health_interval=0.05) as it:
        it.script += [stream(EVENT, gate, DONE), stream(ROLE, hang), hang]
        started = await it.open(chat("One prefix. " * 20, stream=True))
        waiting = []
        for streamed in (True, False):
            waiting.append(asyncio.create_task(it.post(chat("One prefix. " * 20, stream=streamed))))
            await eventually(lambda: len(it.seen) == 1 + len(waiting))
        (ending,) = {seen.pod for seen in it.seen}
        if not in_fleet:
            it.server.fleet._remove(ending)
        await next(pod for pod in it.pods if pod.id == ending).stop_listening()
        assert [(await post).headers["x-warmpod-pod"] != ending for post in waiting] == [True, True]
        gate.set()
        assert await started.read() == EVENT + DONE


async def test_a_lone_pod_that_has_closed_its_port_may_still_finish():
    gate = asyncio.Event()
    async with rig(1, health_interval=0.05) as it:
        it.script.append(after(gate))
        post = asyncio.create_task(it.post(chat()))
        await eventually(lambda: it.seen)
        await it.pods[0].stop_listening()
        await it.reaches(0, "pod_healthy")
        await asyncio.sleep(0.3)
        gate.set()
        assert (await post).status == 200


@pytest.mark.parametrize(("code", "failures"), [(429, 1), (500, 1), (501, 0), (400, 0)])
async def test_proxy_and_picker_blame_alike(code, failures):
    async with gateway(1) as it:
        it.script.append(status(code))
        await it.post(chat())
        assert await it.metric("router_failures_total") == failures
        exchange = it.exchange()
        await exchange.request()
        await exchange.start_answer(kind="application/json", status=str(code))
        await exchange.relay(b"{}", end=True)
        assert await it.metric("router_failures_total") == 2 * failures


@pytest.mark.parametrize(("kind", "body", "code"), [("text/event-stream", ROLE + ERROR, 200), ("text/plain", b"", 400)])
async def test_behind_a_gateway_a_broken_pod_is_ejected_without_retries(kind, body, code):
    async with gateway(policy="round-robin") as it:
        for number in range(33):
            exchange = it.exchange()
            broken = await exchange.request(json.dumps(chat(f"Topic {number}", stream=True)).encode()) == it.pods[0].id
            await (exchange.start_answer(kind=kind, status=str(code)) if broken else exchange.start_answer())
            await exchange.relay(body if broken else EVENT + DONE, end=True)
        assert await it.metric("router_pods_set_aside") == 1


async def test_a_connect_timer_that_the_routers_own_backlog_ran_out_blames_no_pod(monkeypatch):
    connect = upstream.start_connection

    async def behind_a_backlog(*arguments, **options):
        time.sleep(0.4)
        return await connect(*arguments, **options)

    async with rig(connect_timeout=0.2) as it:
        monkeypatch.setattr(upstream, "start_connection", behind_a_backlog)
        assert await it.refusal(chat()) == (429, "router_overloaded")
        assert await it.metric("router_failures_total") == 0


async def test_a_request_that_waited_too_long_for_the_cpu_is_shed(monkeypatch):
    monkeypatch.setattr(admission, "_LONGEST_BACKLOG_SECONDS", -1)
    async with rig() as it:
        assert await it.refusal(chat()) == (429, "router_overloaded")


async def test_a_router_short_of_descriptors_sheds_and_ejects_nobody():
    gate, listen, admin = asyncio.Event(), free_address(), free_address()
    program = f"import resource; resource.setrlimit({resource.RLIMIT_NOFILE}, (128, 128)); import warmpod.__main__"
    connector = aiohttp.TCPConnector(limit=0)
    async with scripted_pods({}) as ((pod,), _, _), aiohttp.ClientSession(connector=connector) as session:
        flags = ["router", "--pod", pod.spec, "--listen", listen, "--admin", admin, "--health-interval", 0.05]
        with Process(sys.executable, "-c", program, *flags) as process:
            await asyncio.to_thread(process.wait_for, f"http://{admin}/readyz")
            it, pod.unscripted = RouterClient(session, listen, admin), stream(EVENT, gate, DONE)
            responses = [await it.open(chat(stream=True)) for _ in range(100)]
            assert {response.status for response in responses} == {200, 429}
            assert (await responses[-1].json())["error"]["code"] == "out_of_descriptors"
            assert await it.metric("pod_ejections_total") == await it.metric("router_failures_total") == 0
            gate.set()


async def test_a_model_whose_pods_have_left_is_down_and_not_unknown():
    async with rig([{"adapters": ["sql"]}, {"models": ["other"]}]) as it:
        assert await it.metric("router_model_pods", model="demo") == 1
        it.server.fleet._remove(it.pods[0].id)
        for model in ("demo", "sql"):
            response = await it.post(chat(model=model))
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert await it.refusal(chat(model="never")) == (404, "model_not_found")
        assert it.server.models.pod_counts() == {"demo": 0, "other": 1}


@pytest.mark.parametrize("has_had_a_pod", [True, False])
async def test_so_is_the_model_of_a_body_that_names_none(has_had_a_pod):
    async with rig(int(has_had_a_pod)) as it:
        for pod in it.pods:
            it.server.fleet._remove(pod.id)
        assert await it.refusal({"messages": chat()["messages"]}) == (503, "no_pod")
