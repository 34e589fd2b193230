"""How engines frame KV event batches on ZMQ, live and in replay."""

from collections.abc import Sequence
from typing import NamedTuple

_LONGEST_TOPIC = 1024
_SEQ_BYTES = 8
_END_OF_REPLAY = b"\xff" * _SEQ_BYTES


Payload = bytes | memoryview
"""A large frame stays in ZMQ's buffer, since even one copy of it would stall the event loop."""


class FramingError(ValueError):
    """The frames are not a KV event message."""


class Message(NamedTuple):
    topic: bytes
    seq: int
    payload: Payload


def make_topic(pod: str, model: str) -> bytes:
    return f"kv@{pod}@{model}".encode()


def parse_topic(topic: bytes) -> tuple[str, str] | None:
    """The pod and model of `kv@<pod>@<model>`, or None for any other topic. A model's name may hold `@`."""
    if len(topic) > _LONGEST_TOPIC:
        return None
    prefix, _, rest = topic.decode(errors="replace").partition("@")
    pod, _, model = rest.partition("@")
    return (pod, model) if prefix == "kv" and pod and model else None


def live_frames(message: Message) -> list[bytes]:
    return [message.topic, message.seq.to_bytes(_SEQ_BYTES), bytes(message.payload)]


def parse_live(frames: Sequence[bytes]) -> Message:
    if len(frames) != 3:
        raise FramingError(f"expected 3 frames (topic, sequence number, payload), got {len(frames)}")
    return Message(frames[0], _parse_seq(frames[1]), frames[2])


def replay_request(start: int) -> list[bytes]:
    """What a DEALER sends to ask for every kept batch from `start` on."""
    return [b"", start.to_bytes(_SEQ_BYTES)]


def parse_replay_request(frames: Sequence[bytes]) -> tuple[bytes, int]:
    """The asker's identity and first wanted sequence number, from the frames that a ROUTER received."""
    if len(frames) != 3:
        raise FramingError(f"expected 3 frames (identity, empty, start), got {len(frames)}")
    return frames[0], _parse_seq(frames[2])


def replay_frames(identity: bytes, message: Message) -> list[bytes]:
    return [identity, b"", *live_frames(message)]


def replay_end(identity: bytes) -> list[bytes]:
    return [identity, b"", b"", _END_OF_REPLAY, b""]


def parse_replay(frames: Sequence[Payload]) -> Message | None:
    """One reply as a DEALER sees it, or None at the end. Older engines send no topic frame."""
    if len(frames) not in (3, 4):
        raise FramingError(f"expected 3 or 4 frames in a replay, got {len(frames)}")
    if frames[-2] == _END_OF_REPLAY:
        return None
    return Message(
        bytes(frames[1][: _LONGEST_TOPIC + 1]) if len(frames) == 4 else b"", _parse_seq(frames[-2]), frames[-1]
    )


def _parse_seq(frame: Payload) -> int:
    if len(frame) != _SEQ_BYTES:
        raise FramingError(f"a sequence number has {_SEQ_BYTES} bytes, not {len(frame)}")
    return int.from_bytes(frame)
