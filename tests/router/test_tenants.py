"""Teams that share a fleet: who they are, their limits, what pods are told, and their usage."""

import asyncio
import json
import logging

import pytest

from tests.router.test_ext_proc import gateway, headers
from tests.support.redis_server import RedisServer
from tests.support.scripted_pods import DONE, EVENT, after, chat, eventually, rig, router, scripted_pods, status, stream
from warmpod_router.settings import HeaderName

FAIRNESS = "x-llm-d-inference-fairness-id"
BY_HEADER = {"tenant_header": (HeaderName.parse(FAIRNESS.upper()),)}
VLLM = {"owner": "vllm", "pages": {"/version": {"version": "0.32.0"}}}
LONG = chat("A long prefill. " * 1200, stream=True)
"""Until its first token, its pod has no room for another."""


@pytest.fixture
def tenants(tmp_path):
    """Writes a tenants file. Each tenant's key is its name."""

    def write(keys=True, **fields):
        for name in fields:
            (tmp_path / name).write_text(name)
        listed = {name: each | ({"key-file": name} if keys else {}) for name, each in fields.items()}
        (tmp_path / "tenants.yaml").write_text(json.dumps({"tenants": listed}))
        return {"tenants_file": tmp_path / "tenants.yaml"}

    return write


def key(name, **more):
    return {"headers": {"Authorization": f"Bearer {name}", **more}}


async def test_keys_name_tenants_and_no_header_counts_without_its_flag(tenants, tmp_path):
    (tmp_path / "keys").write_text("old-key")
    async with rig(**tenants(chat={}, batch={}), api_key_file=tmp_path / "keys") as it:
        for name in ("chat", "batch", "batch", "old-key"):
            assert (await it.post(chat(), **key(name, **{FAIRNESS: "chat"}))).status == 200
        assert await it.refusal(chat(), headers={FAIRNESS: "chat"}) == (401, "invalid_api_key")
        counts = [await it.metric("router_tenant_requests_total", tenant=name) for name in ("chat", "batch", "default")]
        assert counts == [1, 2, 1]
        assert not any("Authorization" in seen.headers for seen in it.seen)


async def test_a_header_names_any_number_of_tenants_and_labels_stay_bounded(tenants):
    async with rig(**tenants(keys=False, chat={}), **BY_HEADER) as it:
        for name in [*(f'user "{number}"' for number in range(120)), "chat", ""]:
            assert (await it.post(chat(), headers={FAIRNESS: name})).status == 200
        expected = {'user "0"': 1, "(other)": 20, "chat": 1, "default": 1}
        assert {name: await it.metric("router_tenant_requests_total", tenant=name) for name in expected} == expected


async def test_where_the_gateway_has_a_key_no_other_callers_header_counts(tenants, tmp_path):
    (tmp_path / "keys").write_text("gateway")
    async with rig(**tenants(chat={}, batch={}), api_key_file=tmp_path / "keys", **BY_HEADER) as it:
        for name in ("gateway", "batch"):
            await it.post(chat(), **key(name, **{FAIRNESS: "chat"}))
        assert (await it.post(chat(), headers={FAIRNESS: "chat"})).status == 401
        assert [await it.metric("router_tenant_requests_total", tenant=name) for name in ("chat", "batch")] == [1, 1]


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        (VLLM, [-10, -10]),
        ({"owner": "sglang", "pages": {"/server_info": {"enable_priority_scheduling": True}}}, [10, 10]),
        (
            {
                "owner": "sglang",
                "pages": {
                    "/server_info": {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}
                },
            },
            [-10, -10],
        ),
        ({"owner": "sglang", "pages": {"/server_info": {}}}, [None, 0]),
        ({}, [None, 0]),
    ],
)
async def test_an_engine_gets_the_priority_in_its_own_sign_and_never_the_clients(tenants, pod, expected):
    async with rig([pod], **tenants(chat={"priority": 10})) as it:
        for body in (chat(), chat(priority=-999)):
            await it.post(body, **key("chat", **{"X-Vllm-Priority": "-999"}))
        assert [seen.json().get("priority") for seen in it.seen] == expected
        assert not any("x-vllm-priority" in seen.headers for seen in it.seen)


async def test_without_tenants_a_clients_priority_passes():
    async with rig([VLLM]) as it:
        await it.post(chat(priority=-5), headers={"X-Vllm-Priority": "-5"})
        assert (it.seen[0].json()["priority"], it.seen[0].headers["x-vllm-priority"]) == (-5, "-5")


