"""What a sidecar adds to an engine's event stream.

Every message stays a batch that any consumer of vLLM's events can read: the stamp is one more element at the end of
its array. Heartbeats and the parts of a snapshot are batches without events.
"""

import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

import msgspec
import xxhash

from warmpod_proto.kv.framing import Payload

SNAPSHOT_START = 2**64 - 2
"""Asks a sidecar's replay socket for a snapshot. To an engine it is a start in the future."""

_FIELDS = struct.Struct(">QQQBB")
_NAME = b"warmpod\x01"  # The last byte is the version.
_HEADER = bytes([0xC4, len(_NAME) + _FIELDS.size]) + _NAME  # A msgpack bin.
_HEADER_AT = slice(-_FIELDS.size - len(_HEADER), -_FIELDS.size)
_ARRAY, _NIL = 0x90, b"\xc0"
_PART_BYTES = 256 * 1024
_REQUEST = b"snapshot"
_TOPIC_ID_BYTES = 8


class StampKind(IntEnum):
    BATCH = 0
    HEARTBEAT = 1
    SNAPSHOT = 2


class SidecarState(IntEnum):
    """The state of the sidecar's own mirror."""

    EXACT = 0
    PARTIAL = 1
    RECOVERING = 2


class Stamp(NamedTuple):
    epoch: int
    """Grows whenever the mirror starts afresh. Within one epoch, batches in order give the mirror exactly."""
    serial: int
    """Grows with every message, so that stamps compare by age."""
    next_seq: int
    kind: int
    trust: int


class SnapshotPart(msgspec.Struct, array_like=True):
    offset: int
    total: int
    data: bytes


class _SnapshotBatch(msgspec.Struct, array_like=True):
    timestamp: float
    events: list[None]
    rank: int
    part: SnapshotPart


def stamped(batch: Payload, stamp: Stamp) -> bytes | None:
    """`batch` with `stamp` at its end, or None if it is no batch."""
    length = batch[0] - _ARRAY if batch else 0
    if not 2 <= length < 15:
        return None
    rank = _NIL if length == 2 else b""
    head = bytes([_ARRAY + max(length, 3) + 1])
    return b"".join((head, memoryview(batch)[1:], rank, _HEADER, _FIELDS.pack(*stamp)))


def read_stamp(payload: Payload) -> Stamp | None:
    if payload[_HEADER_AT] != _HEADER or payload[0] < _ARRAY + 4:
        return None
    return Stamp._make(_FIELDS.unpack_from(payload, -_FIELDS.size))


def notice(timestamp: float, rank: int, stamp: Stamp, *extra: object) -> bytes:
    """A batch without events."""
    return msgspec.msgpack.encode((timestamp, (), rank, *extra, _NAME + _FIELDS.pack(*stamp)))


def snapshot_parts(snapshot: bytes, timestamp: float, rank: int, stamp: Stamp) -> Iterator[bytes]:
    for offset in range(0, len(snapshot), _PART_BYTES):
        yield notice(timestamp, rank, stamp, (offset, len(snapshot), snapshot[offset : offset + _PART_BYTES]))


def read_snapshot_part(payload: Payload) -> SnapshotPart | None:
    if len(payload) > 2 * _PART_BYTES:
        return None
    try:
        return msgspec.msgpack.decode(payload, type=_SnapshotBatch).part
    except (msgspec.DecodeError, RecursionError):
        return None


def snapshot_request(topics: Iterable[bytes]) -> bytes:
    """Sent up an event socket, for sidecars with no known replay address. Engines ignore it."""
    return _REQUEST + b"".join(map(xxhash.xxh3_64_digest, topics))


def requests_snapshot(request: bytes, topic: bytes) -> bool:
    wanted = xxhash.xxh3_64_digest(topic)
    offsets = range(len(_REQUEST), len(request), _TOPIC_ID_BYTES)
    return request.startswith(_REQUEST) and any(request.startswith(wanted, offset) for offset in offsets)
