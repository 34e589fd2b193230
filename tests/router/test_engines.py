"""The router before pods that describe themselves as each engine does."""

import asyncio
import json
import time

import pytest
from aiohttp import web

from tests.router.test_ext_proc import gateway
from tests.router.test_with_events import BLOCK, COMPLETIONS, completion, is_heard, store
from tests.support import recordings
from tests.support.processes import free_endpoint
from tests.support.scripted_pods import DONE, EVENT, after, chat, eventually, rig, status, stream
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


@pytest.mark.parametrize("asked", [{"model": "sql"}, {"model": "demo:sql"}, {"lora_path": "sql"}], ids=str)
async def test_each_engine_gets_an_adapter_by_the_name_that_selects_it(asked):
    pods = [sglang(adapters=["sql"]), vllm(adapters=["sql"]), {"adapters": ["sql"]}]
    async with rig(pods) as it:
        it.script += [status(429)] * 2
        assert (await it.post(body := chat(**asked))).status == 200
        sent = {seen.pod: seen.json() for seen in it.seen}
        assert [sent[pod.id] for pod in it.pods] == [body | {"model": "demo:sql"}, body | {"model": "sql"}, body]


async def test_sglang_gets_its_name_of_an_adapter_on_routes_without_a_prompt():
    async with rig([sglang(adapters=["sql"])]) as it:
        for model in ("sql", "demo"):
            await it.post({"model": model, "input": "a"}, "/v1/embeddings")
        assert [seen.json()["model"] for seen in it.seen] == ["demo:sql", "demo"]


async def test_a_gateway_s_fallbacks_take_the_adapter_by_the_same_name():
    pods = [sglang(adapters=["sql"])] * 2 + [vllm(adapters=["sql"])] * 2
    async with gateway(pods, policy="round-robin", ext_proc_fallbacks=3) as it:
        ids, routed = [pod.id for pod in it.pods], set()
        for _ in range(4):
            exchange = it.exchange()
            named = await exchange.request(json.dumps(chat(model="sql")).encode())
            routed.add((json.loads(exchange.body)["model"], frozenset(named.split(","))))
        assert routed == {("demo:sql", frozenset(ids[:2])), ("sql", frozenset(ids[2:]))}


async def test_an_adapter_never_goes_where_the_base_model_would_answer():
    body, route = {"model": "sql", "input": "Hello"}, "/v1/responses"
    async with rig([sglang(adapters=["sql"]), vllm(adapters=["sql"])], policy="round-robin") as it:
        assert {(await it.post(body, route)).headers["x-warmpod-pod"] for _ in range(4)} == {it.pods[1].id}
    async with rig([sglang(adapters=["sql"]), vllm()]) as it:
        assert (await it.refusal(body, route), it.seen) == ((501, "adapter_unavailable"), [])
        assert (await it.post(body | {"model": "demo"}, route)).status == 200


async def test_a_key_s_requests_go_only_where_its_salt_is_honoured_on_that_route():
    pods = [vllm(), sglang(), vllm("0.26.0"), sglang("0.5.23"), LLAMA_CPP, {}]
    async with rig(pods, salt_by_key=True, policy="round-robin") as it:
        for route, honouring in (("/v1/chat/completions", 4), ("/v1/messages", 2)):
            answers = [await it.post(chat(max_tokens=1), route, headers={"x-api-key": "key"}) for _ in range(12)]
            assert {answer.headers["x-warmpod-pod"] for answer in answers} == {pod.id for pod in it.pods[:honouring]}


@pytest.mark.parametrize(
    ("pod", "named", "takes_own_salt"),
    [(sglang("0.5.23"), "sglang 0.5.23", False), (LLAMA_CPP, "llama.cpp", False), ({}, "openai", True)],
)
async def test_isolation_that_no_pod_gives_is_refused_with_the_cause(pod, named, takes_own_salt):
    async with rig([pod], salt_by_key=True) as it:
        response = await it.post(chat(max_tokens=1), "/v1/messages", headers={"x-api-key": "key"})
        error = (await response.json())["error"]
        assert (response.status, it.seen) == (501, [])
        assert named in error["message"] and "/v1/messages" in error["message"]
    async with rig([pod]) as it:
        assert (await it.post(chat(max_tokens=1), "/v1/messages")).status == 200
        response = await it.post(chat(max_tokens=1, cache_salt="mine"), "/v1/messages")
        assert response.status == (200 if takes_own_salt else 501)


async def test_a_salted_request_waits_for_the_pod_that_honours_it_and_takes_no_other():
    async with rig([vllm(), LLAMA_CPP], health_interval=0.05) as it:
        await it.pods[0].stop()
        await it.reaches(1, "pod_healthy")
        assert (await it.refusal(chat(cache_salt="mine")), it.seen) == ((503, "no_pod"), [])


@pytest.mark.parametrize(("choices", "too_low"), [(1, 1), (2, 0)])
async def test_a_later_choice_s_hit_is_no_misprediction(choices, too_low):
    async def report_a_hit(_):
        return web.json_response({"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 96}}})

    async with rig([vllm()]) as it:
        it.script.append(report_a_hit)
        await it.post(completion(list(range(100))) | {"n": choices}, COMPLETIONS)
        await it.comes_to_rest()
        assert await it.metric("router_predictions_total", result="too_low") == too_low


async def test_llama_cpp_s_hits_go_to_the_token_and_a_busy_slot_shares_nothing():
    async def predicted(tokens):
        return int((await it.post(completion(tokens), COMPLETIONS)).headers["x-warmpod-cached-tokens"])

    tokens, gate = list(range(200)), asyncio.Event()
    async with rig([LLAMA_CPP]) as it:
        assert [await predicted(each) for each in (tokens, tokens, [*tokens[:137], 7], tokens)] == [0, 199, 137, 137]
        it.script.append(after(gate))
        running = asyncio.create_task(predicted(tokens))
        await eventually(lambda: len(it.seen) == 5)
        assert await predicted(tokens) == 0
        gate.set()
        assert await running == 199


async def test_llama_cpp_s_timings_are_its_usage():
    last = b'data: {"choices": [], "timings": {"cache_n": 30, "prompt_n": 70, "predicted_n": 1}}\n\n'
    async with rig([LLAMA_CPP]) as it:
        it.script.append(stream(EVENT, last, DONE))
        await it.post(completion(list(range(100))) | {"stream": True}, COMPLETIONS)
        await it.reaches(30, "router_prompt_tokens_total", outcome="cached")


async def test_llama_cpp_s_500_for_a_client_s_mistake_blames_no_pod():
    async def mistake(_):
        return web.json_response({"error": {"code": 500, "message": "Failed to parse messages: no role"}}, status=500)

    async with rig([LLAMA_CPP] * 2) as it:
        it.script.append(mistake)
        assert ((await it.post(chat())).status, len(it.seen)) == (500, 1)
        assert await it.metric("router_failures_total") == 0
