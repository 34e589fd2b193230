"""Each engine's handshake, and every way in which a split request can fail, on scripted pods."""

import asyncio
import contextlib
import json
import time

import pytest
from aiohttp import web

from tests.router.test_engines import sglang, vllm
from tests.router.test_ext_proc import gateway
from tests.support.engines import worker
from tests.support.processes import free_endpoint
from tests.support.scripted_pods import (
    CHAT,
    DONE,
    EVENT,
    after,
    answer,
    chat,
    crash,
    eventually,
    hang,
    rig,
    router,
    scripted_pods,
    status,
    stream,
)
from warmpod_proto.runtime.addresses import Endpoint
from warmpod_router.lifecycle import split
from warmpod_router.protocol.aliases import Alias
from warmpod_router.proxy.upstream import Upstream

PARAMS = "kv_transfer_params"
OFFER = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]], "remote_host": "192.0.2.1", "more": {"x": None}}
PREFILL, DECODE = vllm(options=",role=prefill"), vllm(options=",role=decode")
# As a real decode pod answered a stream when its prefill pod had died.
FAILED_TRANSFER = (
    b'data: {"choices":[{"index":0,"delta":{"role":"assistant","content":""},"finish_reason":null}]}\n\n',
    b'data: {"error": {"message": "Internal server error", "type": "InternalServerError", "code": 500}}\n\n',
    DONE,
)


def counted(cached, **more):
    async def act(request):
        usage = {"prompt_tokens": 500, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached}}
        return web.json_response({"choices": [], "usage": usage, **more})

    return act


offer = counted(0, kv_transfer_params=OFFER)


@contextlib.asynccontextmanager
async def roles(*pods, **options):
    """A policy that follows a rule splits all that it can."""
    async with rig(list(pods or (PREFILL, DECODE)), policy="least-load", **options) as it:
        it.prefill, it.decode = it.pods[0], it.pods[-1]
        it.prefill.unscripted = offer
        it.legs = lambda: [(it.pods.index(next(p for p in it.pods if p.id == s.pod)), s.json()) for s in it.seen]
        yield it
        await it.comes_to_rest()


def path_of(it):
    """Each leg's pod by its number, and whether it had transfer parameters."""
    return [(pod, PARAMS in body) for pod, body in it.legs()]


def bootstrap(mode, **info):
    return sglang(info={"disaggregation_mode": mode, "disaggregation_bootstrap_port": 9100} | info)


@pytest.mark.parametrize(
    ("route", "asked", "limited"),
    [
        (CHAT, chat(max_completion_tokens=9, min_tokens=4), {"max_tokens": 1, "max_completion_tokens": 1}),
        ("/v1/completions", {"model": "demo", "prompt": "Hi"}, {"max_tokens": 1}),
        ("/v1/messages", chat(max_tokens=9), {"max_tokens": 1}),
        ("/v1/responses", {"model": "demo", "input": "Hi"}, {"max_output_tokens": 1, "store": False}),
    ],
)
async def test_nixl_gives_the_decode_pod_the_clients_body_and_the_prefill_pods_parameters(route, asked, limited):
    asked = asked | {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": "s"}
    async with roles() as it:
        it.decode.unscripted = stream(EVENT, DONE)
        for _ in range(2):
            response = await it.post(asked, route, headers={"x-request-id": "mine"})
    (_, first), (_, second), *_ = it.legs()
    assert first.pop("request_id", None) == second.pop("request_id", None)
    kept = {name: value for name, value in asked.items() if name not in ("stream_options", "min_tokens")}
    assert first == kept | limited | {"stream": False, PARAMS: {"do_remote_decode": True, "do_remote_prefill": False}}
    assert second == asked | {PARAMS: OFFER}
    ids = [seen.headers["x-request-id"] for seen in it.seen]
    assert ids[0] == ids[1] != ids[2] == ids[3]
    named = [response.headers[name] for name in ("x-request-id", "x-warmpod-prefill-pod", "x-warmpod-pod")]
    assert named == ["mine", it.prefill.id, it.decode.id]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/completions", {"prompt": ["a", "b"]}),
        ("/v1/completions", {"prompt": "a", "echo": True}),
        ("/v1/completions", {"prompt": "a", "prompt_logprobs": 0}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
        (CHAT, chat(n=2)),
        (CHAT, chat(n="2")),
        (CHAT, chat(use_beam_search=True)),
        (CHAT, chat(truncate_prompt_tokens=-1)),
        ("/v1/responses", {"input": "a", "truncation": "auto"}),
        ("/v1/responses", {"input": "a", "background": True}),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}),
        ("/v1/responses", {"input": "a", "request_id": "resp_1"}),
        ("/v1/responses", {"input": "a", "tools": [{"type": "code_interpreter"}]}),
        ("/v1/embeddings", {"input": "a"}),
    ],
)
async def test_what_the_engine_cannot_split_is_served_whole_and_without_the_clients_own_parameters(route, fields):
    own = {PARAMS: OFFER, "bootstrap_host": "192.0.2.1"}
    headers = {"X-Prefiller-Host-Port": "192.0.2.1:1", "x-override-bootstrap-host": "192.0.2.1"}
    body = json.dumps({"model": "demo"} | own | fields).replace("kv_transfer", "kv\\u005ftransfer").encode()
    async with roles() as it:
        response = await it.post(body, route, headers=headers)
    (seen,) = it.seen
    assert (response.status, seen.pod, "x-warmpod-prefill-pod" in response.headers) == (200, it.decode.id, False)
    assert b"192.0.2.1" not in seen.body + ascii(dict(seen.headers)).encode()


