"""The seeded fault simulation, and proof that it notices broken recovery code. `make test-seeds` runs 10,000 seeds."""

import inspect
import logging
import os
import sys
import textwrap

import pytest

from tests.faults.world import World
from warmpod_indexer.streams.state import backlog
from warmpod_indexer.streams.state.engine_follower import EngineFollower
from warmpod_indexer.streams.state.mirror import Mirror
from warmpod_indexer.streams.state.sidecar_follower import SidecarFollower
from warmpod_indexer.streams.state.snapshot import BatchId
from warmpod_indexer.streams.state.stream import Stream
from warmpod_proto.kv import stamps
from warmpod_worker.sidecar.republisher import Republisher

SEEDS = int(os.environ.get("SEEDS", 200))


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, caplog):
    """So that backlogs overflow and snapshots come in parts."""
    monkeypatch.setattr(backlog, "MAX_BYTES", 3000)
    monkeypatch.setattr(stamps, "_PART_BYTES", 400)
    caplog.set_level(logging.ERROR)


def run(seeds):
    for seed in range(seeds):
        world = World(seed)
        try:
            world.run()
        except AssertionError as failure:
            failure.add_note(f"seed {seed}, {world.setup}")
            raise


@pytest.mark.timeout(180 + SEEDS)
def test_no_score_exceeds_the_truth_and_covered_scores_return_to_it():
    run(SEEDS)


MUTATIONS = {
    "the number alone is proof": (BatchId, "same_batch", " and self.digest == other.digest", ""),
    "an unfilled gap keeps the blocks": (
        EngineFollower,
        "_take",
        "    self._drop(now)\n    mirror.start",
        "    mirror.start",
    ),
    "a restart passes for a duplicate": (EngineFollower, "_take", "_is_restart(batch_id, last)", "False"),
    "a late start passes for exact": (EngineFollower, "_take", "exact=message.seq == 0", "exact=True"),
    "a short replay passes for exact": (EngineFollower, "on_reply", "exact=message.seq == 0", "exact=True"),
    "a hole in a replay is skipped": (EngineFollower, "on_reply", "elif message.seq != last.seq + 1:", "elif False:"),
    "a disconnect is ignored": (EngineFollower, "disconnected", "self.suspect(now)", "pass"),
    "a quiet engine is never asked": (EngineFollower, "tick", "self._ask(_FetchPurpose.PROBE, now)", "pass"),
    "blocks score during a replay": (EngineFollower, "_hide", "hidden=True", "hidden=False"),
    "a checkpoint needs no proof": (Stream, "restore", "self._follower.suspect(now)", "mirror.show(hidden=False)"),
    "a partial snapshot passes for exact": (Mirror, "snapshot", "self.exact and self.source_exact", "True"),
    "the epoch is not compared": (
        SidecarFollower,
        "_enter_epoch",
        "self._mirror.drop()",
        "self._mirror.epoch = stamp.epoch",
    ),
    "a heartbeat's number is ignored": (SidecarFollower, "_behind", " or self._mirror.next_seq < newest.next_seq", ""),
    "the sidecar's state is not inherited": (
        SidecarFollower,
        "_advance",
        " or newest.trust == SidecarState.RECOVERING",
        "",
    ),
    "the sidecar keeps its epoch": (Republisher, "_stamp", "max(self._epoch + 1, int(self._wall_clock() * 1e9))", "1"),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_broken_recovery_is_noticed(mutation, monkeypatch):
    owner, name, right, wrong = MUTATIONS[mutation]
    source = textwrap.dedent(inspect.getsource(getattr(owner, name)))
    assert right in source, "the code has changed: write this mutation anew"
    scope = {}
    exec(source.replace(right, wrong), vars(sys.modules[owner.__module__]), scope)
    monkeypatch.setattr(owner, name, scope[name])
    with pytest.raises(AssertionError):
        run(200)
