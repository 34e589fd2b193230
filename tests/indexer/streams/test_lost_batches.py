"""Recordings of real vLLM, with batches left out and no replay."""

import logging

import pytest

from tests.support import recordings
from tests.support.recordings import Batch
from warmpod_indexer.index import Index
from warmpod_indexer.streams.state.mirror import StreamCounters
from warmpod_indexer.streams.state.stream import Stream
from warmpod_proto.kv.framing import Message, make_topic


@pytest.mark.parametrize("every", [2, 5, 9, 23])
def test_no_score_is_too_high_once_a_loss_can_be_seen(every, caplog):
    caplog.set_level(logging.ERROR)
    found = 0
    for name in recordings.PREDICTABLE:
        meta, steps = recordings.read(name)
        index, topic, lost = Index(), make_topic("pod:1", meta["model"]), False
        stream = Stream(index.add("pod:1"), StreamCounters(), 0, has_replay=False)
        for step in steps:
            if isinstance(step, Batch):
                if not (lost := (step.seq + 1) % every == 0):
                    stream.receive(Message(topic, *step), 0)
            elif not lost:
                predicted = sum(score.cached_tokens for score in index.score(step.prompt))
                assert predicted <= step.cached_tokens, name
                found += predicted
    assert found > 0
