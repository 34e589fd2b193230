"""A publisher is shown as exact only while it is, and otherwise with the cause."""

import asyncio
import dataclasses
import socket
import time

import pytest

from tests.support.central_indexer import CentralIndexer, stored
from tests.support.events import POD, ScriptedEngine, intake, tokens, until
from tests.support.processes import free_endpoint
from warmpod import Client
from warmpod_indexer.streams.state.connections import Connections
from warmpod_indexer.streams.state.diagnosis import Diagnosis
from warmpod_indexer.streams.state.lag import LagMeter
from warmpod_indexer.streams.state.mirror import Mirror
from warmpod_proto.kv.events import encode_batch
from warmpod_proto.kv.framing import Message
from warmpod_proto.runtime.addresses import Endpoint


async def test_a_wrong_events_port_is_not_exact_although_replay_works():
    async with ScriptedEngine(log=100) as engine:
        engine.serve(tokens(1))
        async with intake(dataclasses.replace(engine.spec(), events=Endpoint.parse(free_endpoint()))) as indexer:
            await indexer.reaches("partial", 0)
            assert indexer.streams.diagnose(POD, 0) is Diagnosis.EVENTS_UNREACHABLE


async def test_events_that_only_replay_finds_are_not_exact_until_one_arrives_live():
    async with intake(central=True) as indexer, ScriptedEngine(log=100, to=indexer.events) as engine:
        indexer.streams.add_pod(engine.spec())
        await engine.subscribed()
        await indexer.reaches("exact", None)
        for seq, state in enumerate(["exact", "partial"]):
            engine.serve(tokens(seq), lose=True)
            await indexer.reaches(state, seq)
        assert indexer.streams.diagnose(POD, 0) is Diagnosis.REPLAY_ONLY
        engine.serve(tokens(2))
        await indexer.reaches("exact", 2)


async def test_a_pod_that_keeps_hitting_more_than_predicted_is_not_exact():
    async with ScriptedEngine() as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)
        for _ in range(8):
            assert indexer.streams.diagnose(POD, 0) is None
            indexer.streams.note_outcome(POD, 0, 0, 0)
            indexer.streams.note_outcome(POD, 0, 0, 64)
        assert (indexer.standing()[0], indexer.streams.diagnose(POD, 0)) == ("partial", Diagnosis.HITS_ABOVE_SCORES)
        indexer.streams.note_outcome(POD, 0, 64, 64)
        assert indexer.standing()[0] == "exact"


async def test_an_index_that_lags_says_so_until_it_has_caught_up(monkeypatch):
    apply = Mirror.apply
    async with ScriptedEngine() as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        with monkeypatch.context() as slow:
            slow.setattr(Mirror, "apply", lambda *arguments: time.sleep(0.005) or apply(*arguments))
            for _ in range(5000):
                engine.publish(encode_batch(time.time(), []))
            await until(lambda: indexer.streams.diagnose(POD, 0) is Diagnosis.LAGGING)
            assert indexer.standing()[0] == "partial"
        await indexer.reaches("exact", 4999)


def test_a_clock_that_differs_or_is_set_is_no_lag():
    meter = LagMeter()
    assert not meter.lags(5000.0, now=1.0, backlogged=False)
    assert not meter.lags(10.0, now=2.0, backlogged=False)
    assert not meter.lags(11.0, now=3.5, backlogged=True)
    assert meter.lags(11.5, now=5.0, backlogged=True)


@pytest.mark.parametrize("topic", [b"old", b"new"])
def test_a_new_connection_with_a_closed_ones_descriptor_keeps_its_first_batches(topic):
    connections = Connections()
    assert connections.admit(7, Message(b"old", 4, b""))
    connections.closed(7, peers=0)
    assert not connections.admit(7, Message(b"old", 5, b""))
    connections.opened(7)
    arrivals = [Message(topic, 0, b""), Message(b"old", 6, b""), Message(topic, 1, b"")]
    assert [connections.admit(7, message) for message in arrivals] == [True, False, True]


def publish_at_once(endpoint, pod):
    """A ZMTP 3.0 publisher that sends batch 0 without waiting for a subscription, and so for our event loop."""
    peer = socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2])))
    peer.sendall((b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0"))
    time.sleep(0.02)
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x03PUB"
    frames = [(4, ready), (1, f"kv@{pod}@m".encode()), (1, bytes(8)), (0, encode_batch(time.time(), []))]
    peer.sendall(b"".join(bytes([flags, len(body)]) + body for flags, body in frames))
    time.sleep(0.02)
    return peer


async def test_a_pod_that_connects_just_after_another_has_left_is_exact():
    async with intake(central=True) as indexer:
        for number in range(6):
            # Blocking calls hold the loop, so the last pod's end and this one's first batch are found together.
            with publish_at_once(indexer.events, f"pod:{number}"):
                await indexer.reaches("exact", 0, f"pod:{number}")
                await asyncio.sleep(0.02)
                assert indexer.standing(f"pod:{number}") == ("exact", 0)
            time.sleep(0.02)


def test_the_cause_and_the_remedy_are_listed_over_http_and_grpc():
    with CentralIndexer() as indexer, Client(indexer.grpc) as over_grpc:
        indexer.wait().publish("whole:1", "m", stored(range(8)))
        indexer.publish("orphan:1", "m", stored(range(8)), {"type": "BlockStored", "block_size": "odd"})
        unusable = Diagnosis.EVENTS_UNUSABLE
        for client in (indexer.client, over_grpc):
            assert [(pod.cause, pod.remedy) for pod in client.pods()] == [("", ""), (unusable.cause, unusable.remedy)]
