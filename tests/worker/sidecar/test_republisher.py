"""Recordings of real vLLM through the sidecar's republisher, to an indexer that keeps restarting."""

import msgspec
import pytest

from tests.support import recordings
from tests.support.recordings import Batch
from warmpod_indexer.index import Index
from warmpod_indexer.streams.state.mirror import StreamCounters
from warmpod_indexer.streams.state.stream import Stream
from warmpod_proto.kv.framing import Message, make_topic
from warmpod_proto.kv.stamps import Stamp, read_stamp, stamped
from warmpod_worker.sidecar.republisher import Republisher


class Wire:
    def __init__(self, topic):
        self.topic = topic
        self.restart_indexer()

    def restart_indexer(self):
        self.index = Index()
        self.stream = Stream(self.index.add("pod:1"), StreamCounters(), 0, has_replay=False)

    def publish(self, seq, payload):
        self.stream.receive(Message(self.topic, seq, payload), 0)

    announce = publish

    def forget(self):
        pass


def test_every_prediction_is_exact_from_a_snapshot():
    for name in recordings.PREDICTABLE:
        meta, steps = recordings.read(name)
        wire = Wire(make_topic("pod:1", meta["model"]))
        mirror = Stream(Index().add("pod:1"), StreamCounters(), 0, has_replay=False)
        republisher = Republisher(mirror.mirror, wire)
        for now, step in enumerate(steps):
            if isinstance(step, Batch):
                mirror.receive(Message(wire.topic, *step), now)
                if step.seq % 7 == 3:
                    wire.restart_indexer()
                    republisher.note_subscriber()
                    republisher.send_due(now)
                if wire.stream.fetch:
                    republisher.want_snapshot()
                    republisher.send_due(now)
            else:
                assert sum(score.cached_tokens for score in wire.index.score(step.prompt)) == step.cached_tokens, name


@pytest.mark.parametrize("batch", [[1.5, []], [1.5, [["x"]], 3], [1.5, [], None, "newer"]])
def test_a_stamp_leaves_the_batch_and_its_rank_readable(batch):
    stamp, payload = Stamp(2**63, 2, 3, 0, 1), msgspec.msgpack.encode(batch)
    assert (read_stamp(payload), read_stamp(stamped(payload, stamp))) == (None, stamp)
    assert msgspec.msgpack.decode(stamped(payload, stamp))[:-1] == [*batch, None][: max(3, len(batch))]


@pytest.mark.parametrize("garbage", [b"", b"\x90", b"\xc1", b"text"])
def test_what_is_no_batch_cannot_be_stamped(garbage):
    assert (stamped(garbage, Stamp(1, 1, 1, 0, 0)), read_stamp(garbage)) == (None, None)
