"""The ways from a request to a prompt, against real workers."""

import asyncio
import logging
import threading

import pytest
from aiohttp import web

from tests.support.chats import QUESTION, TOOL, model_folder, said, smol_folder, text
from tests.support.engines import front, worker
from tests.support.processes import free_address
from warmpod_indexer.keys import prompt_keys
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.prompt import MediaSpan
from warmpod_indexer.tokens import registry as tokenizer_registry
from warmpod_indexer.tokens.demo import demo_tokenizer
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.registry import TokenizerRegistry
from warmpod_indexer.tokens.settings import TokenizerChoice
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import ApiError
from warmpod_worker.settings import AdapterOption

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
NO_ROUTES = ("/render", "/tokenize")
HI = {"messages": [said("user", "Hi")]}
HI_IDS = [256, *b"user\nHi", 257, 10, 256, *b"assistant\n"]
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 50_000}}


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.01)


async def test_the_demo_model_needs_no_pod(tokens):
    reader = await tokens()
    prompt = await reader.prompt(**HI, cache_salt="s")
    assert (prompt.tokens.tolist(), prompt.salt, prompt.estimated) == (HI_IDS, "s", False)
    assert (await reader.prompt(COMPLETIONS, prompt=["é", "second"])).tokens.tolist() == [0xC3, 0xA9]
    assert await reader.prompt(COMPLETIONS, prompt_embeds="AAAA") is None


async def test_ids_need_no_tokenizer_and_are_truncated_like_texts(tokens, start):
    reader = await tokens(await start(worker(max_model_len=4, served_model_name=("m",))))

    async def ids(**fields):
        return (await reader.prompt(COMPLETIONS, model="m", prompt=[1, 2, 3, 4, 5], **fields)).tokens.tolist()

    assert await ids() == [1, 2, 3, 4, 5]
    assert await ids(truncate_prompt_tokens=2) == [4, 5]
    assert await ids(truncate_prompt_tokens=2, truncation_side="right") == [1, 2]
    assert await ids(truncate_prompt_tokens=-1) == [3, 4, 5]


async def test_aliases_and_adapters_use_the_tokenizer_that_the_pod_loaded(tokens, start):
    reader = await tokens(await start(worker(served_model_name=("one", "two"), adapter=(AdapterOption("a"),))))
    for model in ("one", "two", "a"):
        prompt = await reader.prompt(model=model, **HI)
        assert (prompt.model, prompt.tokens.tolist()) == (model, HI_IDS)


async def test_a_name_from_a_request_is_never_loaded(tokens, start, monkeypatch):
    loaded = []
    monkeypatch.setattr(tokenizer_registry, "load_tokenizer", lambda source, _: loaded.append(source))
    reader = await tokens(await start(worker()))
    for model in (str(smol_folder()), "some/model"):
        assert (await reader.prompt(model=model, **HI)).estimated
    assert loaded == []


def test_where_a_tokenizer_is_looked_for():
    served = ServedModels(("chat", "org/name", "/a/b"), "/models/x", {"lora": None})
    assert TokenizerRegistry(()).sources("lora", served) == ("/models/x", "org/name")
    assert TokenizerRegistry([TokenizerChoice("org/name", "./here")]).sources("lora", served) == ("./here",)
    assert TokenizerRegistry([TokenizerChoice("chat", "engine")]).sources("chat", served) == ()


