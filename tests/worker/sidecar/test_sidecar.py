"""The sidecar between an engine's sockets and an indexer's."""

import asyncio
import re
import struct
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import msgspec
import pytest
import zmq
import zmq.asyncio
from aiohttp import web

from tests.support.events import MODEL, POD, ScriptedEngine, intake, tokens, until
from tests.support.processes import answers_ok, free_address, free_endpoint, warmpod
from warmpod_indexer.pods import PodSpec
from warmpod_indexer.streams.sockets import subscription
from warmpod_indexer.streams.state.snapshot import Snapshot
from warmpod_proto.kv.events import BlockStored, encode_batch
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.http import json_response, listening
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_worker.sidecar.server import serve
from warmpod_worker.sidecar.settings import SidecarSettings


@pytest.fixture
async def url():
    """The engine's HTTP side."""

    async def models(_):
        return json_response({"data": [{"id": MODEL}]})

    app, address = web.Application(), Address.parse(free_address())
    app.router.add_get("/v1/models", models)
    async with listening(app, address, "--listen"):
        yield f"http://{address}"


def endpoint(count=1):
    return Endpoint.parse(free_endpoint(count))


@asynccontextmanager
async def sidecar(url, engine, **options):
    spec = engine.spec()
    defaults = {"engine": url, "engine_events": spec.events, "engine_replay": spec.replay, "pod_id": Address.parse(POD)}
    settings = SidecarSettings(**defaults | options)
    async with serve(settings):
        await engine.subscribed()
        yield settings


def pod(settings):
    return PodSpec(Address.parse(POD), events=settings.events, replay=settings.replay, ranks=settings.ranks)


async def fill(engine, settings, count, **options):
    """Serves prompts, and waits until the sidecar has passed them on."""
    async with intake(pod(settings), **options) as witness:
        for number in range(count):
            engine.serve(tokens(number))
            await until(lambda: witness.standing()[1] == engine.seq)


@pytest.mark.parametrize("way", ["replay socket", "event socket", "central", "wrong replay address"])
async def test_a_new_indexer_becomes_exact_from_a_snapshot(url, way):
    central = endpoint()
    options = {"events": endpoint(), "events_to": (central,), "replay": endpoint() if way == "replay socket" else None}
    async with ScriptedEngine(log=2) as engine, sidecar(url, engine, **options) as settings:
        await fill(engine, settings, 10)
        specs = {
            "central": [],
            "wrong replay address": [PodSpec.parse(f"http://{POD},events={settings.events},replay={engine.replay}")],
        }
        async with intake(*specs.get(way, [pod(settings)]), events=central if way == "central" else None) as indexer:
            await indexer.reaches("exact", 9)
            assert all(indexer.hit(tokens(number)) == 12 for number in range(10))
            engine.serve(tokens(9, blocks=5))  # Continues a block that only the snapshot told of.
            await indexer.reaches("exact", 10)
            assert indexer.hit(tokens(9, blocks=5)) == 20


async def test_the_indexer_inherits_what_the_sidecar_does_not_know(url):
    async with ScriptedEngine() as engine, sidecar(url, engine, events=endpoint()) as settings:
        engine.serve(tokens(50), lose=True)
        await fill(engine, settings, 2)
        async with intake(pod(settings)) as indexer:
            await indexer.reaches("partial", 2)
            assert (indexer.hit(tokens(50)), indexer.hit(tokens(1))) == (0, 12)


async def test_a_silent_engine_restart_reaches_the_indexer(url):
    async with (
        ScriptedEngine(log=5) as engine,
        sidecar(url, engine, events=endpoint()) as settings,
        intake(pod(settings)) as indexer,
    ):
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)
        engine.stop()
        await indexer.reaches("recovering", 0)
        engine.start()
        await indexer.reaches("exact", None)
        assert indexer.hit(tokens(1)) == 0


@pytest.mark.parametrize("meanwhile", ["a batch", "an engine restart", "a damaged file"])
async def test_it_survives_its_own_restart_only_on_proof(url, tmp_path, meanwhile):
    options = {"events": endpoint(), "state_dir": tmp_path / "state"}
    async with ScriptedEngine(log=2) as engine:
        async with sidecar(url, engine, **options) as settings:
            await fill(engine, settings, 6)
        if meanwhile == "an engine restart":
            engine.forget()
            for number in range(6):
                engine.serve(tokens(20 + number))
        elif meanwhile == "a damaged file":
            (file,) = settings.state_dir.iterdir()
            file.write_bytes(file.read_bytes()[:-3])
        engine.serve(tokens(6))
        async with sidecar(url, engine, **options), intake(pod(settings)) as indexer:
            await indexer.reaches("exact" if meanwhile == "a batch" else "partial", 6)
            assert (indexer.hit(tokens(0)), indexer.hit(tokens(6))) == (12 if meanwhile == "a batch" else 0, 12)


async def test_a_checkpoint_holds_no_tokens(url, tmp_path):
    secret = [0x1234_5678 + offset for offset in range(9)]
    async with ScriptedEngine() as engine, sidecar(url, engine, events=endpoint(), state_dir=tmp_path) as settings:
        engine.serve(secret)
        await fill(engine, settings, 1)
    data = (tmp_path / "rank-0.snapshot").read_bytes()
    assert Snapshot.decode(data).last.seq == 1
    assert not any(struct.pack(f"{order}I", token) in data for token in secret for order in "<>")