async def test_without_roles_a_clients_own_parameters_pass():
    async with rig([vllm()]) as it:
        await it.post(chat(kv_transfer_params=OFFER), headers={"x-prefiller-host-port": "192.0.2.1:1"})
    assert (it.seen[0].json()[PARAMS], it.seen[0].headers["x-prefiller-host-port"]) == (OFFER, "192.0.2.1:1")


@pytest.mark.parametrize(
    "pods", [(vllm("0.18.0", options=",role=prefill"), DECODE), (PREFILL, vllm()), (bootstrap("prefill"), DECODE)]
)
async def test_pods_that_cannot_exchange_a_cache_are_not_paired(pods):
    async with roles(*pods) as it:
        await it.post(chat(max_tokens=9), "/v1/messages")
    assert path_of(it) == [(1, False)]


async def test_a_failed_transfer_on_a_stream_is_retried_unseen_and_a_run_of_them_pauses_splitting():
    async with roles() as it:
        it.script.extend([offer, stream(*FAILED_TRANSFER), stream(EVENT, DONE)] * 2)
        for _ in range(2):
            response = await it.post(chat(stream=True), headers={"x-request-id": "r"})
            assert (await response.read(), "x-warmpod-prefill-pod" in response.headers) == (EVENT + DONE, False)
        await it.post(chat())
        assert path_of(it) == [(0, True), (1, True), (1, False)] * 2 + [(1, False)]
        assert await it.metric("router_failures_total", reason="transfer") == 2
        assert await it.metric("router_pod_failures_total", pod=it.decode.id) == 0
        report = await (await it.session.get(f"{it.admin}/v1/requests/r")).json()
        first, second = report["legs"]
        assert ("not transferred" in first["failure"], first["prefill"]["pod"]) == (True, it.prefill.id)
        assert (second["failure"], second["prefill"]) == (None, None)

        async def is_split():
            return "x-warmpod-prefill-pod" in (await it.post(chat())).headers

        await eventually(is_split)


@pytest.mark.parametrize("act", [status(500), status(400), status(429), answer, counted(0, kv_transfer_params=None)])
async def test_when_the_prefill_leg_gives_nothing_to_pull_the_request_is_served_whole(act):
    async with roles() as it:
        it.prefill.unscripted = act
        assert (await it.post(chat())).status == 200
        assert await it.metric("router_pod_failures_total", pod=it.decode.id) == 0
    assert path_of(it) == [(0, True), (1, False)]


async def test_a_prefill_pod_that_dies_is_replaced_once_and_then_done_without():
    async with roles(PREFILL, PREFILL, PREFILL, DECODE) as it:
        it.script.extend([crash, crash])
        assert (await it.post(chat())).status == 200
    (first, _), (second, _), last = path_of(it)
    assert (first != second, last) == (True, (3, False))


