"""How events get in: topics, ranks, limits and pods that come and go."""

import asyncio
import socket
from contextlib import AsyncExitStack

import pytest
from prometheus_client import CollectorRegistry

from tests.support.engines import worker
from tests.support.events import POD, ScriptedEngine, intake, tokens, until
from tests.support.processes import free_address, free_endpoint, free_port
from warmpod_indexer.index import Index
from warmpod_indexer.pods import PodSpec, ServedModels
from warmpod_indexer.server import serve
from warmpod_indexer.settings import IndexerSettings
from warmpod_indexer.streams import streams
from warmpod_indexer.streams.settings import StreamSettings
from warmpod_indexer.streams.sockets import event_socket, subscription
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.logs import ThrottledLog


def refused(indexer, reason):
    return indexer.count("event_messages_refused", reason=reason)


@pytest.mark.parametrize("topic", ["", "anything", "kv@elsewhere:1@other"])
async def test_a_dialled_pod_may_use_any_topic(topic):
    async with ScriptedEngine(topic=topic) as engine, intake(engine.spec()) as indexer:
        assert not indexer.streams.ready()
        await engine.subscribed()
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)
        indexer.streams.set_models(POD, ServedModels(("m",)))
        assert indexer.hit(tokens(1)) == 12
        assert not indexer.index.serves("other")
        assert indexer.streams.ready()


async def test_a_wrong_event_port_is_named_once_and_only_when_its_pod_is_up(monkeypatch, caplog):
    monkeypatch.setattr(subscription, "_CONNECT_SECONDS", 0.2)
    monkeypatch.setattr(subscription, "log", ThrottledLog(subscription.__name__, interval=0))
    right, wrong, starting = (free_endpoint() for _ in range(3))
    async with worker(events=Endpoint.parse(right)) as sound, worker() as astray:
        pods = f"{sound},events={right}", f"{astray},events={wrong}", f"http://{free_address()},events={starting}"
        http, grpc = (Address.parse(free_address()) for _ in range(2))
        async with serve(IndexerSettings(pod=tuple(map(PodSpec.parse, pods)), http=http, grpc=grpc)):
            await until(lambda: wrong in caplog.text, 5)
            await asyncio.sleep(0.2)
    assert [caplog.text.count(endpoint) for endpoint in (right, wrong, starting)] == [0, 1, 0]


async def test_a_pod_without_events_is_estimated():
    async with intake(PodSpec.parse(f"http://{POD},ranks=2")) as indexer:
        assert indexer.standing() == indexer.standing(rank=1) == ("estimated", None)
        assert indexer.streams.ready()


@pytest.mark.parametrize("how", ["dialled", "port + rank", "one port"])
async def test_ranks_are_separate_streams(how):
    events, replay = free_port(2), free_port(2)
    async with intake(central=True, ranks=2) as indexer, AsyncExitStack() as stack:
        dial = f",events=tcp://127.0.0.1:{events}" if how == "dialled" else ""
        for rank in range(2):
            to = not dial and str(Endpoint.parse(indexer.events).for_rank(rank if how == "port + rank" else 0))
            ports = [f"tcp://127.0.0.1:{port + rank}" for port in (events, replay)]
            engine = await stack.enter_async_context(ScriptedEngine(to=to, ports=ports, rank=rank, log=10))
            engine.serve(tokens(rank), lose=True)
            if rank == 0:
                indexer.streams.add_pod(PodSpec.parse(f"http://{POD}{dial},replay={ports[1]},ranks=2"))
            await engine.subscribed()
            engine.serve(tokens(5))
            await indexer.reaches("exact", 1, rank=rank)
        assert [[indexer.hit(tokens(n), rank=rank) for n in range(2)] for rank in range(2)] == [[12, 0], [0, 12]]


@pytest.mark.parametrize("heard_first", [False, True])
@pytest.mark.parametrize(
    ("name", "pod"),
    [("10.0.0.5", "10.0.0.5:8000"), ("10.0.0.5:8000", "10.0.0.5:8000"), ("fd00:0::5", "[fd00::5]:8000")],
)
async def test_a_topic_finds_its_pod_by_address_or_by_ip(name, pod, heard_first):
    async with intake(central=True) as indexer, ScriptedEngine(to=indexer.events, topic=f"kv@{name}@m") as engine:
        await engine.subscribed()
        engine.serve(tokens(1))
        if heard_first:
            await until(lambda: indexer.index.blocks)
        indexer.streams.add_pod(engine.spec(pod))
        engine.serve(tokens(2))
        await indexer.reaches("exact", 1, pod)
        assert [cache.pod for cache in indexer.index.caches()] == [pod]
        assert indexer.hit(tokens(1), pod) == 12
        engine.stop()
        await indexer.reaches("partial", 1, pod)


async def test_an_ip_that_two_pods_share_is_credited_to_neither():
    specs = [PodSpec.parse(f"http://10.0.0.5:{port}") for port in (1, 2)]
    async with (
        intake(*specs, central=True) as indexer,
        ScriptedEngine(to=indexer.events, topic="kv@10.0.0.5@m") as engine,
    ):
        await engine.subscribed()
        engine.serve(tokens(1))
        await until(lambda: refused(indexer, "ambiguous_topic"))
        assert indexer.index.blocks == 0


