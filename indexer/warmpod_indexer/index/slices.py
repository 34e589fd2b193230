"""Cuts a large batch into small ones, so that requests are served between them."""

from collections.abc import Iterator

import msgpack

from warmpod_indexer.index.faults import Fault
from warmpod_proto.kv.framing import Payload

SLICE_BYTES = 256 << 10
SLICE_EVENTS = 2048
MAX_EVENT_BYTES = 2 << 20
"""One event is never cut. This holds about 400,000 tokens."""

_HEAD_BYTES = 32
_UNREADABLE = (ValueError, msgpack.UnpackException)


def is_one_slice(batch: Payload) -> bool:
    if len(batch) <= SLICE_EVENTS:
        return True
    try:
        return len(batch) <= SLICE_BYTES and _read_head(batch)[0] <= SLICE_EVENTS
    except _UNREADABLE:
        return False


def slices(batch: Payload) -> Iterator[bytes | Fault | None]:
    """Batches that hold the events in order, and a `Fault` for what is left out. None is only a chance to pause."""
    if is_one_slice(batch):
        yield bytes(batch)
        return
    try:
        remaining, start = _read_head(batch)
        # The limits on lengths follow from the buffer's, which is thus set to the whole batch.
        unpacker = msgpack.Unpacker(max_buffer_size=len(batch))
        offset = fed = end = start
        count = 0
        while remaining:
            try:
                unpacker.skip()
            except msgpack.OutOfData:
                if fed >= len(batch):
                    raise
                unpacker.feed(batch[fed : fed + SLICE_BYTES])
                fed += SLICE_BYTES
                yield None
                continue
            previous, end, remaining = end, offset + unpacker.tell(), remaining - 1
            if count and (count == SLICE_EVENTS or end - start > SLICE_BYTES):
                yield _batch_of(batch[start:previous], count)
                start, count = previous, 0
            if end - previous > MAX_EVENT_BYTES:
                yield Fault.LIMIT
                start = end
            else:
                count += 1
        yield _batch_of(batch[start:end], count)
    except _UNREADABLE:
        yield Fault.UNDECODABLE_BATCH


def _read_head(batch: Payload) -> tuple[int, int]:
    """The number of events, and the offset of the first."""
    unpacker = msgpack.Unpacker(read_size=_HEAD_BYTES)
    unpacker.feed(batch[:_HEAD_BYTES])
    if unpacker.read_array_header() < 2 or not isinstance(unpacker.unpack(), int | float):
        raise ValueError("a batch starts with its timestamp")
    return unpacker.read_array_header(), unpacker.tell()


def _batch_of(events: Payload, count: int) -> bytes:
    packer = msgpack.Packer(buf_size=_HEAD_BYTES)
    return b"".join((packer.pack_array_header(2), packer.pack(0.0), packer.pack_array_header(count), events))
