"""Pods of one model that tokenize differently, against real workers."""

import asyncio
import itertools
import logging
from datetime import datetime, timedelta
from types import SimpleNamespace

import aiohttp
import pytest

from tests.support.agents import CHAT, MESSAGES
from tests.support.chats import QUESTION, TOOL, call, model_folder, said, smol_folder
from tests.support.engines import front, worker
from tests.support.processes import free_address, free_endpoint, warmpod
from warmpod import AsyncClient
from warmpod_indexer.tokens import checks
from warmpod_proto.runtime.addresses import Endpoint

HI = {"messages": [said("user", "Hi")]}
PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.01)


async def post(url, **body):
    async with aiohttp.request("POST", url, json=body, raise_for_status=True) as response:
        return await response.json()


async def own_tokens(url, **body):
    return (await post(f"{url}/tokenize", **body))["tokens"]


@pytest.fixture
def pod(start, tmp_path):
    """Starts a worker that says it has the model `demo`, and has another template."""
    numbers = itertools.count()

    def make(template, **options):
        return start(worker(tokenizer=str(model_folder(tmp_path / str(next(numbers)), template)), **options))

    return make


async def test_a_uniform_fleet_is_tokenized_for_once(tokens, start):
    reader = await tokens(*[await start(worker()) for _ in range(3)], token_check_rate=1e-12)

    async def checked():
        assert list(await reader.groups(**HI)) == [None]
        return reader.count("token_checks_total", result="match") == 3

    await until(checked)
    before = reader.way("local")
    await reader.groups(**HI)
    assert (reader.way("local"), reader.way("engine")) == (before + 1, 0)


async def test_pods_that_loaded_other_files_get_their_own_tokens_with_no_check(tokens, start):
    usual = await start(worker())
    canary = await start(worker(model=str(smol_folder()), served_model_name=("demo",)))
    reader = await tokens(usual, canary, token_check_rate=0)
    assert await reader.groups(**HI) == {frozenset([url]): await own_tokens(url, **HI) for url in (usual, canary)}
    assert await reader.groups("/v1/completions", prompt=[1, 2]) == {None: [1, 2]}


async def test_a_mismatch_moves_only_the_pods_that_differ_and_names_them(tokens, start, pod, caplog):
    usual, twins, odd = await start(worker()), [await pod(PLAIN), await pod(PLAIN)], await pod(PLAIN + "!")
    reader = await tokens(twins[0], usual, odd, twins[1])
    wanted = {frozenset(urls): await own_tokens(urls[0], **HI) for urls in ([usual], twins, [odd])}

    async def grouped():
        return await reader.groups(**HI) == wanted

    with caplog.at_level(logging.WARNING):
        await until(grouped)
    blamed = {f"http://{record.args[0]}" for record in caplog.records if "otherwise" in record.msg}
    assert blamed == {*twins, odd}
    before = reader.way("local"), reader.way("engine")
    assert await grouped()
    assert (reader.way("local"), reader.way("engine")) == (before[0] + 1, before[1] + 2)


@pytest.mark.parametrize(
    ("difference", "path", "messages"),
    [
        ("message.tool_call_id", CHAT, [QUESTION, said("tool", "6", tool_call_id="c")]),
        ("message.tool_calls", CHAT, [QUESTION, said("assistant", "", tool_calls=[call("{}")]), QUESTION]),
        ("message.reasoning", CHAT, [QUESTION, said("assistant", "6", reasoning_content="Hm."), QUESTION]),
        ("'\\n' in message.content", CHAT, [said("user", ["a", "b"])]),
        ("message.content == 'Ho'", MESSAGES, [said("user", "Ho")]),
    ],
)
async def test_the_first_request_with_a_new_feature_is_checked(tokens, pod, tmp_path, difference, path, messages):
    url = await pod(PLAIN + f"{{% for message in messages if {difference} %}}!{{% endfor %}}")
    reader = await tokens(url, source=model_folder(tmp_path / "ours", PLAIN), token_check_rate=1e-12)

    async def matched():
        await reader.prompt(**HI, tools=[TOOL])
        return reader.count("token_checks_total", result="match")

    async def mismatched():
        await reader.prompt(path, messages=messages)
        return reader.count("tokenizer_mismatch", model="demo")

    await until(matched)
    await until(mismatched)


async def test_a_fault_in_checking_one_request_does_not_end_the_server(tokens, start, monkeypatch, caplog):
    async def fail(*_):
        raise TypeError("a secret")

    reader = await tokens(await start(worker()))
    await reader.prompt("/v1/completions", prompt="Hi")
    monkeypatch.setattr(checks.EngineRenderer, "render_on", fail)

    async def unanswered():
        await reader.prompt(**HI)
        return reader.count("token_checks_total", result="unanswered")

    await until(unanswered)
    assert "TypeError" in caplog.text
    assert "secret" not in caplog.text


async def test_a_pod_s_date_is_followed_across_its_midnight(tokens, start, pod, tmp_path, monkeypatch):
    days = [await pod(f"{datetime.now() + timedelta(ahead):%d %b}{PLAIN}") for ahead in (-1, 0)]
    today = SimpleNamespace(tokens=None, period=0)
    monkeypatch.setattr(checks, "time", SimpleNamespace(time=lambda: today.period * 900))
    answers = {"/tokenize": lambda: aiohttp.web.json_response({"tokens": today.tokens})}
    url = await start(front(days[0], hidden=("/render",), answers=answers))
    ours = model_folder(tmp_path / "ours", "{{ strftime_now('%d %b') }}" + PLAIN)
    reader = await tokens(url, source=ours, token_check_rate=1e-12)

    async def followed():
        before = reader.way("local")
        return await reader.groups(**HI) == {None: today.tokens} and reader.way("local") > before

    for day in days:
        today.tokens, today.period = await own_tokens(day, **HI), today.period + 1
        await until(followed)
    assert reader.count("tokenizer_mismatch", model="demo") is None


async def test_each_pod_is_scored_with_its_own_tokens(start, pod):
    ports = [{name: Endpoint.parse(free_endpoint()) for name in ("events", "replay")} for _ in range(2)]
    urls = [await start(worker(**ports[0])), await pod(PLAIN, **ports[1])]
    chat, hits, http = [said("user", "The tide comes in. " * 20)], {}, free_address()
    for url in urls * 2:
        answer = await post(url + CHAT, messages=chat, max_tokens=1)
        hits[url] = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert len(set(hits.values()) - {0}) == 2

    async def scored():
        return {
            f"http://{each.pod}": each.cached_tokens for each in (await client.score("demo", messages=chat)).pods
        } == hits

    with warmpod("indexer", "--http", http, "--grpc", free_address(), *(f"--pod={url}" for url in urls)) as indexer:
        await asyncio.to_thread(indexer.wait_for, f"http://{http}/readyz")
        async with AsyncClient(f"http://{http}") as client:
            await until(scored)
