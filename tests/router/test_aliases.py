"""One name, served by several models."""

import io
from collections import Counter
from email import message_from_bytes

import aiohttp
import openai
import pytest

from tests.router.test_ext_proc import gateway, headers
from tests.support.fleet import INSTANT, workers
from tests.support.scripted_pods import chat, rig, router
from warmpod.options import options_of
from warmpod_router.protocol.aliases import Alias
from warmpod_router.settings import RouterSettings

VERSIONS = [{"models": ["v1"], "context": 4000}, {"models": ["v2"], "context": 2000}]
HALVES = (Alias.parse("chat=v1,v2"),)


def chosen(text):
    alias = Alias.parse(text)
    return [alias.ranked(conversation)[0] for conversation in range(10_000)]


def test_shares_follow_the_weights_and_a_change_moves_no_more_than_it_must():
    before, after = chosen("chat=a:90,b:10"), chosen("chat=b:25,a:75")
    assert (before.count("b"), after.count("b")) == pytest.approx((1000, 2500), rel=0.08)
    assert {move for move in zip(before, after, strict=True) if move[0] != move[1]} == {("a", "b")}
    assert {new for old, new in zip(before, chosen("chat=a:90,b:10,c:20"), strict=True) if old != new} == {"c"}
    assert set(chosen("chat=a:0,b:1")) == {"b"}


def test_aliases_as_people_type_them():
    (option,) = (option for option in options_of(RouterSettings) if option.name == "alias")
    assert option.read(["chat = org/a : 90%, llama3:8b:0.5, small=llama3:8b\ncode=b,"]) == (
        Alias("chat", (("org/a", 90), ("llama3:8b", 0.5))),
        Alias("small", (("llama3:8b", 1),)),
        Alias("code", (("b", 1),)),
    )


@pytest.mark.parametrize("text", ["chat", "=a", "chat=", "c=a:-1,b", "c=a:", "c=a:0", "c=a,a", "c=a:90 b:10", "c=:5"])
def test_a_wrong_alias_is_refused(text):
    with pytest.raises(ValueError, match=r"expected|alias"):
        Alias.parse(text)


async def test_a_conversation_keeps_its_version_through_any_replica():
    async with rig(VERSIONS, alias=HALVES) as it, router([pod.spec for pod in it.pods], alias=HALVES) as replica:
        for topic in range(20):
            await it.post(chat(f"Topic {topic}", model="chat"))
            opening = [{"type": "text", "text": f"Topic {topic}", "cache_control": {"type": "ephemeral"}}]
            turns = [("system", "It is noon."), ("user", opening), ("assistant", "Yes?"), ("user", "Go on.")]
            await replica.post({"model": "chat", "messages": [{"role": role, "content": text} for role, text in turns]})
        models = [seen.json()["model"] for seen in it.seen]
        assert (models[::2], set(models)) == (models[1::2], {"v1", "v2"})
        assert {(seen.pod, seen.json()["model"]) for seen in it.seen} == {(pod.id, pod.models[0]) for pod in it.pods}
        for model, count in Counter(models[::2]).items():
            assert await it.metric("router_alias_requests_total", alias="chat", model=model, status="200") == count
        for prompt in "abcdefgh":
            await it.post({"model": "chat", "prompt": prompt}, "/v1/completions", headers={"X-Session-Id": "s"})
        assert len({seen.pod for seen in it.seen[-8:]}) == 1


async def test_it_is_listed_and_works_on_every_kind_of_body():
    async with rig(VERSIONS, alias=(Alias.parse("chat=v2,absent:1000"), Alias.parse("both=v1:9,v2:1"))) as it:
        listing = await (await it.session.get(f"{it.url}/v1/models")).json()
        contexts = {each["id"]: each["max_model_len"] for each in listing["data"]}
        assert contexts == {"both": 2000, "chat": 2000, "v1": 4000, "v2": 2000}
        await it.post({"model": "chat", "input": "a"}, "/v1/embeddings")
        assert it.seen[-1].json() == {"model": "v2", "input": "a"}
        form = aiohttp.FormData({"model": "chat", "file": io.BytesIO(b"sound")})
        assert (await it.session.post(f"{it.url}/v1/audio/transcriptions", data=form)).status == 200
        assert b'name="model"\r\n\r\nv2\r\n' in it.seen[-1].body
        why = await (await it.session.post(f"{it.admin}/v1/explain", json=chat(model="chat"))).json()
        assert [pod["pod"] for pod in why["pods"]] == [it.pods[1].id]


async def test_a_gateway_gets_the_versions_pod_and_body():
    async with gateway(VERSIONS, alias=(Alias.parse("chat=v2"),)) as it:
        exchange, body = it.exchange(), b'{"model": "chat", "prompt": "a"}'
        assert await exchange.request(body, "/v1/completions", extra={"content-length": "32"}) == it.pods[1].id
        assert (exchange.body, exchange.headers["content-length"]) == (b'{"model":"v2","prompt":"a"}', "27")
        exchange.call.cancel()
        listing = it.exchange()
        await listing.tell(request_headers=headers({":method": "GET", ":path": "/v1/models"}, end=True))
        assert b'"id":"chat"' in (await listing.call.read()).immediate_response.body


async def test_a_stored_response_is_continued_by_its_own_version():
    with workers(1, *INSTANT, "--adapter", "tuned") as (pod,):
        async with router([pod.pod], alias=(Alias.parse("chat=demo,tuned"),)) as it:
            client = openai.AsyncOpenAI(base_url=f"{it.url}/v1", api_key="none")
            responses, models = client.responses, set()
            for topic in range(12):
                first = await responses.create(model="chat", input=f"Topic {topic}", max_output_tokens=16)
                second = await responses.create(
                    model="chat", input="And?", previous_response_id=first.id, max_output_tokens=16
                )
                models.add((first.model, second.model))
            await client.close()
            assert models == {("demo", "demo"), ("tuned", "tuned")}


@pytest.mark.parametrize(("allowed", "served"), [("chat", "v1"), ("tuned", "tuned")])
async def test_a_body_without_a_model_gets_its_tenants_only_one(tmp_path, allowed, served):
    (tmp_path / "tenants.yaml").write_text(f"tenants: {{default: {{models: [{allowed}]}}}}")
    options = {"tenants_file": tmp_path / "tenants.yaml", "alias": (Alias.parse("chat=v1"),)}
    async with rig([{"models": ["v1"], "adapters": ["tuned"]}], **options) as it:
        assert await it.refusal(chat(model="v1")) == (404, "model_not_found")
        for path, body in (("/v1/completions", {"prompt": "a"}), ("/v1/embeddings", {"input": "a"})):
            await it.post(body, path)
            assert it.seen[-1].json() == body | {"model": served}
        form = aiohttp.FormData({"file": io.BytesIO(b"sound")})
        await it.session.post(f"{it.url}/v1/audio/transcriptions", data=form)
        sent = message_from_bytes(
            f"Content-Type: {it.seen[-1].headers['Content-Type']}\n\n".encode() + it.seen[-1].body
        )
        parts = {
            part.get_param("name", header="Content-Disposition"): part.get_payload() for part in sent.get_payload()
        }
        assert parts == {"model": served, "file": "sound"}
