"""One publisher's blocks at one point of its stream: what a sidecar serves, and what a checkpoint stores."""

import math
import struct
from typing import NamedTuple, Self

import msgspec
import xxhash

from warmpod_indexer.index import batch_timestamp
from warmpod_proto.kv.framing import Message, Payload

VERSION = 1
_MAGIC = b"warmpod-snapshot"
_HEAD = struct.Struct(f">{len(_MAGIC)}sHQ")


class SnapshotError(ValueError):
    """The bytes are not a snapshot that this version can use."""


class BatchId(NamedTuple):
    """Identifies a batch, without keeping its tokens."""

    seq: int
    digest: int
    timestamp: float

    @classmethod
    def of(cls, message: Message) -> Self:
        return cls(message.seq, xxhash.xxh3_64_intdigest(message.payload), timestamp_of(message.payload))

    def same_batch(self, other: "BatchId") -> bool:
        return self.seq == other.seq and self.digest == other.digest


def timestamp_of(batch: Payload) -> float:
    """NaN, which is neither older nor newer than any other, if the batch has none."""
    timestamp = batch_timestamp(batch)
    return math.nan if timestamp is None else timestamp


class Snapshot(msgspec.Struct, frozen=True):
    last: BatchId | None
    """The last batch applied, or None before the first."""
    epoch: int | None
    """The sidecar's, if the blocks came through one."""
    exact: bool
    blocks: memoryview
    """Keys, engine hashes, copy counts, tiers and group shapes, as the index dumps them. Never tokens."""

    def encode(self) -> bytes:
        body = msgspec.msgpack.encode(self)
        return _HEAD.pack(_MAGIC, VERSION, xxhash.xxh3_64_intdigest(body)) + body

    @classmethod
    def decode(cls, data: bytes | bytearray) -> Self:
        if len(data) < _HEAD.size or not data.startswith(_MAGIC):
            raise SnapshotError("it is not a snapshot")
        _, version, checksum = _HEAD.unpack_from(data)
        if version != VERSION:
            raise SnapshotError(f"its format is version {version}, and this program reads version {VERSION}")
        body = memoryview(data)[_HEAD.size :]
        if xxhash.xxh3_64_intdigest(body) != checksum:
            raise SnapshotError("its checksum is wrong")
        try:
            return msgspec.msgpack.decode(body, type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise SnapshotError(f"it cannot be decoded: {error}") from None