@pytest.mark.parametrize("pods", [(PREFILL, DECODE), (bootstrap("prefill"), bootstrap("prefill"), bootstrap("decode"))])
async def test_a_prefill_pod_that_shuts_down_without_answering_is_not_waited_for_with_one_decode_pod(pods):
    async with roles(*pods) as it:
        for pod in it.pods[:-1]:
            pod.unscripted = hang
        it.decode.unscripted = after(gate := asyncio.Event())
        request = asyncio.create_task(it.post(chat()))
        asked = await eventually(lambda: {seen.pod for seen in it.seen} - {it.decode.id})
        for pod in it.pods[:-1]:
            pod.unscripted = offer
            if pod.id in asked:
                await pod.stop_listening()
        await eventually(lambda: all(seen.ended for seen in it.seen if seen.pod in asked), "a new try", 20)
        gate.set()
        assert (await request).status == 200


async def test_when_the_decode_pod_dies_the_prompt_is_prefilled_again_for_another():
    async with roles(PREFILL, DECODE, DECODE) as it:
        it.script.extend([offer, crash, counted(0, kv_transfer_params=OFFER | {"more": 2})])
        assert (await it.post(chat())).status == 200
    (_, (first, _), _, (second, body)) = it.legs()
    assert ({first, second}, body[PARAMS]["more"]) == ({1, 2}, 2)


async def test_parameters_that_may_be_stale_are_never_sent(monkeypatch):
    monkeypatch.setattr(split, "_FRESH_SECONDS", 0.2)

    async def freezes_the_router(request):
        time.sleep(0.5)
        return await offer(request)

    async with roles(processes=1) as it:
        it.script.append(freezes_the_router)
        assert (await it.post(chat())).status == 200
    assert path_of(it) == [(0, True), (1, False)]


async def test_parameters_that_go_stale_while_the_decode_pod_is_dialled_are_never_sent(monkeypatch):
    async def slowly(self, pod, connect=Upstream._connect):
        await asyncio.sleep(0.3 * (pod.spec.role == "decode"))
        return await connect(self, pod)

    monkeypatch.setattr(split, "_FRESH_SECONDS", 0.2)
    monkeypatch.setattr(Upstream, "_connect", slowly)
    async with roles(processes=1) as it:
        assert (await it.post(chat())).status == 200
        assert await it.metric("router_pod_failures_total", pod=it.decode.id) == 0
    assert path_of(it) == [(0, True), (1, False)]


@pytest.mark.parametrize(
    ("pods", "script"),
    [((), [hang]), ((), [offer, hang]), ((bootstrap("prefill"), bootstrap("decode")), [hang, hang])],
)
async def test_a_client_that_leaves_cancels_every_leg(pods, script):
    async with roles(*pods) as it:
        it.script.extend(script)
        request = asyncio.create_task(it.post(chat()))
        await eventually(lambda: len(it.seen) == len(script))
        request.cancel()
        await eventually(lambda: all(seen.ended for seen in it.seen))
        await it.comes_to_rest()
        assert (len(it.seen), await it.metric("router_failures_total")) == (len(script), 0)


async def test_the_hit_is_the_prefill_pods_in_metrics_history_and_a_tenants_usage(tmp_path):
    (tenants := tmp_path / "tenants.yaml").write_text("tenants: {default: {priority: 3, isolate-cache: false}}")
    async with roles(tenants_file=tenants) as it:
        it.script.extend([counted(32, kv_transfer_params=OFFER), counted(500)])
        await it.post(chat("x" * 480), headers={"x-request-id": "r"})
        await it.reaches(32, "router_tenant_tokens_total", kind="cached")
        assert await it.metric("router_tenant_tokens_total", kind="prompt") == 500
        assert await it.metric("router_prompt_tokens_total", outcome="cached") == 32
        assert await it.metric("router_predictions_total", pod=it.prefill.id, result="too_low") == 1
        assert await it.metric("router_predictions_total", pod=it.decode.id) == 0
        report = await (await it.session.get(f"{it.admin}/v1/requests/r")).json()
    assert (report["pod"], report["prefill_pod"], report["cached_tokens"]) == (it.decode.id, it.prefill.id, 32)
    assert sum(report["time"].values()) == pytest.approx(report["seconds"])
    assert [body["priority"] for _, body in it.legs()] == [-3, -3]