async def test_every_rank_is_mirrored(url):
    engine_events = endpoint(2)
    async with AsyncExitStack() as stack:
        engines = [ScriptedEngine(ports=(str(engine_events.for_rank(rank)), None), rank=rank) for rank in range(2)]
        for engine in engines:
            await stack.enter_async_context(engine)
        settings = await stack.enter_async_context(sidecar(url, engines[0], events=endpoint(2), ranks=2))
        await engines[1].subscribed()
        indexer = await stack.enter_async_context(intake(pod(settings)))
        for rank, engine in enumerate(engines):
            engine.serve(tokens(rank))
            await indexer.reaches("exact", 0, rank=rank)
        assert [[indexer.hit(tokens(n), rank=rank) for n in range(2)] for rank in range(2)] == [[12, 0], [0, 12]]


async def test_other_consumers_read_ordinary_batches_under_the_pods_name(url):
    http = Address.parse(free_address())
    async with ScriptedEngine(topic="") as engine, sidecar(url, engine, events=endpoint(), http=http) as settings:
        with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as socket:
            socket.linger = 0
            socket.subscribe(f"kv@{POD}@{MODEL}")
            socket.connect(str(settings.events))
            assert msgspec.msgpack.decode((await socket.recv_multipart())[2])[1] == []  # A heartbeat.
            _, sent_seq, sent = engine.serve(tokens(1))
            batch = [0, []]
            while not batch[1]:
                _, seq, payload = await socket.recv_multipart()
                batch = msgspec.msgpack.decode(payload)
        assert (seq, batch[:3]) == (sent_seq, msgspec.msgpack.decode(sent))
        async with aiohttp.ClientSession() as session, session.get(f"http://{http}/metrics") as response:
            assert 'warmpod_publishers{state="exact"} 1.0' in await response.text()


@pytest.mark.parametrize("central", [False, True])
async def test_curve_admits_only_those_with_the_secret(url, tmp_path, central):
    right, wrong = tmp_path / "right", tmp_path / "wrong"
    right.write_text("a secret that is long enough\n")
    wrong.write_text("another secret, just as long\n")
    ports = [endpoint() if central else None for _ in range(3)]
    outlets = {"events_to": tuple(ports)} if central else {"events": endpoint(), "replay": endpoint()}
    async with ScriptedEngine() as engine, AsyncExitStack() as stack:
        settings = await stack.enter_async_context(sidecar(url, engine, curve_key_file=right, **outlets))
        engine.serve(tokens(1))
        stranger, plain, friend = [
            await stack.enter_async_context(intake(pod(settings), curve_key_file=key, events=port))
            for key, port in zip((wrong, None, right), ports, strict=True)
        ]
        await friend.reaches("exact", 0)
        engine.serve(tokens(2))
        await friend.reaches("exact", 1)
        assert (friend.hit(tokens(1)), stranger.index.blocks, plain.index.blocks) == (12, 0, 0)


async def test_100k_blocks_take_under_100_mb_and_no_torch(url, tmp_path):
    events, http = free_endpoint(), free_address()
    async with ScriptedEngine() as engine:
        flags = ["--engine-events", engine.events, "--events", events, "--state-dir", tmp_path, "--http", http]
        with warmpod("sidecar", "--engine", url, *flags) as process:
            await engine.subscribed()
            for number in range(200):
                hashes = range(1 + number * 500, 501 + number * 500)
                store = BlockStored(list(hashes), None, list(range(number, number + 8000)), 16, None, "GPU", None)
                engine.publish(encode_batch(time.time(), [store]))
            async with intake(PodSpec.parse(f"http://{POD},events={events}")) as first:
                await first.reaches("exact", 199)
            async with intake(PodSpec.parse(f"http://{POD},events={events}")) as second:
                await second.reaches("exact", 199)
                assert second.index.blocks == 100_000
            assert await asyncio.to_thread(answers_ok, f"http://{http}/readyz")
            status, maps = (Path(f"/proc/{process.pid}/{name}").read_text() for name in ("status", "maps"))
            peak_mb = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6
            print(f"The sidecar's peak memory: {peak_mb:.0f} MB")
            assert peak_mb < 100
            assert "libtorch" not in maps
            assert await asyncio.to_thread(process.stop) == 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"events": None}, "needs --events"),
        ({"events_to": (Endpoint.parse("tcp://indexer:5557"),)}, "needs --pod-id"),
        ({"engine": "localhost:8000"}, "--engine takes a URL"),
        ({"engine_events": Endpoint.parse("tcp://*:5557")}, "needs a host"),
        ({"events": Endpoint.parse("tcp://*:5557")}, "share a port"),
        ({"events": Endpoint.parse("tcp://127.0.0.1:5558"), "ranks": 2}, "at least 2 apart"),
    ],
)
def test_wrong_settings_name_their_cause(options, complaint):
    sound = {"engine": "http://127.0.0.1:8000", "engine_events": Endpoint.parse("tcp://127.0.0.1:5557")}
    with pytest.raises(UsageError, match=complaint):
        SidecarSettings(**sound | {"events": Endpoint.parse("tcp://127.0.0.1:5757")} | options)


async def test_a_wrong_engine_port_is_named_once_and_only_when_the_engine_is_up(url, monkeypatch, caplog):
    monkeypatch.setattr(subscription, "_CONNECT_SECONDS", 0.1)
    monkeypatch.setattr(subscription, "log", ThrottledLog(subscription.__name__, interval=0))
    starting = SidecarSettings(engine=f"http://{free_address()}", engine_events=endpoint(), events=endpoint())
    wrong = SidecarSettings(engine=url, engine_events=endpoint(), events=endpoint())
    async with serve(starting), serve(wrong):
        await until(lambda: "--engine-events" in caplog.text, 5)
        await asyncio.sleep(0.25)
    (warning,) = (message for message in caplog.messages if "--engine-events" in message)
    assert str(wrong.engine_events) in warning
