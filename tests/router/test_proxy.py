"""What passes through the inference port, and where it goes."""

import asyncio
import gzip
import json
import logging

import aiohttp
import pytest
from aiohttp import web

from tests.support.processes import free_address
from tests.support.scripted_pods import ANSWER, CHAT, DONE, EVENT, after, chat, eventually, rig, router, status, stream

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


async def test_bodies_and_headers_pass_unchanged():
    body = '{ "z":1.10, "model" : "demo",\n"messages":[{"role":"user","content":"\\u00e9 é"}], "new": 1e2 }'.encode()
    headers = {"traceparent": TRACEPARENT, "tracestate": "a=b", "X-Custom": "1", "Authorization": "Bearer theirs"}
    async with rig() as it:
        response = await it.post(
            body, f"{CHAT}?api-version=1%202", headers=headers | {"Connection": "x-hop", "X-Hop": "1"}
        )
        (seen,) = it.seen
        assert (seen.body, seen.path) == (body, f"{CHAT}?api-version=1%202")
        assert {name: seen.headers[name] for name in headers} == headers
        assert "X-Hop" not in seen.headers
        assert seen.headers.getall("Accept-Encoding") == ["identity"]
        assert await response.read() == ANSWER
        assert response.headers["x-warmpod-pod"] == seen.pod
        assert response.headers["x-warmpod-cached-tokens"] == "0"


async def test_half_an_emoji_is_left_for_the_engine_to_judge():
    body = json.dumps(chat("Cut short \ud83d")).encode()
    async with rig(1) as it:
        for path in ("/v1/chat/completions", "/v1/embeddings"):
            assert ((await it.post(body, path)).status, it.seen[-1].body) == (200, body)


async def test_a_stream_passes_byte_for_byte_and_as_it_comes():
    gate = asyncio.Event()
    rest = (b": ping\r\n\r\nda", "ta: é".encode()[:-1], "é".encode()[1:] + b"\n", b"\n", DONE, b"tail")
    async with rig() as it:
        it.script.append(stream(EVENT, gate, *rest))
        response = await it.open(chat(stream=True))
        assert await response.content.readexactly(len(EVENT)) == EVENT
        assert await it.metric("router_pod_in_flight") == 1
        assert await it.metric("router_pod_queued_tokens") == 0
        gate.set()
        assert await response.content.read() == b"".join(rest)
        await it.reaches(1, "router_first_byte_seconds_count")


async def test_a_large_body_and_a_large_answer_pass():
    large = bytes(range(256)) * 24_000
    body = json.dumps({"model": "demo", "input": "x" * 3_000_000}).encode()

    async def sound(request):
        return web.Response(body=large, content_type="audio/wav")

    async with rig() as it:
        it.script.append(sound)
        response = await it.post(body, "/v1/audio/speech")
        assert it.seen[0].body == body
        assert (response.content_length, await response.read()) == (len(large), large)


async def test_a_compressed_body_is_read_and_sent_on_plain():
    body = json.dumps(chat()).encode()
    async with rig() as it:
        assert (await it.post(gzip.compress(body), headers={"Content-Encoding": "gzip"})).status == 200
        assert (it.seen[0].body, it.seen[0].headers.get("Content-Encoding")) == (body, None)


async def test_requests_go_only_to_pods_that_serve_their_model():
    pods = [{"models": ["demo", "alias"], "adapters": ["sql"]}, {}, {"models": ["other"]}]
    async with rig(pods, policy="round-robin") as it:
        first, second, third = (pod.id for pod in it.pods)
        for model, expected in {"demo": {first, second}, "alias": {first}, "sql": {first}, "other": {third}}.items():
            assert {(await it.post(chat(model=model))).headers["x-warmpod-pod"] for _ in range(4)} == expected
        async with it.session.get(f"{it.url}/v1/models") as response:
            listed = {entry["id"]: entry["parent"] for entry in (await response.json())["data"]}
        assert listed == {"demo": None, "alias": None, "other": None, "sql": "demo"}


