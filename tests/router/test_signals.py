"""What operators see: explanations, the token account, prediction errors and traces."""

import asyncio

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.fleet import INSTANT, workers
from tests.support.processes import free_address
from tests.support.scripted_pods import chat, eventually, rig, router
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.http import listening

COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def fleet():
    with workers(2, *INSTANT) as started:
        yield started


def completion(tokens):
    return {"model": "demo", "prompt": tokens, "max_tokens": 1}


async def admin_post(it, path, body):
    async with it.session.post(it.admin + path, json=body) as response:
        return response.status, await response.json()


async def indexed(it, body, tokens):
    async def has_hit():
        _, scores = await admin_post(it, "/v1/score", body)
        return scores["pods"] and scores["pods"][0]["cached_tokens"] == tokens and scores["pods"][0]["state"] == "exact"

    await eventually(has_hit, "the events")


async def test_an_explanation_names_the_winner_and_where_the_prompt_leaves_its_prefix(fleet):
    cached, asked = completion([1] * 4001), completion([1] * 3205 + [2] * 800)
    async with router([pod.pod for pod in fleet]) as it:
        await asyncio.to_thread(fleet[1].complete, cached["prompt"])
        await indexed(it, cached, 4000)
        _, explained = await admin_post(it, "/v1/explain", asked)
        winner, other = explained["pods"]
        assert (winner["pod"], winner["chosen"], winner["cached_tokens"]) == (fleet[1].id, True, 3200)
        assert (other["chosen"], other["cached_tokens"]) == (False, 0)
        assert winner["cost"] == pytest.approx(sum(winner["terms"].values()), abs=1e-3)
        assert (explained["divergence"]["block"], explained["divergence"]["pod"]) == (200, fleet[1].id)
        assert await it.metric("router_prompt_tokens_total") == 0
        assert (await it.post(asked, COMPLETIONS)).headers["x-warmpod-pod"] == winner["pod"]

        _, confined = await admin_post(it, "/v1/explain", asked | {"pods": [fleet[0].id]})
        assert [pod["pod"] for pod in confined["pods"]] == [fleet[0].id]
        assert (await admin_post(it, "/v1/explain", asked | {"model": "none"}))[0] == 404


async def test_every_prompt_token_is_accounted_for_and_predictions_are_checked(fleet):
    async with router([pod.pod for pod in fleet]) as it:
        await eventually(it.is_ready)
        await it.post(completion([3] * 1601), COMPLETIONS)
        await indexed(it, completion([3] * 1601), 1600)
        await it.post(completion([3] * 1700), COMPLETIONS)
        account = [await it.metric("router_prompt_tokens_total", outcome=name) for name in ("cached", "never_seen")]
        assert account == [1600, 1701]
        assert await it.metric("router_predictions_total", result="exact") == 2
        await it.post(completion([[3] * 1700] * 2), COMPLETIONS)
        assert await it.metric("router_predictions_total") == 2, "a batch's usage is a sum, and cannot be compared"


def reporting(details):
    async def act(request):
        return web.json_response({"usage": {"prompt_tokens": 321, "prompt_tokens_details": details}})

    return act


async def test_a_missing_count_is_zero_only_from_a_pod_that_reports_them():
    async with rig(1) as it:
        it.script += [reporting(None), reporting(None), reporting({"cached_tokens": 320}), reporting(None)]
        for _ in range(4):
            await it.post(completion([1] * 321), COMPLETIONS)
        results = [
            await it.metric("router_predictions_total", result=name) for name in ("exact", "too_high", "too_low")
        ]
        assert results == [1, 1, 0]
        assert await it.metric("router_prediction_error_tokens_total", pod=it.pods[0].id) == 320


async def test_no_label_comes_from_a_request():
    async with rig() as it:
        await it.post(chat(model="from-a-request"))
        await it.post(chat(), "/from-a-request")
        async with it.session.get(f"{it.admin}/metrics") as response:
            assert "from-a-request" not in await response.text()


async def test_the_routers_span_stands_between_the_callers_and_the_pods():
    trace, parent, spans = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331", {}

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.update({span.name: span for scope in resource.scope_spans for span in scope.spans})
        return web.Response()

    collector, address = web.Application(), Address.parse(free_address())
    collector.router.add_post("/v1/traces", collect)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        async with listening(collector, address, "collector"), rig(otlp_endpoint=f"http://{address}") as it:
            await it.post(chat("secret"), headers={"traceparent": f"00-{trace}-{parent}-01"})
            await eventually(lambda: len(spans) == 2, "the spans")
    request, score = spans["POST /v1/chat/completions"], spans["score"]
    assert (request.trace_id.hex(), request.parent_span_id.hex(), score.parent_span_id) == (
        trace,
        parent,
        request.span_id,
    )
    assert it.seen[0].headers.getall("traceparent") == [f"00-{trace}-{request.span_id.hex()}-01"]
    assert {item.key: item.value.string_value for item in request.attributes}["warmpod.pod"] == it.seen[0].pod
    assert "secret" not in str(spans)
