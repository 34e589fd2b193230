import pytest

from warmpod_proto.kv import framing
from warmpod_proto.kv.framing import FramingError, Message

SEQ_258 = b"\0\0\0\0\0\0\x01\x02"
END = b"\xff" * 8


def test_a_live_message_is_topic_big_endian_seq_and_payload():
    message, frames = Message(b"topic", 258, b"batch"), [b"topic", SEQ_258, b"batch"]
    assert framing.live_frames(message) == frames
    assert framing.parse_live(frames) == message


@pytest.mark.parametrize("frames", [[], [b"topic", SEQ_258], [b"topic", b"\x01", b"batch"], [b""] * 4])
def test_other_frames_are_refused(frames):
    with pytest.raises(FramingError):
        framing.parse_live(frames)


def test_replay_is_read_in_both_layouts():
    assert framing.parse_replay([b"", SEQ_258, b"batch"]) == Message(b"", 258, b"batch")
    assert framing.parse_replay([b"", b"topic", SEQ_258, b"batch"]) == Message(b"topic", 258, b"batch")
    assert framing.parse_replay([b"", END, b""]) is None
    assert framing.parse_replay([b"", b"", END, b""]) is None


@pytest.mark.parametrize(
    ("topic", "expected"),
    [
        (b"kv@10.0.0.1:8000@org/model", ("10.0.0.1:8000", "org/model")),
        (b"kv@pod@model@v2", ("pod", "model@v2")),
        (b"", None),
        (b"kv@pod", None),
        (b"other@pod@model", None),
    ],
)
def test_a_topic_names_pod_and_model(topic, expected):
    assert framing.parse_topic(topic) == expected
