"""Explaining a request after it has ended."""

import asyncio
import json

import pytest

from tests.router.test_ext_proc import gateway
from tests.support.fleet import workers
from tests.support.processes import warmpod
from tests.support.scripted_pods import DONE, EVENT, chat, eventually, rig, router, status, stream
from warmpod import AsyncClient, ClientError
from warmpod_router.status import past_requests


async def report_of(it, request_id):
    await it.comes_to_rest()
    async with AsyncClient(it.admin) as client:
        return await client.past_request(request_id)


def named(request_id):
    return {"headers": {"X-Request-Id": request_id}}


async def pause(_):
    await asyncio.sleep(0.2)


async def test_it_tells_each_leg_and_where_the_time_went():
    async with rig() as it:
        it.script += [status(500), stream(pause, EVENT, pause, DONE)]
        await it.post(chat("A private matter", stream=True), **named("a/b?%2F"))
        report = await report_of(it, "a/b?%2F")
        failed, served = report["legs"]
        assert [leg["pod"] for leg in report["legs"]] == [seen.pod for seen in it.seen]
        assert (failed["failure"], served["failure"], served["status"]) == ("The pod answered 500.", None, 200)
        assert [each["pod"] for each in failed["candidates"]] == [failed["pod"], served["pod"]]
        assert sum(failed["candidates"][0]["terms"].values()) == failed["candidates"][0]["cost"]
        assert sum(report["time"].values()) == pytest.approx(report["seconds"])
        assert min(report["time"]["prefill"], report["time"]["decoding"]) > 0.1
        assert min(report["time"].values()) == report["time"]["on_pod"] == 0 < report["time"]["failed_legs"]
        assert "private" not in json.dumps(report)


async def test_slow_and_failed_requests_outlive_the_recent_ones(monkeypatch):
    monkeypatch.setattr(past_requests, "_RECENT", 4)
    monkeypatch.setattr(past_requests, "_SLOWEST_A_MINUTE", 1)
    async with rig(1) as it:
        it.script += [stream(pause, EVENT, DONE), status(400)]
        await it.post(chat(stream=True), **named("slow"))
        await it.post(chat(), **named("failed"))
        await it.post(b"{", **named("refused"))
        for number in range(12):
            await it.post(chat(), **named(f"usual-{number}"))
        assert [(await report_of(it, name))["status"] for name in ("slow", "failed", "refused")] == [200, 400, 400]
        older = await asyncio.gather(*(report_of(it, f"usual-{n}") for n in range(8)), return_exceptions=True)
        assert sum(isinstance(each, ClientError) and "another replica" in each.message for each in older) >= 6
        slowest = (await (await it.session.get(f"{it.admin}/v1/status")).json())["slowest"]
        assert slowest[0]["request_id"] == "slow"


async def test_a_gateways_request_is_explained_too():
    async with gateway() as it:
        exchange = it.exchange()
        pod = await exchange.request(json.dumps(chat(stream=True)).encode(), extra={"x-request-id": "r1"})
        await exchange.start_answer()
        await exchange.relay(EVENT + DONE, end=True)
        report = await report_of(it, "r1")
        assert (report["legs"][0]["pod"], report["time"]["prefill"] > 0) == (pod, True)


async def test_the_command_names_the_hold_and_where_the_prompt_left_the_cache():
    def send(request_id, prompt):
        body = {"model": "demo", "prompt": prompt, "max_tokens": 2, "stream": True}
        return it.post(body | {"stream_options": {"include_usage": True}}, "/v1/completions", **named(request_id))

    with workers(1, "--block-size", 16, "--prefill-token-us", 200) as (pod,):
        async with router([pod.pod]) as it:
            await send("first", [1] * 2000)
            long = asyncio.create_task(send("long", [2] * 6000))
            await eventually(lambda: it.server.scheduler.ledger.entries)
            await send("held", [1] * 640 + [3] * 4000)
            await long
            (leg,) = (report := await report_of(it, "held"))["legs"]
            assert (leg["predicted_tokens"], leg["cached_tokens"], leg["divergence"]["token"]) == (640, 640, 640)
            assert report["time"]["held"] >= leg["held_for"]["prefill"] > 0
            with warmpod("score", "--request", "held", "--router", it.admin) as command:
                assert await asyncio.to_thread(command.wait) == 0
                for words in ("for the pod's earlier prefills", "640 predicted, 640 reported", "tokens 640 to 655"):
                    assert words in command.output()
