"""What a client of a pod's own port expects of the router's."""

import json

import anthropic
import pytest
from aiohttp import web

from tests.router.test_ext_proc import gateway, headers, set_by
from tests.support.fleet import INSTANT, Worker
from tests.support.scripted_pods import CHAT, chat, eventually, rig, router
from warmpod_router.protocol.cors import Origin

PAGE = "https://chat.example.com"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-stainless-os"}


@pytest.fixture(scope="module")
def worker():
    with Worker(*INSTANT) as started:
        yield started.wait()


async def test_a_body_without_a_model_goes_to_the_only_base_model(worker):
    bodies = {CHAT: {"messages": chat()["messages"]}, "/v1/completions": {"prompt": "A river", "model": None}}
    async with router([worker.pod]) as it:
        for path, body in bodies.items():
            assert (await it.post(body | {"max_tokens": 1}, path)).status == 200
    async with rig([{"models": ["demo", "alias"], "adapters": ["sql"]}, {}]) as it:
        assert (await it.post(bodies[CHAT])).status == 200
    async with rig([{}, {"models": ["other"]}]) as it:
        response = await it.post(bodies[CHAT])
        assert (response.status, (await response.json())["error"]["param"]) == (400, "model")


async def test_tokenizing_routes_are_forwarded(worker):
    async with router([worker.pod]) as it:
        answer = await (await it.post({"model": "demo", "prompt": "A river"}, "/tokenize")).json()
        assert answer == worker.post("/tokenize", {"model": "demo", "prompt": "A river"})


async def test_an_engines_own_routes_go_to_that_engine():
    async def generated(request):
        return web.json_response({"text": "a", "meta_info": {"prompt_tokens": 600, "cached_tokens": 0}})

    pods = [{"owner": "vllm", "pages": {"/version": {"version": "0.32.0"}}}, {"owner": "sglang"}, {"owner": "sglang"}]
    async with rig(pods, policy="longest-prefix") as it:
        it.script += [generated] * 4
        for topic in "abab":
            assert (await it.post({"text": f"{topic} is the topic. " * 40}, "/generate")).status == 200
        first, second, *again = (seen.pod for seen in it.seen)
        assert (again, {first, second}) == ([first, second], {it.pods[1].id, it.pods[2].id})
        assert await it.metric("router_predictions_total") == 4
        for _ in range(3):
            assert await (await it.session.get(f"{it.url}/version")).json() == {"version": "0.32.0"}
        for path in ("/detokenize", "/v1/score"):
            assert ((await it.post({"model": "demo"}, path)).status, it.seen[-1].path) == (200, path)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_usage_of_messages_and_responses_checks_the_prediction(worker, stream):
    text = f"A long opening, {stream}. " * 20
    bodies = {"/v1/messages": chat(f"1 {text}", max_tokens=2), "/v1/responses": {"model": "demo", "input": f"2 {text}"}}
    async with router([worker.pod]) as it:
        await eventually(it.is_ready)
        for path, body in [*bodies.items()] * 2:
            response = await it.post(body | {"stream": stream, "max_output_tokens": 16}, path)
        assert int(response.headers["x-warmpod-cached-tokens"]) > 400
        await it.reaches(4, "router_predictions_total", result="exact")


async def test_errors_on_messages_have_anthropics_shape(tmp_path):
    (tmp_path / "keys").write_text("alice")
    async with gateway(api_key_file=tmp_path / "keys", max_body_bytes=1000) as it:
        trials = [
            ("wrong", chat(), "authentication_error"),
            ("alice", chat(model="unknown"), "not_found_error"),
            ("alice", chat("x" * 1000), "request_too_large"),
        ]
        for key, body, kind in trials:
            with pytest.raises(anthropic.APIStatusError) as refusal:
                await anthropic.AsyncAnthropic(base_url=it.url, api_key=key).messages.create(max_tokens=1, **body)
            assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)
        exchange = it.exchange()
        assert await exchange.request(path="/v1/messages") == 401
        assert json.loads(exchange.reply.immediate_response.body)["type"] == "error"


async def test_only_listed_origins_pass_a_preflight_and_may_read_answers(tmp_path):
    async def open_to_all(request):
        return web.json_response({}, headers={"Access-Control-Allow-Origin": "*"})

    (tmp_path / "keys").write_text("alice")
    async with gateway(
        cors_origin=(Origin.parse("HTTPS://Chat.Example.com:443/"),), api_key_file=tmp_path / "keys"
    ) as it:
        allowed = await it.session.options(it.url + CHAT, headers=PREFLIGHT | {"origin": PAGE})
        assert (allowed.status, allowed.headers["access-control-allow-origin"]) == (204, PAGE)
        assert allowed.headers["access-control-allow-headers"] == "authorization, x-stainless-os"
        assert (await it.session.options(it.url + CHAT, headers=PREFLIGHT | {"origin": f"{PAGE}.evil"})).status == 403
        it.script += [open_to_all] * 2
        for origin, key, expected in [(PAGE, "alice", [PAGE]), (PAGE, "wrong", [PAGE]), ("null", "alice", [])]:
            for method, path in (("POST", CHAT), ("GET", "/v1/models")):
                sent = {"origin": origin, "x-api-key": key}
                response = await it.session.request(method, it.url + path, json=chat(), headers=sent)
                assert response.headers.getall("access-control-allow-origin", []) == expected
        exchange = it.exchange()
        await exchange.tell(request_headers=headers(PREFLIGHT | {":method": "OPTIONS", ":path": CHAT, "origin": PAGE}))
        reply = (await exchange.call.read()).immediate_response
        assert (reply.status.code, set_by(reply.headers)["access-control-allow-origin"]) == (204, PAGE)


@pytest.mark.parametrize("text", ["chat.example.com", "https://chat.example.com/app", "https://*.example.com"])
def test_what_is_no_origin_is_refused(text):
    with pytest.raises(ValueError, match="a scheme and a host"):
        Origin.parse(text)