async def test_requests_go_only_to_pods_whose_context_holds_them():
    async with rig([{"context": 100}, {"context": 200}], policy="round-robin") as it:
        short, long = (pod.id for pod in it.pods)

        async def pods_for(tokens, **fields):
            body = {"model": "demo", "prompt": [7] * tokens} | fields
            return {(await it.post(body, "/v1/completions")).headers["x-warmpod-pod"] for _ in range(4)}

        assert await pods_for(99) == await pods_for(90, max_tokens=10) == {short, long}
        assert await pods_for(100) == await pods_for(90, max_tokens=11) == await pods_for(500) == {long}
        it.script.append(status(503))
        assert (await it.post({"model": "demo", "prompt": [7] * 150}, "/v1/completions")).status == 503


async def test_an_adapter_can_be_named_as_sglang_wants_it():
    async with rig([{}, {"adapters": ["sql"]}], policy="round-robin") as it:
        for body in (chat(model="demo:sql"), chat(lora_path="sql")) * 2:
            assert (await it.post(body)).headers["x-warmpod-pod"] == it.pods[1].id
            assert it.seen[-1].json() == body
        for body in (chat(model="demo:sql"), chat(lora_path="sql"), {"model": "demo:sql", "prompt": [1]}):
            for route in ("score", "explain"):
                answer = await (await it.session.post(f"{it.admin}/v1/{route}", json=body)).json()
                assert [pod["pod"] for pod in answer["pods"]] == [it.pods[1].id]
        assert await it.refusal(chat(model="other:sql")) == (404, "model_not_found")


async def test_health_on_the_inference_port_says_whether_any_pod_is_up():
    async with rig(1, health_interval=0.05) as it:
        for expected in (200, 503):
            async with it.session.get(f"{it.url}/health") as response:
                assert response.status == expected
            await it.pods[0].stop()
            await it.reaches(0, "pod_healthy")


async def test_one_model_can_be_looked_up():
    async with rig([{"models": ["org/model"]}]) as it:
        for spelling in ("org/model", "org%2Fmodel"):
            async with it.session.get(f"{it.url}/v1/models/{spelling}") as response:
                assert (await response.json())["id"] == "org/model"
        async with it.session.get(f"{it.url}/v1/models/none") as response:
            assert response.status == 404


async def test_an_adapter_is_found_the_moment_it_is_loaded():
    async with rig(models_interval=600) as it:
        assert await it.refusal(chat(model="new")) == (404, "model_not_found")
        it.pods[1].adapters.append("new")
        assert (await it.post(chat(model="new"))).headers["x-warmpod-pod"] == it.pods[1].id


async def test_bad_requests_are_refused_in_openai_shape():
    bodies = [b"", b"{", b"[1]", b"\xff", b'{"model": 1}', b'{"model": "demo", "messages": 1}']
    async with rig() as it:
        for body in bodies:
            response = await it.post(body)
            assert response.status == 400, body
            assert (await response.json())["error"].keys() == {"message", "type", "param", "code"}
        assert it.seen == []
        assert await it.metric("router_requests_total", status="400") == len(bodies)


@pytest.mark.parametrize("pods", [0, 1])
async def test_no_pod_is_503(pods):
    async with router([f"http://{free_address()}"] * pods) as it:
        assert await it.refusal(chat()) == (503, "no_pod")


async def test_a_prompt_that_cannot_be_scored_is_served_and_counted():
    async with rig() as it:
        assert (await it.post({"model": "demo", "prompt_embeds": "AAAA"}, "/v1/completions")).status == 200
        assert (await it.post({"model": "demo", "messages": [{"content": 7}]})).status == 200
        assert await it.metric("router_unscored_requests_total", reason="no_tokens") == 2
        assert await it.metric("router_prompt_tokens_total", outcome="not_scorable") > 0


async def test_other_inference_routes_go_by_load():
    gate = asyncio.Event()
    async with rig([{}, {}, {"models": ["other"]}]) as it:
        it.script += [after(gate)] * 4
        body = {"model": "demo", "input": "the same text"}
        posts = [asyncio.create_task(it.post(body, "/v1/embeddings")) for _ in range(4)]
        await eventually(lambda: len(it.seen) == 4)
        gate.set()
        await asyncio.gather(*posts)
        assert sorted(seen.pod for seen in it.seen) == sorted([it.pods[0].id, it.pods[1].id] * 2)


