"""Both clients, over both transports."""

import inspect
import socket
from array import array
from contextlib import asynccontextmanager

import pytest

from tests.support.processes import free_address
from warmpod import AsyncClient, Client, ClientError, PodScore, PodState, PodStatus, Scores

TEXT = "The quick brown fox!"
CHAT = [{"role": "user", "content": "Hi"}]


async def done(result):
    return await result if inspect.isawaitable(result) else result


@pytest.fixture(params=[Client, AsyncClient])
def kind(request):
    return request.param


@pytest.fixture(params=["", "http://"], ids=["grpc", "http"])
def scheme(request):
    return request.param


@asynccontextmanager
async def opened(kind, address, **options):
    client = kind(address, **options)
    try:
        yield client
    finally:
        await done(client.close())


@pytest.fixture
async def client(indexer, kind, scheme):
    async with opened(kind, indexer.url if scheme else indexer.grpc) as client:
        yield client


async def test_scores(client):
    expected = Scores(20, [PodScore("a:1", 0, 12, {"gpu": 12}, PodState.EXACT, 0)])
    for prompt in (TEXT, list(TEXT.encode()), array("I", list(TEXT.encode()))):
        assert await done(client.score("sql", prompt)) == expected
    salted = await done(client.score("demo", TEXT, cache_salt="pepper", pods={"b:1"}))
    assert [pod.cached_tokens for pod in salted.pods] == [4]


async def test_a_chat_and_the_fields_that_change_its_tokens(client):
    scores = await done(client.score("demo", messages=CHAT))
    assert (scores.prompt_tokens, scores.pods[0].pod, scores.pods[0].cached_tokens) == (21, "a:1", 20)
    assert (await done(client.score("demo", messages=CHAT, add_generation_prompt=False))).prompt_tokens == 10


async def test_messages_and_responses_bodies_are_scored_as_the_chats_that_they_become(client):
    system, call = {"role": "system", "content": "Be brief."}, {"type": "tool_use", "id": "c", "name": "f"}
    plain = await done(client.score("demo", messages=CHAT))
    assert await done(client.score("demo", input="Hi")) == plain
    assert await done(client.score("demo", messages=CHAT, api="messages")) == plain
    instructed = await done(client.score("demo", messages=[system, *CHAT]))
    assert await done(client.score("demo", messages=CHAT, system="Be brief.")) == instructed != plain
    assert await done(client.score("demo", input=CHAT, instructions="Be brief.")) == instructed
    called = await done(client.score("demo", messages=[*CHAT, {"role": "assistant", "content": [call]}]))
    assert called.prompt_tokens > plain.prompt_tokens


async def test_pods(client):
    pods = {pod.pod: pod for pod in await done(client.pods())}
    assert pods.keys() == {"a:1", "b:1", "c:1", "x:1"}
    assert pods["a:1"] == PodStatus(
        pod="a:1", rank=0, state=PodState.EXACT, seq=0, models=["demo"], adapters=["sql"], blocks=10, block_size=4
    )


@pytest.mark.parametrize(("model", "prompt", "status"), [("opaque", "Hi", 422), ("demo", [-1], 400), ("demo", [], 400)])
async def test_a_refusal_has_one_status_on_both_transports(client, model, prompt, status):
    with pytest.raises(ClientError) as refusal:
        await done(client.score(model, prompt))
    assert refusal.value.status == status


async def test_no_server(kind, scheme):
    address = scheme + free_address()
    async with opened(kind, address) as client:
        with pytest.raises(ClientError, match=f"cannot reach {address}") as failure:
            await done(client.pods())
    assert failure.value.status == 503


async def test_a_silent_server(kind, scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with opened(kind, f"{scheme}127.0.0.1:{silent.getsockname()[1]}", timeout=0.1) as client:
            with pytest.raises(ClientError) as failure:
                await done(client.pods())
    assert failure.value.status == 504


async def test_misuse_is_caught_before_any_call(kind):
    with pytest.raises(ValueError, match="HOST:PORT"):
        kind("localhost")
    async with opened(kind, free_address()) as client:
        with pytest.raises(ValueError, match="either prompt or messages"):
            await done(client.score("demo"))
        with pytest.raises(TypeError, match="list of pod ids"):
            await done(client.score("demo", TEXT, pods="a:1"))
        with pytest.raises(TypeError):
            await done(client.score("demo", [1.5]))


async def test_a_limit_keeps_the_best_pods(client):
    for prompt in (TEXT, list(TEXT.encode())):
        whole = (await done(client.score("demo", prompt))).pods
        for limit in (1, 2, 3, 2**32 - 1):
            assert (await done(client.score("demo", prompt, limit=limit))).pods == whole[:limit]
    assert [pod.pod for pod in (await done(client.score("demo", TEXT, pods=["a:1", "c:1"], limit=1))).pods] == ["a:1"]
    with pytest.raises(ValueError, match="limit"):
        await done(client.score("demo", TEXT, limit=-1))