async def test_a_pod_that_left_stays_gone_until_it_is_added_again():
    async with intake(central=True) as indexer, ScriptedEngine(to=indexer.events) as engine:
        indexer.streams.add_pod(engine.spec())
        await engine.subscribed()
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)
        engine.serve(tokens(2))
        indexer.streams.remove_pod(POD)
        await until(lambda: refused(indexer, "departed"))
        assert (indexer.standing(), indexer.index.blocks) == (None, 0)
        indexer.streams.add_pod(engine.spec())
        engine.serve(tokens(3))
        await indexer.reaches("partial", 2)


async def test_a_pod_known_only_from_its_topic_is_forgotten_once_it_is_gone(monkeypatch):
    monkeypatch.setattr(streams, "_FORGET_SECONDS", 0.1)
    async with intake(central=True) as indexer, ScriptedEngine(to=indexer.events) as engine:
        for _ in range(2):
            await engine.subscribed()
            engine.serve(tokens(1))
            await indexer.reaches("exact", 0)
            engine.stop()
            await until(lambda: indexer.standing() is None)
            engine.start()


async def test_one_pods_disconnect_leaves_the_others_alone():
    async with intake(central=True) as indexer, AsyncExitStack() as stack:
        engines = [ScriptedEngine(to=indexer.events, topic=f"kv@pod:{number}@m") for number in range(3)]
        for number, engine in enumerate(engines):
            await (await stack.enter_async_context(engine)).subscribed()
            engine.serve(tokens(1))
            await indexer.reaches("exact", 0, f"pod:{number}")
        socket.create_connection(("127.0.0.1", Endpoint.parse(indexer.events).address.port)).close()  # A TCP probe.
        engines[1].stop()
        await indexer.reaches("partial", 0, "pod:1")
        assert [indexer.hit(tokens(1), f"pod:{number}") for number in range(3)] == [12, 0, 12]


async def test_bad_messages_cost_only_themselves():
    async with intake(central=True) as indexer, ScriptedEngine(to=indexer.events) as engine:
        await engine.subscribed()
        topic, seq, payload = engine.serve(tokens(1))
        for frames in ([topic], [topic, seq], [topic, b"1", payload], [topic, seq, payload, b"", b""]):
            engine.socket.send_multipart(frames)
        for wrong in (b"", b"kv@@m", b"\xff\xfe", b"kv@" + b"x" * 2000 + b"@m"):
            engine.socket.send_multipart([wrong, seq, payload])
        engine.serve(tokens(2))
        await indexer.reaches("exact", 1)
        assert (refused(indexer, "framing"), refused(indexer, "topic")) == (4, 4)
        for garbage in (b"", b"\xc1not msgpack"):
            engine.publish(garbage)
        engine.serve(tokens(3))
        await indexer.reaches("partial", 4)
        assert [indexer.hit(tokens(number)) for number in (1, 2, 3)] == [12, 12, 12]


@pytest.mark.parametrize("central", [False, True])
async def test_a_message_above_the_limit_is_a_gap_and_the_stream_goes_on(central):
    async with (
        intake(central=True, max_event_bytes=1000) as indexer,
        ScriptedEngine(to=central and indexer.events) as engine,
    ):
        indexer.streams.add_pod(engine.spec())
        await engine.subscribed()
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)
        engine.publish(bytes(1001))
        await engine.subscribed()
        await indexer.reaches("partial", 0)
        engine.serve(tokens(2))
        await indexer.reaches("partial", 2)
        assert (indexer.hit(tokens(1)), indexer.hit(tokens(2))) == (0, 12)


async def test_a_pod_that_stops_is_not_dialled_again_in_the_middle_of_a_message(monkeypatch):
    monkeypatch.setattr(event_socket, "_REDIAL_SECONDS", 0.001)
    async with ScriptedEngine() as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        engine.socket.send_multipart([b""] * 200_000)
        engine.socket.send_multipart([b""])
        await until(lambda: refused(indexer, "framing"))
        engine.stop()
        await until(lambda: refused(indexer, "framing") == 2)


async def test_publishers_past_the_limit_are_refused():
    async with intake(central=True, max_publishers=2) as indexer, ScriptedEngine(to=indexer.events) as engine:
        await engine.subscribed()
        _, seq, payload = engine.serve(tokens(1), lose=True)
        for number in range(5):
            engine.socket.send_multipart([f"kv@pod:{number}@m".encode(), seq, payload])
        await until(lambda: refused(indexer, "publisher_limit") == 3)
        assert [cache.pod for cache in indexer.index.caches()] == ["pod:0", "pod:1"]


async def test_ipv6():
    ports = f"tcp://[::1]:{free_port()}", None
    async with ScriptedEngine(ports=ports) as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)


async def test_a_taken_port_is_one_clear_error():
    async with intake(central=True) as first:
        second = streams.Streams(StreamSettings(events=Endpoint.parse(first.events)), Index(), CollectorRegistry())
        with pytest.raises(UsageError, match=r"already in use.*--events"):
            await second.__aenter__()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"ranks": 2}, "--ranks needs --events"),
        ({"ranks": 2, "events": Endpoint.parse("tcp://127.0.0.1:65535")}, "from 1 to 65534"),
        ({"ranks": 300, "events": Endpoint.parse(free_endpoint())}, "at most 256"),
        ({"redis": "http://user:hunter2@host"}, "--redis takes"),
        ({"redis": "redis://user:hunter2@host:port"}, "--redis takes"),
        ({"redis_ca_file": "ca.pem"}, "need --redis"),
    ],
)
def test_wrong_settings_name_their_cause(options, complaint):
    with pytest.raises(UsageError, match=complaint) as error:
        StreamSettings(**options)
    assert "hunter2" not in str(error.value)