async def test_without_a_prefill_pod_requests_are_whole_and_without_a_decode_pod_refused():
    async with roles(vllm(options=",role=prefill,drain=true"), DECODE) as it:
        assert (await it.post(chat())).status == 200
        assert path_of(it) == [(1, False)]
    async with roles(PREFILL) as it:
        response = await it.post(chat())
        assert (response.status, "without a decode pod" in await response.text(), it.seen) == (503, True, [])
        assert (await it.session.get(f"{it.url}/health")).status == 503


@pytest.mark.parametrize("role", ["decode", "both"])
async def test_a_pod_that_shows_nixl_never_gets_the_parameters_of_mooncake(role):
    metrics = '\nvllm:cache_config_info{block_size="16"} 1\nvllm:nixl_num_failed_transfers_total 0\n'
    nixl = vllm(options=f",role={role}") | {"metrics": metrics}
    async with scripted_pods({"pages": {"/query": {"0": {"engine_id": "zero"}}}}) as ((server,), _, _):
        mooncake = vllm(options=f",role=prefill,bootstrap-port={server.id.split(':')[1]}")
        async with roles(mooncake, nixl) as it:
            await it.post(chat())
        assert path_of(it) == [(1, False)]
        async with roles(PREFILL, mooncake, nixl) as it:
            for _ in range(2):
                await it.post(chat())
        assert path_of(it) == [(0, True), (2, True)] * 2


async def test_mooncake_names_the_transfer_and_the_engine_and_sends_both_legs_at_once():
    query = {"0": {"engine_id": "zero", "worker_addr": {}}, "1": {"engine_id": "one", "worker_addr": {}}}
    async with scripted_pods({"pages": {"/query": query}}) as ((server,), _, _):
        prefill = vllm(options=f",role=prefill,ranks=2,bootstrap-port={server.id.split(':')[1]}")
        async with roles(prefill, DECODE) as it:
            it.prefill.unscripted, it.decode.unscripted = after(gate := asyncio.Event()), after(gate)
            request = asyncio.create_task(it.post(chat(), headers={"x-data-parallel-rank": "1"}))
            await eventually(lambda: len(it.seen) == 2)
            gate.set()
            assert (await request).status == 200
    sent = dict(it.legs())
    name = sent[0][PARAMS]["transfer_id"]
    assert sent[0][PARAMS] == {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": name}
    assert sent[1] == chat() | {
        PARAMS: {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": name,
            "remote_bootstrap_addr": f"http://{server.id}",
            "remote_engine_id": "one",
        }
    }


@pytest.mark.parametrize(
    ("route", "asked"),
    [
        (CHAT, chat()),
        (CHAT, chat(n=2, bootstrap_room=7)),
        ("/v1/completions", {"model": "demo", "prompt": "Hi"}),
        ("/v1/messages", chat(max_tokens=9)),
        ("/v1/responses", {"model": "demo", "input": "Hi", "store": False}),
    ],
)
async def test_sglang_says_its_own_roles_and_meets_in_a_room_that_fits_the_rank(route, asked):
    async with roles(bootstrap("prefill", dp_size=4) | {"options": ",ranks=4"}, bootstrap("decode")) as it:
        it.decode.unscripted = after(gate := asyncio.Event())
        request = asyncio.create_task(it.post(asked, route, headers={"x-data-parallel-rank": "3"}))
        await eventually(lambda: len(it.seen) == 2)
        gate.set()
        assert (await request).status == 200
    sent = dict(it.legs())
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 9100, "bootstrap_room": sent[1]["bootstrap_room"]}
    assert sent[1] == asked | room | {"disagg_prefill_dp_rank": 3}
    assert sent[0] == sent[1] | {"routed_dp_rank": 3, "stream": False}
    assert (room["bootstrap_room"] % 4, 2**16 < room["bootstrap_room"] < 2**63) == (3, True)


@pytest.mark.parametrize(
    ("failing", "code", "said"),
    [(0, 500, "The prefill leg failed"), (0, 400, "scripted 400"), (1, 500, "scripted 500"), (1, 400, "scripted 400")],
)
async def test_when_one_leg_of_sglang_fails_the_other_is_cancelled_and_the_client_is_told(failing, code, said):
    async with roles(bootstrap("prefill"), bootstrap("decode")) as it:
        it.pods[failing].unscripted, it.pods[1 - failing].unscripted = (
            after(gate := asyncio.Event(), status(code)),
            hang,
        )
        request = asyncio.create_task(it.post(chat()))
        await eventually(lambda: len(it.seen) == 2)
        gate.set()
        response = await request
        assert (response.status, said in await response.text()) == (code, True)
        await eventually(lambda: all(seen.ended for seen in it.seen))
        assert await it.metric("router_pod_failures_total", pod=it.pods[1 - failing].id) == 0