async def test_a_tenant_sees_and_reaches_only_its_models(tenants):
    async with gateway([{"adapters": ["sql"]}, {"models": ["other"]}], **tenants(chat={"models": ["demo"]})) as it:
        listed = await (await it.session.get(f"{it.url}/v1/models", **key("chat"))).json()
        assert [model["id"] for model in listed["data"]] == ["demo"]
        assert (await it.session.get(f"{it.url}/v1/models/other", **key("chat"))).status == 404
        for body in (chat(model="other"), chat(model="sql"), chat(lora_path="sql"), chat(lora_path=["sql"])):
            assert await it.refusal(body, **key("chat")) == (404, "model_not_found")
        assert (await it.post({"input": "a", "lora_path": "sql"}, "/v1/embeddings", **key("chat"))).status == 404
        field = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n%b\r\n'
        form = field % b"demo" + field % b"sql" + b"--b--\r\n"
        assert (await it.session.post(f"{it.url}/v1/audio/transcriptions", data=form, **key("chat"))).status == 404
        for _ in range(3):
            assert (await it.post({"input": "a"}, "/v1/embeddings", **key("chat"))).status == 200
        assert {seen.pod for seen in it.seen} == {it.pods[0].id}
        exchange = it.exchange()
        await exchange.tell(request_headers=gateway_get("/v1/models", "chat"))
        assert json.loads((await exchange.call.read()).immediate_response.body) == listed


def gateway_get(path, name):
    return headers({":method": "GET", ":path": path, "authorization": f"Bearer {name}"}, end=True)


async def test_max_in_flight_limits_one_tenant_through_proxy_and_picker(tenants):
    gate = asyncio.Event()
    async with gateway(**tenants(batch={"max-in-flight": 2}, chat={})) as it:
        it.script.append(after(gate))
        running, picked = asyncio.create_task(it.post(chat(), **key("batch"))), it.exchange()
        await eventually(lambda: it.seen)
        await picked.request(extra={"authorization": "Bearer batch"})
        refused = await it.post(chat(), **key("batch"))
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert await it.metric("router_tenant_refusals_total", tenant="batch", code="tenant_max_in_flight") == 1
        assert await it.metric("router_tenant_in_flight", tenant="batch") == 2
        assert (await it.post(chat(), **key("chat"))).status == 200
        gate.set()
        await running
        assert (await it.post(chat(), **key("batch"))).status == 200


async def test_tokens_a_minute_count_what_was_served(tenants):
    usage = b'data: {"usage": {"prompt_tokens": 100, "completion_tokens": 500}}\n\n'
    async with rig(1, **tenants(batch={"tokens-per-minute": 600})) as it:
        it.script += [status(400)] * 5 + [stream(EVENT, usage, DONE)]
        for expected in [400] * 5 + [200]:
            assert (await it.post(chat("a" * 400, stream=True), **key("batch"))).status == expected
        refused = await it.post(chat("a" * 400), **key("batch"))
        assert (refused.status, (await refused.json())["error"]["code"]) == (429, "tenant_tokens_per_minute")
        assert 1 <= int(refused.headers["Retry-After"]) <= 50


async def test_with_redis_limits_hold_across_replicas_and_restarts(tenants):
    gate, usage = asyncio.Event(), b'data: {"usage": {"prompt_tokens": 5, "completion_tokens": 9000}}\n\n'

    async def refuses(it, code):
        async def refused():
            return (await it.refusal(chat(model="unknown"), **key("batch")))[1] == code

        await eventually(refused, code)

    with RedisServer() as redis:
        options = tenants(batch={"max-in-flight": 1, "tokens-per-minute": 600}) | {"redis": redis.url}
        async with scripted_pods({}) as ((pod,), script, _), router([pod.spec], **options) as one:
            async with router([pod.spec], **options) as other:
                await other.reaches(1, "router_peers")
                script.append(stream(EVENT, gate, usage, DONE))
                running = await one.open(chat(stream=True), **key("batch"))
                await refuses(other, "tenant_max_in_flight")
                gate.set()
                await running.read()
                await refuses(other, "tenant_tokens_per_minute")
            async with router([pod.spec], **options) as restarted:
                await refuses(restarted, "tenant_tokens_per_minute")


