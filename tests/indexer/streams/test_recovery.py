"""Gaps, restarts and replay, over real sockets."""

import time

import pytest

from tests.support.events import POD, ScriptedEngine, intake, tokens, until
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.streams.state import backlog


@pytest.mark.parametrize("old_layout", [False, True])
async def test_a_gap_is_filled_from_replay(old_layout):
    async with ScriptedEngine(log=100, old_layout=old_layout, blocks=9) as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        await indexer.reaches("exact", None)
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)
        engine.serve(tokens(2), lose=True)
        engine.serve(tokens(3), lose=True)  # Evicts most of the first.
        engine.serve(tokens(3, blocks=4))
        await indexer.reaches("exact", 3)
        assert [indexer.hit(tokens(number)) for number in (1, 2, 3)] == [4, 12, 12]
        assert indexer.count("stream_incidents", kind="dropped") == 0


@pytest.mark.parametrize("replay", ["none", "too short", "silent"])
async def test_a_gap_that_cannot_be_filled_drops_the_blocks(replay):
    async with ScriptedEngine(log=0 if replay == "none" else 1) as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)
        engine.replies_at_most = 0 if replay == "silent" else None
        engine.serve(tokens(2), lose=True)
        engine.serve(tokens(3))
        await until(lambda: indexer.standing()[0] != "exact")
        assert indexer.hit(tokens(1)) == 0
        await indexer.reaches("partial", 2)
        assert [indexer.hit(tokens(number)) for number in (1, 2, 3)] == [0, 0, 12]


async def test_a_replay_that_breaks_off_is_asked_again_from_there():
    async with ScriptedEngine(log=100) as engine:
        for number in range(6):
            engine.serve(tokens(number), lose=True)
        engine.replies_at_most = 5
        async with intake(engine.spec()) as indexer:
            await indexer.reaches("exact", 5)
            assert all(indexer.hit(tokens(number)) == 12 for number in range(6))


async def test_a_lost_last_batch_is_found_by_asking():
    async with ScriptedEngine(log=100) as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)
        engine.serve(tokens(2), lose=True)
        await indexer.reaches("exact", 1)
        assert indexer.hit(tokens(2)) == 12


async def test_a_duplicate_is_not_counted_as_a_copy():
    async with ScriptedEngine(blocks=4) as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        engine.socket.send_multipart(engine.serve(tokens(1)))
        engine.serve(tokens(2))
        await indexer.reaches("exact", 1)
        assert (indexer.hit(tokens(1)), indexer.count("stream_incidents", kind="duplicate")) == (0, 1)


@pytest.mark.parametrize(("missed", "state"), [(0, "exact"), (1, "partial")])
async def test_a_restart_shows_in_a_newer_timestamp(missed, state):
    async with ScriptedEngine() as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        for number in range(3):
            engine.serve(tokens(number))
        await indexer.reaches("exact", 2)
        engine.forget()
        for _ in range(missed):
            engine.serve(tokens(8), lose=True)
        engine.serve(tokens(9))
        await indexer.reaches(state, missed)
        assert (indexer.hit(tokens(0)), indexer.hit(tokens(9))) == (0, 12)


@pytest.mark.parametrize("central", [False, True])
@pytest.mark.parametrize(("log", "state"), [(0, "partial"), (100, "exact")])
async def test_a_restart_that_lands_on_the_next_number_is_not_believed(central, log, state):
    async with intake(central=True) as indexer, ScriptedEngine(log=log, to=central and indexer.events) as engine:
        indexer.streams.add_pod(engine.spec())
        await engine.subscribed()
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)
        engine.stop()
        await until(lambda: indexer.hit(tokens(1)) == 0)
        engine.start()
        engine.serve(tokens(2), lose=True)
        await engine.subscribed()
        engine.serve(tokens(3))
        await indexer.reaches(state, 1)
        assert [indexer.hit(tokens(number)) for number in (1, 2, 3)] == [0, 12 if log else 0, 12]


@pytest.mark.parametrize(("log", "state", "hit"), [(0, "partial", 0), (1, "exact", 12)])
async def test_after_a_failed_health_check_blocks_stay_only_on_proof(log, state, hit):
    async with ScriptedEngine(log=log) as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        for number in (1, 2):
            engine.serve(tokens(number))
            await indexer.reaches("exact", number - 1)
        indexer.streams.suspect(POD)
        assert indexer.hit(tokens(1)) == 0
        await indexer.reaches(state, 1)
        assert indexer.hit(tokens(1)) == hit


@pytest.mark.parametrize("next_start", [-1000, 1000], ids=["clock behind", "clock ahead"])
async def test_only_a_start_time_that_the_events_have_already_shown_costs_nothing(next_start):
    async with ScriptedEngine() as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        engine.serve(tokens(0))
        await indexer.reaches("exact", 0)
        started_at = time.time()
        engine.forget()
        engine.serve(tokens(1))
        await until(lambda: indexer.hit(tokens(1)))
        indexer.streams.suspect(POD, started_at)
        assert indexer.hit(tokens(1)) == 12
        indexer.streams.suspect(POD, started_at + next_start)
        assert indexer.hit(tokens(1)) == 0


async def test_a_flood_during_a_replay_is_bounded_and_then_a_gap(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", 4000)
    async with ScriptedEngine(log=1000, blocks=2000) as engine:
        engine.replies_at_most = 0
        async with intake(engine.spec()) as indexer:
            await engine.subscribed()
            for number in range(300):
                engine.serve(tokens(number), lose=number == 0)
            await until(lambda: indexer.count("stream_incidents", kind="overflow") > 200)
            engine.replies_at_most = None
            await indexer.reaches("exact", 299)
            assert all(indexer.hit(tokens(number)) == 12 for number in range(300))


async def test_an_engine_that_comes_back_with_another_model_is_read_again():
    async with ScriptedEngine(log=100, topic="") as engine, intake(engine.spec()) as indexer:
        indexer.streams.set_models(POD, ServedModels(("old",)))
        engine.serve(tokens(1), lose=True)
        await indexer.reaches("exact", 0)
        indexer.streams.set_models(POD, ServedModels(("m",)))
        await until(lambda: indexer.hit(tokens(1)) == 12)
        assert indexer.standing() == ("exact", 0)


async def test_a_pod_that_keeps_missing_loses_exact_until_it_hits_again():
    async with ScriptedEngine() as engine, intake(engine.spec()) as indexer:
        await engine.subscribed()
        engine.serve(tokens(1))
        await indexer.reaches("exact", 0)

        def state_after(*outcomes):
            for predicted, reported in outcomes:
                indexer.streams.note_outcome(POD, 0, predicted, reported)
            return indexer.standing()[0]

        miss, hit = (12, 0), (12, 12)
        assert state_after(miss, hit, miss, hit, *[(0, 8), (4, 8)] * 3) == "exact"
        assert state_after(miss, (0, 0), miss, miss) == "partial"
        engine.serve(tokens(2))
        await indexer.reaches("partial", 1)
        assert state_after(*[miss] * 50, hit, hit) == "partial"
        assert state_after(hit) == "exact"


async def test_an_engine_that_starts_after_the_indexer_is_read_from_its_first_batch():
    async with ScriptedEngine(log=100) as engine:
        engine.stop()
        async with intake(engine.spec()) as indexer:
            await indexer.reaches("estimated", None)
            engine.start()
            engine.serve(tokens(1), lose=True)
            await indexer.reaches("exact", 0)