async def test_a_form_is_routed_by_its_model():
    async with rig([{}, {"models": ["whisper"]}]) as it:
        for _ in range(3):
            form = aiohttp.FormData()
            form.add_field("file", b"\0\xff" * 1000, filename="a.wav")
            form.add_field("model", "whisper")
            async with it.session.post(f"{it.url}/v1/audio/transcriptions", data=form) as response:
                assert response.headers["x-warmpod-pod"] == it.pods[1].id
        assert b"\0\xff" * 1000 in it.seen[0].body


@pytest.mark.parametrize("known_from", ["configuration", "metrics"])
async def test_each_rank_is_a_target_of_its_own(known_from):
    pods = [{"options": ",ranks=2"} if known_from == "configuration" else {}]
    async with rig(pods, policy="round-robin", metrics_interval=0.02) as it:
        if known_from == "metrics":
            it.pods[0].metrics = "".join(f'vllm:num_requests_running{{engine="{rank}"}} 0\n' for rank in (0, 1))
            await eventually(lambda: len(it.server.scheduler.ledger.targets()) == 2)
        for wanted in (None, None, "1", "1", "0", "nonsense"):
            await it.post(chat(), headers={"X-Data-Parallel-Rank": wanted} if wanted else {})
        ranks = [",".join(seen.headers.getall("x-data-parallel-rank")) for seen in it.seen]
        assert (sorted(ranks[:2]), ranks[2:]) == (["0", "1"], ["1", "1", "0", "1"])


async def test_a_pod_with_one_rank_gets_no_rank_header():
    async with rig(1) as it:
        await it.post(chat())
        assert "x-data-parallel-rank" not in it.seen[0].headers


async def test_full_cache_reports_are_turned_off():
    async with rig() as it:
        await it.post(chat(vllm_xargs={"kv_cache_report_mode": "full", "kept": 1}))
        assert it.seen[0].json() == chat(vllm_xargs={"kept": 1})


async def test_pods_without_events_still_get_affinity():
    async with rig(4) as it:
        for topic in "abcd":
            opening = f"{topic} is the topic. " * 200
            first = await it.post(chat(opening))
            second = await it.post(chat(opening + "And then?"))
            assert second.headers["x-warmpod-pod"] == first.headers["x-warmpod-pod"]
            assert int(second.headers["x-warmpod-cached-tokens"]) > 3000


@pytest.mark.parametrize(("root", "shared"), [("demo", True), (None, False)])
async def test_only_aliases_share_an_estimated_cache(root, shared):
    async with rig([{"models": ["demo", "other"], "root": root}]) as it:
        await it.post(chat("Hello " * 50))
        answer = await it.post(chat("Hello " * 50, model="other"))
        assert (answer.headers["x-warmpod-cached-tokens"] != "0") == shared


async def test_one_id_ties_the_answer_the_pod_and_the_log(caplog):
    caplog.set_level(logging.INFO)
    async with rig(log_requests=True) as it:
        given = await it.post(chat("secret words", cache_salt="pepper"), headers={"X-Request-Id": "mine-1"})
        made = await it.post(chat(), headers={"X-Request-Id": "not usable"})
        refused = await it.post(b"{")
    ids = [response.headers["x-request-id"] for response in (given, made, refused)]
    assert ids[0] == "mine-1"
    assert len({*ids, "not usable"}) == 4
    assert [seen.headers.getall("x-request-id") for seen in it.seen] == [ids[:1], ids[1:2]]
    lines = [vars(record) for record in caplog.records if record.message == "request"]
    assert [(line["request_id"], line["status"]) for line in lines] == list(zip(ids, (200, 200, 400), strict=True))
    assert lines[0]["pod"] == it.seen[0].pod
    assert not any(word in str(vars(record)) for record in caplog.records for word in ("secret", "pepper"))
