"""Cuts a large batch into small ones, so that requests are served between them."""

import contextlib
from collections.abc import Generator, Iterator

import msgpack

from warmpod_indexer import kernel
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
        rest = memoryview(batch)[start:]
        while remaining:
            count, length = kernel.whole_values(rest[:SLICE_BYTES], min(remaining, SLICE_EVENTS))
            if not count:
                count, length = kernel.whole_values(rest[:MAX_EVENT_BYTES], 1)
            if count:
                yield _batch_of(rest[:length], count)
            else:
                count, length = 1, (yield from _skip_event(rest))
                yield Fault.LIMIT
            rest, remaining = rest[length:], remaining - count
    except _UNREADABLE:
        yield Fault.UNDECODABLE_BATCH


def _skip_event(events: memoryview) -> Generator[None, None, int]:
    """Returns the length of the first event, and pauses at each slice of it."""
    # The limits on lengths follow from the buffer's, which is thus set to all that is left.
    unpacker = msgpack.Unpacker(max_buffer_size=len(events))
    for start in range(0, len(events), SLICE_BYTES):
        yield
        unpacker.feed(events[start : start + SLICE_BYTES])
        with contextlib.suppress(msgpack.OutOfData):
            unpacker.skip()
            return int(unpacker.tell())
    raise ValueError("the batch is cut short")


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
