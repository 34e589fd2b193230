"""The worker's routes and events, mostly on the timed back end."""

import asyncio
import json
import time

import msgspec
import openai
import pytest
import zmq
import zmq.asyncio

from tests.support.processes import free_endpoint
from tests.worker.serving import serving, until
from warmpod_indexer.engines.gauges import read_gauges
from warmpod_indexer.engines.worker import WarmpodWorker
from warmpod_proto.kv import framing
from warmpod_proto.runtime.addresses import Endpoint
from warmpod_worker.settings import AdapterOption
from warmpod_worker.timed import FILLER

CHAT = [{"role": "user", "content": "When does the reading room open on Sundays?"}]


@pytest.fixture
async def pod():
    async with serving(cache_tokens=4096, adapter=(AdapterOption("a"),), reset_route=True) as pod:
        yield pod


@pytest.fixture
async def client(pod):
    async with openai.AsyncOpenAI(base_url=f"http://{pod.settings.listen}/v1", api_key="none") as client:
        yield client


async def cached(pod, prompt, **fields):
    _, body = await pod.post("/v1/completions", prompt=prompt, max_tokens=1, **fields)
    return body["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_a_chat_whole_and_streamed_and_its_next_turn(client):
    whole = await client.chat.completions.create(model="demo", messages=CHAT)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (FILLER.strip(), "stop")
    assert whole.usage.prompt_tokens_details.cached_tokens == 0

    turn = [*CHAT, {"role": "assistant", "content": FILLER.strip()}, *CHAT]
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_completion_tokens": 6}
    *chunks, last = [
        chunk async for chunk in await client.chat.completions.create(model="demo", messages=turn, **options)
    ]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", *"Filler"]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 6 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 6)
    assert last.usage.prompt_tokens_details.cached_tokens == (whole.usage.total_tokens - 1) // 16 * 16


@pytest.mark.parametrize(
    ("prompt", "tokens"), [("héllo", [6]), ([1, 2], [2]), (["a", "bc"], [1, 2]), ([[1], [2, 3]], [1, 2])]
)
@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of OpenAI's own route.
async def test_every_form_of_a_prompt(client, prompt, tokens):
    whole = await client.completions.create(model="demo", prompt=prompt)
    assert [(choice.index, choice.text) for choice in whole.choices] == [(n, FILLER[:16]) for n in range(len(tokens))]
    assert whole.usage.prompt_tokens == sum(tokens)
    chunks = [
        chunk.choices[0] async for chunk in await client.completions.create(model="demo", prompt=prompt, stream=True)
    ]
    assert "".join(chunk.text for chunk in chunks if chunk.index == len(tokens) - 1) == FILLER[:16]


@pytest.mark.parametrize(
    ("options", "text", "tokens"),
    [
        ({"stop": ["xt f", "zzz"]}, "Filler te", 13),
        ({"stop": "er", "max_tokens": 6}, "Fill", 6),
        ({"stop_token_ids": [32]}, "Filler", 7),
    ],
)
async def test_stops(pod, options, text, tokens):
    _, body = await pod.post("/v1/completions", prompt="x", **options)
    choice = body["choices"][0]
    assert (choice["text"], choice["finish_reason"], body["usage"]["completion_tokens"]) == (text, "stop", tokens)
    assert pod.worker.scheduler.idle


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"model": "other"}, 404, "model"),
        ({"prompt": ""}, 400, "prompt"),
        ({"prompt": [-1]}, 400, "prompt"),
        ({"prompt": [1] * 4096}, 400, "prompt"),
        ({"prompt": ["fits", "x" * 4096]}, 400, "prompt"),
        ({"prompt_embeds": "AAAA"}, 400, "prompt_embeds"),
        ({"max_tokens": 4096}, 400, "max_tokens"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"top_p": 0}, 400, "top_p"),
        ({"stream": "yes"}, 400, "stream"),
        ({"stop": [1]}, 400, "stop[0]"),
        ({"cache_salt": "s" * 1025}, 400, "cache_salt"),
        ({"n": 2}, 400, "n"),
        ({"logprobs": 0}, 400, "logprobs"),
        ({"echo": True}, 400, "echo"),
    ],
)
async def test_refusals_name_the_field(pod, fields, status, param):
    answered, body = await pod.post("/v1/completions", **{"prompt": "hi"} | fields)
    assert (answered, body["error"]["param"]) == (status, param)
    assert pod.worker.scheduler.idle


async def test_a_model_refuses_what_it_would_have_to_ignore(models):
    async with serving(str(models / "qwen3"), backend="torch", tokenizer="demo", threads=1) as pod:
        for fields in ({"frequency_penalty": 0.5}, {"response_format": {"type": "json_object"}}, {"prompt": [272]}):
            status, body = await pod.post("/v1/completions", **{"prompt": "hi"} | fields)
            assert (status, body["error"]["param"]) == (400, *fields)
        harmless = {"n": 1, "frequency_penalty": 0.0, "logprobs": None, "user": "u", "stop": None, "max_tokens": 12}
        answers = [await pod.post("/v1/completions", prompt="hi", seed=seed, **harmless) for seed in (1, 1, 2)]
        first, again, other = (body["choices"][0]["text"] for _, body in answers)
        assert first == again != other


async def test_tokenize_and_render_give_the_tokens_that_run(pod):
    _, chat = await pod.post("/tokenize", model="a", messages=CHAT)
    _, rendered = await pod.post("/v1/chat/completions/render", model="a", messages=CHAT)
    await pod.post("/v1/chat/completions", model="a", messages=CHAT, max_tokens=1)
    assert (chat["count"], chat["max_model_len"], chat["tokens"]) == (62, 4096, rendered["token_ids"])
    assert (await pod.events())[0]["token_ids"] == chat["tokens"][:48]
    _, text = await pod.post("/tokenize", prompt="hi", return_token_strs=True)
    assert (text["tokens"], text["token_strs"]) == ([104, 105], ["h", "i"])