@pytest.mark.parametrize("priority", [10, 0], ids=["higher priority", "under its share"])
@pytest.mark.parametrize("limit", [{"max_in_flight": 4}, {"max_held": 3}])
async def test_when_the_router_is_full_a_held_request_of_the_flood_makes_way(tenants, priority, limit):
    gate = asyncio.Event()
    async with rig(1, **tenants(chat={"priority": priority}, batch={}), **limit) as it:
        it.script.append(after(gate))
        # The highest priority is held only behind its own requests.
        flood = [asyncio.create_task(it.post(LONG, **key("chat" if priority else "batch")))]
        await eventually(lambda: it.seen)
        for held in range(1, 4):
            flood.append(asyncio.create_task(it.post(chat(), **key("batch"))))
            await it.reaches(held, "router_held")
        assert (await it.post(chat(), **key("batch"))).status == 429
        chatting = asyncio.create_task(it.post(chat(), **key("chat")))
        assert (await (await flood.pop()).json())["error"]["code"] == "displaced"
        gate.set()
        assert [(await post).status for post in (chatting, *flood)] == [200] * 4


async def test_a_flood_that_is_all_running_does_not_shut_others_out(tenants):
    gate = asyncio.Event()
    async with rig(**tenants(chat={"priority": 10}, batch={}), max_in_flight=2) as it:
        it.script += [stream(EVENT, gate, DONE)] * 2
        flood = [await it.open(chat(stream=True), **key("batch")) for _ in range(2)]
        assert [(await it.post(chat(), **key(name))).status for name in ("batch", "chat")] == [429, 200]
        gate.set()
        assert [await response.read() for response in flood] == [EVENT + DONE] * 2


async def test_a_hold_has_a_limit(tenants):
    gate = asyncio.Event()
    async with rig(1, **tenants(batch={}), first_byte_timeout=0.2) as it:
        it.script.append(after(gate))
        running = asyncio.create_task(it.post(LONG | {"stream": False}, **key("batch")))
        await eventually(lambda: it.seen)
        assert await it.refusal(chat(), **key("batch")) == (429, "held_too_long")
        assert await it.metric("router_tenant_held_seconds_total") >= 0.19
        gate.set()
        await running


async def test_an_isolated_tenant_keeps_its_salt_through_a_rotation_and_shares_it_with_nobody(tenants, tmp_path):
    options = tenants(red={"isolate-cache": True}, blue={"isolate-cache": True}, open={})

    async def salts(*keys, **more):
        async with rig([VLLM], **options, **more) as it:
            for name in keys:
                await it.post(chat(), **key(name))
            return [seen.json().get("cache_salt") for seen in it.seen]

    red, blue, none = await salts("red", "blue", "open")
    assert red and red != blue and none is None
    (tmp_path / "red").write_text("rotated")
    assert await salts("rotated") == [red]
    (tmp_path / "secret").write_text("another secret")
    assert await salts("rotated", salt_secret_file=tmp_path / "secret") != [red]


async def test_usage_is_counted_by_tenant_and_model_and_estimates_are_marked(tenants, caplog):
    counts = {"prompt_tokens": 50, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 32}}
    caplog.set_level(logging.INFO)
    async with rig(1, **tenants(chat={}), log_requests=True) as it:
        it.script += [
            stream(EVENT, b"data: %b\n\n" % json.dumps({"usage": counts}).encode(), DONE),
            stream(EVENT * 9, DONE),
        ]
        for text in ("One", "Two"):
            await it.post(chat(text, stream=True), **key("chat"))
        await it.post(chat(model="made up"), **key("chat"))

        async def tokens(source):
            labels = {"tenant": "chat", "model": "demo", "source": source}
            return [
                await it.metric("router_tenant_tokens_total", kind=kind, **labels)
                for kind in ("prompt", "cached", "output")
            ]

        assert await tokens("reported") == [50, 32, 7]
        prompt, _, output = await tokens("estimated")
        assert (prompt > 0, output) == (True, 9)
        assert await it.metric("router_tenant_first_token_seconds_count", tenant="chat") == 2
        assert await it.metric("router_tenant_refusals_total", model="", code="model_not_found") == 1
        rows = (await (await it.session.get(f"{it.admin}/v1/status")).json())["tenants"]
        shown = {
            row["model"]: (row["used"]["output_tokens"], row["used"]["estimates"], row["used"]["refused"])
            for row in rows
        }
        assert shown == {"demo": (16, 1, 0), None: (0, 0, 1)}
    lines = [vars(record) for record in caplog.records if record.message == "request"][:2]
    assert [(line["tenant"], line["output_tokens"], line["is_estimate"]) for line in lines] == [
        ("chat", 7, False),
        ("chat", 9, True),
    ]