async def test_what_a_decode_pod_of_sglang_cannot_serve_is_refused_with_the_cause():
    async with roles(bootstrap("decode")) as it:
        response = await it.post(chat())
        assert (response.status, "without a prefill pod" in await response.text()) == (503, True)
        asked = {"model": "demo", "prompt": "a", "echo": True, "logprobs": 1}
        assert await it.refusal(asked, "/v1/completions") == (400, "unsupported_parameter")
        assert it.seen == []


@pytest.mark.parametrize(("reported", "checked"), [(16, 1), (500, 0)])
async def test_behind_a_gateway_the_decode_pods_sidecar_is_told_the_prefill_pod(reported, checked):
    usage = b'data: {"usage": {"prompt_tokens": 500, "prompt_tokens_details": {"cached_tokens": %d}}}\n\n' % reported
    own = {"x-prefiller-host-port": "192.0.2.1:1"}
    async with gateway([PREFILL, DECODE], policy="least-load") as it:
        prefill, decode = (pod.id for pod in it.pods)
        exchange, body = it.exchange(), json.dumps(chat(stream=True, kv_transfer_params=OFFER)).encode()
        assert await exchange.request(body, extra=own, subset=[decode]) == decode
        assert (exchange.headers["x-prefiller-host-port"], json.loads(exchange.body)) == (prefill, chat(stream=True))
        assert "x-prefiller-host-port" not in exchange.reply.request_headers.response.header_mutation.remove_headers
        assert (await exchange.start_answer())["x-warmpod-prefill-pod"] == prefill
        assert await it.metric("router_pod_in_flight") == 2
        await exchange.relay(EVENT)
        await it.reaches(0, "router_pod_in_flight", pod=prefill)
        await exchange.relay(usage + DONE, end=True)
        await it.comes_to_rest()
        assert await it.metric("router_predictions_total") == checked
        assert await it.metric("router_predictions_total", pod=decode) == 0

        whole, unstreamed = it.exchange(), it.exchange()
        assert await whole.request(json.dumps(chat(n=2)).encode(), extra=own) == decode
        assert "x-prefiller-host-port" in whole.reply.request_headers.response.header_mutation.remove_headers
        assert await unstreamed.request() == decode
        await it.reaches(0, "router_pod_in_flight", pod=prefill)
        assert await it.metric("router_pod_in_flight", pod=decode) == 2


async def test_workers_give_the_same_answers_split_as_whole_and_a_stored_response_goes_on():
    async with contextlib.AsyncExitStack() as stack:
        sockets = ({"events": Endpoint.parse(free_endpoint())} for _ in range(2))
        prefill, decode = [await stack.enter_async_context(worker(kv_transfer=True, **each)) for each in sockets]
        pods = f"{prefill},role=prefill", f"{decode},role=decode"
        it = await stack.enter_async_context(router(pods, policy="least-load", alias=(Alias.parse("chat=demo"),)))
        for route, asked in ((CHAT, chat(model="chat")), ("/v1/messages", chat(max_tokens=9, stream=True))):
            response = await it.post(asked, route)
            assert ('"F' in await response.text(), response.headers["x-warmpod-prefill-pod"] in prefill) == (True, True)
        first = await it.post({"model": "demo", "input": "Hi"}, "/v1/responses")
        asked = {"model": "demo", "input": "More", "previous_response_id": (await first.json())["id"]}
        second = await it.post(asked, "/v1/responses")
        assert [(each.status, "x-warmpod-prefill-pod" in each.headers) for each in (first, second)] == [
            (200, True),
            (200, False),
        ]
        listed = [await (await it.session.get(f"{it.admin}/v1/{page}")).json() for page in ("pods", "status")]
        assert [{pod["role"] for pod in page["pods"]} for page in listed] == [{"prefill", "decode"}] * 2
        assert [pod["requests"] for pod in listed[1]["pods"]] == [3, 4]