async def test_token_ids_need_no_tokenizer():
    async with serving("./no-such-model") as pod:
        assert [await cached(pod, [2**40] * 20) for _ in range(2)] == [0, 16]
        status, body = await pod.post("/v1/completions", prompt="text")
        assert (status, "only token ids" in body["error"]["message"]) == (400, True)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_disconnects_frees_its_blocks(stream):
    async with serving(step_ms=5, max_sequences=1, adapter=(AdapterOption("a"),), max_adapters=2) as pod:
        body = {"model": "a", "prompt": "x" * 100, "max_tokens": 500_000, "stream": stream}
        requests = [asyncio.create_task(pod.post("/v1/completions", **body)) for _ in range(2)]
        await until(lambda: pod.worker.scheduler.running and pod.worker.scheduler.waiting)
        load = read_gauges((await pod.get("/metrics")).encode(), WarmpodWorker.metrics, 0).load[0]
        assert (load.running, load.waiting, load.active_adapters, load.max_adapters) == (1, 1, {"a"}, 2)
        assert (load.cache_tokens, load.kv_usage > 0) == (1_000_000, True)
        for request in requests:
            request.cancel()
        await until(lambda: pod.worker.scheduler.idle)
        assert pod.worker.scheduler.cache.usage == 0
        assert 'finished_reason="abort",model_name="demo"} 2.0' in await pod.get("/metrics")


async def test_time_follows_the_cost_model():
    async with serving(step_ms=20, prefill_token_us=1000) as pod:
        started = time.monotonic()
        await pod.post("/v1/completions", prompt="x" * 100, max_tokens=5)
        assert time.monotonic() - started > 0.19


@pytest.mark.parametrize("connects", [False, True])
async def test_live_events_equal_their_replay(connects):
    endpoint = free_endpoint()
    sockets = (
        {"events": None, "events_to": (Endpoint.parse(endpoint),)} if connects else {"events": Endpoint.parse(endpoint)}
    )
    with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.subscribe(b"")
        (subscriber.bind if connects else subscriber.connect)(endpoint)
        async with serving(cache_tokens=32, **sockets) as pod:
            token = 0
            while not await subscriber.poll(10):
                await cached(pod, [token := token + 1] * 17)
            live = framing.parse_live(await subscriber.recv_multipart())
            assert live == (await pod.replayed(live.seq))[0]
            assert live.topic == f"kv@{pod.settings.listen}@demo".encode()
            timestamp, events, rank = msgspec.msgpack.decode(live.payload)
            assert (abs(timestamp - time.time()) < 100, events[-1]["type"], rank) == (True, "BlockStored", 0)
            reported = (await pod.get("/kv_event_sources"))["0"]["endpoint"]
            assert reported == (endpoint if connects else endpoint.replace("127.0.0.1", "*"))


async def test_replay_keeps_only_the_newest_batches():
    async with serving(replay_batches=3) as pod:
        for token in range(5):
            await cached(pod, [token] * 17)
        assert [message.seq for message in await pod.replayed()] == [2, 3, 4]
        assert await pod.replayed(99) == []


async def test_salts_adapters_metrics_and_reset(pod):
    prompt = list(range(33))
    hits = [await cached(pod, prompt, **fields) for fields in ({}, {"cache_salt": "s"}, {"model": "a"}) * 2]
    assert hits == [0, 0, 0, 32, 32, 32]
    page = await pod.get("/metrics")
    for name, value in (("prefix_cache_hits", 96), ("prefix_cache_queries", 198), ("generation_tokens", 6)):
        assert f'vllm:{name}_total{{engine="0",model_name="demo"}} {value}.0' in page
    assert (await pod.post("/reset_prefix_cache"))[0] == 200
    assert (await pod.events())[-1] == {"type": "AllBlocksCleared"}
    assert await cached(pod, prompt) == 0


async def test_a_failed_step_ends_its_streams_in_an_error_and_trusts_no_block(pod):
    async def fail(batch):
        del pod.worker.backend.run
        raise RuntimeError("out of memory")

    pod.worker.backend.run = fail
    _, stream = await pod.post("/v1/completions", prompt=[1] * 40, stream=True)
    assert json.loads(stream.split("\n\n")[0].removeprefix("data: "))["error"]["type"] == "server_error"
    assert await pod.events() == [{"type": "AllBlocksCleared"}]
    assert [await cached(pod, [1] * 40) for _ in range(2)] == [0, 32]


async def test_an_api_key_guards_v1_and_not_health(tmp_path):
    (tmp_path / "keys").write_text("sesame\n")
    async with serving(api_key_file=tmp_path / "keys", served_model_name=("one", "two")) as pod:
        assert (await pod.post("/v1/completions", prompt="x"))[0] == 401
        await pod.get("/health")
        pod.http.headers["Authorization"] = "Bearer sesame"
        cards = (await pod.get("/v1/models"))["data"]
        assert [(card["id"], card["root"], card["parent"]) for card in cards] == [
            ("one", "demo", None),
            ("two", "demo", None),
        ]
        assert [await cached(pod, [1] * 17, model=name) for name in ("one", "two")] == [0, 16]
        assert (await pod.post("/reset_prefix_cache"))[0] == 404


async def test_health_fails_once_the_engine_has_stopped(pod):
    pod.worker.stop()
    async with pod.http.get("/health") as response:
        assert response.status == 503