async def test_a_slow_load_holds_no_request_up(tokens, start, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(tokenizer_registry, "load_tokenizer", lambda *_: release.wait() and demo_tokenizer())
    reader = await tokens(await start(worker()))
    assert (await reader.prompt(**HI)).tokens.tolist() == HI_IDS
    assert (reader.way("engine"), reader.way("local")) == (1, 0)
    release.set()

    async def local():
        return await reader.prompt(**HI) and reader.way("local")

    await until(local)


@pytest.mark.parametrize("hidden", [(), ("/render",)])
@pytest.mark.parametrize("source", ["engine", "missing", "no template"])
async def test_the_engine_is_asked_where_there_is_no_tokenizer_or_template(tokens, start, tmp_path, hidden, source):
    sources = {"engine": "engine", "missing": tmp_path / "x", "no template": model_folder(tmp_path, chat_template=None)}
    reader = await tokens(await start(front(await start(worker()), hidden=hidden)), source=sources[source])
    assert (await reader.prompt(**HI)).tokens.tolist() == HI_IDS
    assert (await reader.prompt(**HI, truncate_prompt_tokens=3)).tokens.tolist() == HI_IDS[-3:]
    assert reader.way("engine") == 2


async def test_tokenize_is_given_what_it_has_no_fields_for(tokens, start):
    seen = []
    reader = await tokens(await start(front(await start(worker()), hidden=("/render",), seen=seen)), source="engine")
    messages = [QUESTION, said("assistant", "At 6.", reasoning_content="Hm.")]
    for _ in range(3):
        await reader.prompt(messages=messages, tools=[TOOL], reasoning_effort="none", documents=[{"text": "d"}])
    assert [path for path, _ in seen] == [f"{CHAT}/render", "/tokenize"] * 2 + ["/tokenize"]
    body = seen[-1][1]
    assert (body["tools"], body["messages"][1]["reasoning"]) == ([TOOL], "Hm.")
    wanted = {"reasoning_effort": "none", "enable_thinking": False, "documents": [{"text": "d"}]}
    assert body["chat_template_kwargs"] == wanted


async def test_media_goes_to_the_render_routes(tokens, start):
    places = {"image": [{"offset": 3, "length": 2}], "audio": [{"offset": 1, "length": 1}]}
    features = {"mm_hashes": {"image": ["i"], "audio": ["a"]}, "mm_placeholders": places}
    answers = {
        f"{path}/render": {"token_ids": [7] * 6, "features": features}
        for path in (CHAT, "/v1/responses", "/v1/messages")
    }
    reader = await tokens(await start(front(await start(worker()), answers=answers, seen=(seen := []))))
    requests = [
        (CHAT, {"messages": [said("user", [PICTURE])]}),
        ("/v1/responses", {"input": [said("user", [{"type": "input_image", "image_url": "x"}])]}),
        ("/v1/messages", {"messages": [said("user", [{"type": "image", "source": {}}])]}),
    ]
    for path, fields in requests:
        prompt = await reader.prompt(path, **fields)
        assert (prompt.tokens.tolist(), prompt.media) == ([7] * 6, (MediaSpan("a", 1, 1), MediaSpan("i", 3, 2)))
    assert {body["mm_payload"] for _, body in seen} == {"none"}


@pytest.mark.parametrize(
    "answer",
    [{"tokens": []}, "<html>", {"tokens": ["a"], "count": 1}, lambda: web.Response(status=500)],
    ids=["llama.cpp", "html", "strings", "error"],
)
async def test_a_useless_answer_gives_an_estimate_and_no_mismatch(tokens, start, answer):
    url = await start(front(await start(worker()), hidden=("/render",), answers={"/tokenize": answer}))
    assert (await (await tokens(url, source="engine")).prompt(**HI)).estimated
    reader = await tokens(url)

    async def checked():
        assert (await reader.prompt(**HI)).tokens.tolist() == HI_IDS
        return reader.count("token_checks_total", result="unanswered")

    await until(checked)
    assert reader.count("tokenizer_mismatch", model="demo") is None


async def test_a_pod_without_the_routes_does_not_spoil_it_for_the_others(tokens, start):
    url = await start(worker())
    reader = await tokens(url, await start(front(url, hidden=NO_ROUTES)), source="engine")
    assert [(await reader.prompt(**HI)).tokens.tolist() for _ in range(4)] == [HI_IDS] * 4


async def test_chats_that_engines_build_in_code_are_never_taken_from_tokenize(tokens, start, tmp_path):
    (model_folder(tmp_path) / "config.json").write_text('{"model_type": "gpt_oss"}')
    reader = await tokens(await start(front(await start(worker()), hidden=("/render",))), source=tmp_path)

    async def estimated():
        return (await reader.prompt(**HI)).estimated

    await until(estimated)


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), ("/v1/messages", "messages"), ("/v1/responses", "input")]
)
async def test_estimates_keep_a_conversation_together(tokens, start, path, field):
    reader = await tokens(await start(front(await start(worker()), hidden=NO_ROUTES)))
    story = "Once upon a time. " * 40

    async def keys(*turns):
        prompt = await reader.prompt(path, **{field: [said("user", [PICTURE]), *turns]})
        assert prompt.estimated
        assert min(prompt.tokens) >= 2**62
        return prompt_keys(prompt, "demo", None, 16).tolist()

    first = await keys(said("user", [text(story, cache_control={"type": "ephemeral"})]))
    second = await keys(said("user", story), said("assistant", story), QUESTION)
    other = await keys(said("user", story.upper()))
    assert 10 <= len(first) <= 13
    assert second[: len(first)] == first
    assert not set(other) & set(first)


