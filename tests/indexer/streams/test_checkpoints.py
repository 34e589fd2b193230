"""Checkpoints in a real Redis. The replay log holds only two batches, so a whole cache can come from nowhere else."""

import pytest

from tests.support.certificates import Authority
from tests.support.events import POD, ScriptedEngine, intake, tokens, until
from tests.support.redis_server import RedisServer
from warmpod_indexer.streams import checkpoints
from warmpod_indexer.streams.checkpoints import Checkpoints
from warmpod_indexer.streams.state.snapshot import Snapshot, SnapshotError
from warmpod_proto.runtime.logs import ThrottledLog

KEY = "warmpod:checkpoint:v1:127.0.0.1%3A1:0"


@pytest.fixture
def server():
    with RedisServer() as running:
        yield running


@pytest.fixture
async def engine():
    async with ScriptedEngine(log=2) as running:
        yield running


async def leave_a_checkpoint(engine, **options):
    async with intake(engine.spec(), **options) as first:
        await engine.subscribed()
        for number in range(5):
            engine.serve(tokens(number))
            await first.reaches("exact", number)


async def test_a_new_replica_loads_proves_and_catches_up(server, engine):
    await leave_a_checkpoint(engine, redis=server.url)
    assert 0 < server.client().ttl(KEY) <= 3600
    engine.serve(tokens(5))
    async with intake(engine.spec(), redis=server.url) as second:
        await until(second.streams.ready)
        assert second.standing() == ("exact", 5)
        assert all(second.hit(tokens(number)) == 12 for number in range(6))


async def test_the_same_number_from_another_life_is_no_proof(server, engine):
    await leave_a_checkpoint(engine, redis=server.url)
    engine.forget()
    for number in range(5):
        engine.serve(tokens(10 + number))
    async with intake(engine.spec(), redis=server.url) as second:
        await until(lambda: second.count("checkpoints", result="loaded"))
        assert second.hit(tokens(0)) == 0
        await second.reaches("partial", 4)
        assert (second.hit(tokens(0)), second.hit(tokens(14))) == (0, 12)


async def test_without_replay_a_checkpoint_is_never_trusted(server):
    async with ScriptedEngine() as engine:
        await leave_a_checkpoint(engine, redis=server.url)
        async with intake(engine.spec(), redis=server.url) as second:
            await engine.subscribed()
            await until(second.streams.ready)
            engine.serve(tokens(5))
            await second.reaches("partial", 5)
            assert second.hit(tokens(0)) == 0


@pytest.mark.parametrize("damage", ["flipped", "cut", "foreign", "wrong type"])
async def test_a_damaged_checkpoint_is_counted_and_replaced(server, engine, damage):
    await leave_a_checkpoint(engine, redis=server.url)
    client = server.client()
    good = client.get(KEY)
    client.flushall()
    if damage == "wrong type":
        client.lpush(KEY, good)
    else:
        client.set(KEY, {"flipped": good[:-1] + bytes([good[-1] ^ 1]), "cut": good[:20], "foreign": b"hello"}[damage])
    async with intake(engine.spec(), redis=server.url) as second:
        await until(second.streams.ready)
        assert second.standing() == ("partial", 4)
        assert second.count("checkpoints", result="corrupt") == 1
    assert Snapshot.decode(client.get(KEY)).last.seq == 4


def test_another_version_is_refused_by_name():
    data = bytearray(Snapshot(None, None, True, b"").encode())
    data[17] = 2
    with pytest.raises(SnapshotError, match="version 2"):
        Snapshot.decode(bytes(data))


async def test_a_partial_replica_leaves_an_exact_checkpoint_alone(server, engine):
    await leave_a_checkpoint(engine, redis=server.url)
    for number in range(5, 9):
        engine.serve(tokens(number))
    async with intake(engine.spec(), redis=server.url) as second:
        await until(second.streams.ready)
        assert second.standing() == ("partial", 8)
    assert Snapshot.decode(server.client().get(KEY)).exact


async def test_a_pod_that_leaves_during_a_round_does_not_come_back_exact_and_empty(server, engine, monkeypatch):
    await leave_a_checkpoint(engine, redis=server.url)
    save = Checkpoints._save

    async def leave_first(checkpoints, stream):
        second.streams.remove_pod(POD)
        return await save(checkpoints, stream)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "_save", leave_first)
        async with intake(engine.spec(), redis=server.url) as second:
            await second.reaches("exact", 4)
    async with intake(engine.spec(), redis=server.url) as third:
        await third.reaches("exact", 4)
        assert third.hit(tokens(0)) == 12


@pytest.mark.parametrize("fault", ["pause", "kill"])
async def test_events_do_not_wait_for_redis_and_checkpoints_resume(server, engine, fault):
    getattr(server, fault)()
    async with intake(engine.spec(), redis=server.url, checkpoint_interval=0.05) as indexer:
        await engine.subscribed()
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)
        await until(lambda: indexer.count("checkpoints", result="failed"))
        server.resume() if fault == "pause" else server.start()
        await until(lambda: indexer.count("checkpoints", result="saved"))
        assert server.client().exists(KEY)


async def test_tls_and_a_password(engine, tmp_path):
    authority, password = Authority(tmp_path), tmp_path / "password"
    password.write_text("p@ss/word\n")
    with RedisServer("--requirepass", "p@ss/word", tls=authority.issue("redis")) as server:
        options = {"redis": server.url, "redis_ca_file": authority.ca_file, "redis_password_file": password}
        await leave_a_checkpoint(engine, **options)
        async with intake(engine.spec(), **options) as second:
            await second.reaches("exact", 4)
        for left_out in ("redis_ca_file", "redis_password_file"):
            async with intake(engine.spec(), **options | {left_out: None}) as refused:
                await until(lambda: refused.count("checkpoints", result="failed"))


@pytest.mark.parametrize("user", ["", ":hunter2@"])
async def test_a_missing_or_wrong_password_names_the_flag(engine, user, monkeypatch, caplog):
    monkeypatch.setattr(checkpoints, "log", ThrottledLog(checkpoints.__name__))
    with RedisServer("--requirepass", "another") as server:
        async with intake(engine.spec(), redis=server.url.replace("//", f"//{user}")) as refused:
            await until(lambda: refused.count("checkpoints", result="failed"))
    assert "--redis-password-file" in caplog.text
    assert "hunter2" not in caplog.text