async def test_a_mismatch_switches_the_model_to_the_engine(tokens, start, caplog):
    reader = await tokens(await start(worker(adapter=(AdapterOption("a"),))), source=smol_folder())

    async def switched():
        await reader.prompt(messages=[said("user", "a secret")])
        return reader.count("tokenizer_mismatch", model="demo")

    with caplog.at_level(logging.WARNING):
        await until(switched)
    assert (await reader.prompt(**HI, model="a")).tokens.tolist() == HI_IDS
    assert "tokenizes demo otherwise" in caplog.text
    assert "secret" not in caplog.text


async def test_a_mismatch_ends_when_the_pod_comes_back_mended(tokens, start):
    listen = Address.parse(free_address())

    async def mismatched():
        await reader.prompt(**HI)
        return reader.count("tokenizer_mismatch", model="demo")

    async def ejected():
        return not reader.count("pod_healthy", pod=str(listen))

    async def matched():
        return not await mismatched() and reader.count("token_checks_total", result="match")

    async with worker(listen=listen, tokenizer=str(smol_folder())) as url:
        reader = await tokens(url, source="demo")
        await until(mismatched)
    await until(ejected)
    await start(worker(listen=listen))
    await until(matched)


@pytest.mark.parametrize(("rate", "checks"), [(0, 0), (1e-12, 2)])
async def test_the_first_request_of_each_shape_is_checked_and_then_a_share(tokens, start, rate, checks):
    reader = await tokens(await start(worker()), token_check_rate=rate)

    async def checked():
        await reader.prompt(**HI)
        await reader.prompt(**HI, tools=[TOOL])
        return reader.way("local") > 40 and reader.count("token_checks_total", result="match") >= checks

    await until(checked)
    assert reader.count("token_checks_total", result="match") == checks


async def test_the_token_limit_counts_what_is_left_after_truncation(tokens):
    reader = await tokens(max_prompt_tokens=len(HI_IDS))
    assert await reader.prompt(**HI)
    assert await reader.prompt(messages=[QUESTION], truncate_prompt_tokens=5)
    with pytest.raises(ApiError, match="over the limit") as refusal:
        await reader.prompt(messages=[said("user", "Hi!")])
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("messages", [[said("user", "tide " * 20_000)], [QUESTION] * 1000, [said("user", "x" * 2**19)]])
async def test_large_prompts_are_tokenized_off_the_event_loop(tokens, monkeypatch, messages):
    threads, encode = set(), ModelTokenizer.encode_piece
    monkeypatch.setattr(
        ModelTokenizer, "encode_piece", lambda *given: threads.add(threading.get_ident()) or encode(*given)
    )
    prompt = await (await tokens()).prompt(messages=messages)
    assert len(prompt.tokens) > 40_000
    assert threading.get_ident() not in threads
