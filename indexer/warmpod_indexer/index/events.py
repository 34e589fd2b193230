"""Decodes the KV event batches of every vLLM and SGLang version into one form."""

import math
from array import array
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec

from warmpod_indexer import kernel
from warmpod_indexer.engines import Engine
from warmpod_indexer.index.faults import Fault
from warmpod_indexer.index.slices import SLICE_BYTES
from warmpod_indexer.keys import Label, media_label, salt_label
from warmpod_proto.kv.framing import Payload

GPU = "gpu"
MAX_BLOCK_SIZE = 1 << 20
MAX_LOOKAHEAD = 256
_SHORT_EVENT_BYTES = 128
_MAX_BLOCKS_WITH_EXTRA_KEYS, _MAX_EXTRA_KEYS = 32_768, 16_384


class Place(NamedTuple):
    """Where copies are counted."""

    medium: str
    owner: str
    group: int


class Store(msgspec.Struct, gc=False):
    place: Place
    hashes: bytes
    parent: int | None
    tokens: bytes
    """Packed ids, and after them the last block's lookahead."""
    block_size: int
    lookahead: int
    labels: list[Label]
    adapter: str | None
    adapter_id: int | None
    kind: str | None
    window: int | None
    merged: int
    """How many one-block events were joined into this one."""

    def __repr__(self) -> str:
        return f"Store({self.place}, {len(self.hashes) // 8} blocks)"

    @property
    def dense(self) -> bool:
        """Whether there are tokens, and a hash for each block of them."""
        return len(self.tokens) == len(self.hashes) * self.block_size + 8 * self.lookahead > 0

    @property
    def token_ids(self) -> "array[int]":
        return array("Q", self.tokens[: len(self.tokens) - 8 * self.lookahead])


class Removal(msgspec.Struct, gc=False):
    place: Place
    hashes: bytes


class Clear:
    pass


Event = Store | Removal | Clear | Fault

_Name = Annotated[str, msgspec.Meta(max_length=1024)]
_Medium = Annotated[str, msgspec.Meta(max_length=64)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
_NIL = msgspec.Raw(b"\xc0")


class _TooManyExtraKeys(Exception):
    """Extra keys are read in Python, one by one, so an event with more would stall the event loop."""


class _Salt(msgspec.Struct):
    cache_salt: str | None = None


# Fields stand in the order of vLLM's arrays. Those that the kernel has read are nil by now, or else malformed.
class _Stored(msgspec.Struct):
    block_hashes: None = None
    parent_block_hash: None = None
    token_ids: None = None
    block_size: Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOCK_SIZE)] = 0
    lora_id: int | None = None
    medium: _Medium | None = None
    lora_name: _Name | _Salt | None = None
    """SGLang 0.5.18 and 0.5.19 have their salt at this position."""
    extra_keys: msgspec.Raw = _NIL
    group_idx: _Count | None = None
    kv_cache_spec_kind: _Medium | None = None
    kv_cache_spec_sliding_window: _Count | None = None


class _Removed(msgspec.Struct):
    block_hashes: None = None
    medium: _Medium | None = None
    group_idx: _Count | None = None


class _StoredArray(_Stored, array_like=True, tag="BlockStored"):
    pass


class _RemovedArray(_Removed, array_like=True, tag="BlockRemoved"):
    pass


class _StoredMap(_Stored, tag="BlockStored"):
    locality: str | None = None
    ownership: _Medium | None = None
    cache_salt: str | None = None
    lookahead_token_ids: list[Annotated[list[int], msgspec.Meta(max_length=MAX_LOOKAHEAD)] | None] | None = None


class _RemovedMap(_Removed, tag="BlockRemoved"):
    locality: str | None = None
    ownership: _Medium | None = None


class _TagArray(msgspec.Struct, array_like=True):
    type: str


class _TagMap(msgspec.Struct):
    type: str


class _Head(msgspec.Struct, array_like=True):
    timestamp: float


_decode_array = msgspec.msgpack.Decoder(_StoredArray | _RemovedArray).decode
_decode_map = msgspec.msgpack.Decoder(_StoredMap | _RemovedMap).decode
_decode_extra_keys = msgspec.msgpack.Decoder(list[list[Any] | None] | None).decode
_decode_timestamp = msgspec.msgpack.Decoder(float).decode
_UNREADABLE = (ValueError, OverflowError, RecursionError, TypeError)


def decode_batch(payload: Payload, engine: Engine) -> tuple[float | None, list[Event]]:
    """The batch's timestamp and events. What cannot be read becomes a `Fault` in its place."""
    try:
        raw_timestamp, parts = kernel.split_batch(payload)
        timestamp = _decode_timestamp(raw_timestamp)
    except _UNREADABLE:
        return None, [Fault.UNDECODABLE_BATCH]
    events: list[Event] = []
    for part in parts:
        try:
            events.append(_event(engine, *part))
        except _TooManyExtraKeys:
            events.append(Fault.LIMIT)
        except _UNREADABLE:
            events.append(Fault.MALFORMED_EVENT)
    return timestamp if math.isfinite(timestamp) else None, events


def batch_timestamp(payload: Payload) -> float | None:
    """The engine's clock when it made the batch, without applying it."""
    try:
        if b"\x91" < bytes(payload[:1]) <= b"\x9f" and payload[1:2] == b"\xcb":
            payload = b"\x91" + payload[1:10]  # A short array and a 64-bit float, as engines write them.
        elif len(payload) > SLICE_BYTES:
            return None
        timestamp = msgspec.msgpack.decode(payload, type=_Head).timestamp
    except _UNREADABLE:
        return None
    return timestamp if math.isfinite(timestamp) else None


def _event(
    engine: Engine,
    rest: bytes,
    hashes: bytes | None,
    parent: int | None,
    tokens: bytes | None,
    after: int | None,
    merged: int,
) -> Event:
    header = _removal_header(rest) if tokens is None and len(rest) <= _SHORT_EVENT_BYTES else _header(rest)
    if not isinstance(header, tuple):
        return header
    fields, place = header
    if place.owner and (place.medium == GPU or engine.is_tree_tier(place.medium)):
        return Fault.FOREIGN
    if hashes is None:
        return Fault.MALFORMED_EVENT
    if isinstance(fields, _Removed):
        # In an array, what the kernel took for a parent or tokens stood where medium and group belong.
        return Removal(place, hashes) if parent is None and tokens is None else Fault.MALFORMED_EVENT

    tokens, size, ahead = tokens or b"", fields.block_size, b""
    if tokens and (not size or len(tokens) % (8 * size) or len(hashes) * size > len(tokens)):
        return Fault.MALFORMED_EVENT
    name = fields.lora_name
    adapter, salt = (None, name.cache_salt) if isinstance(name, _Salt) else (name or None, None)
    if adapter is None and fields.lora_id:
        return Fault.UNNAMED_ADAPTER
    if isinstance(fields, _StoredMap):
        salt = fields.cache_salt
        if tokens and fields.lookahead_token_ids:
            ahead = array("Q", fields.lookahead_token_ids[-1] or ()).tobytes()
    if after is not None:
        ahead = array("Q", [after]).tobytes()
    labels = [salt_label(salt)] if salt and parent is None else []
    if tokens and len(hashes) * size == len(tokens) and fields.extra_keys != _NIL:
        labels += _labels(bytes(fields.extra_keys), adapter, len(hashes) // 8 // merged, merged, size, parent is None)
    kind, window = fields.kv_cache_spec_kind, fields.kv_cache_spec_sliding_window
    lookahead = len(ahead) // 8
    return Store(
        place, hashes, parent, tokens + ahead, size, lookahead, labels, adapter, fields.lora_id, kind, window, merged
    )


def _header(rest: bytes) -> tuple[_Stored | _Removed, Place] | Clear | Fault:
    is_array = rest[0] & 0xF0 == 0x90 or rest[0] in (0xDC, 0xDD)
    try:
        fields: _Stored | _Removed = (_decode_array if is_array else _decode_map)(rest)
    except msgspec.ValidationError:
        tag = msgspec.msgpack.decode(rest, type=_TagArray).type if is_array else _map_tag(rest)
        if tag == "AllBlocksCleared":
            return Clear()
        return Fault.MALFORMED_EVENT if tag in ("BlockStored", "BlockRemoved") else Fault.UNKNOWN_EVENT
    medium, owner = (fields.medium or GPU).lower(), ""
    if isinstance(fields, _StoredMap | _RemovedMap):
        owner = fields.ownership or ""
        if (fields.locality or "local").lower() != "local":
            return Fault.FOREIGN
    return fields, Place(medium, owner, fields.group_idx or 0)


def _map_tag(rest: bytes) -> str:
    return msgspec.msgpack.decode(rest, type=_TagMap).type


# Removals differ in nothing but their hashes.
_removal_header = lru_cache(maxsize=1024)(_header)


def _labels(extra_keys: bytes, adapter: str | None, blocks: int, merged: int, size: int, at_root: bool) -> list[Label]:
    """Reads vLLM's `extra_keys`: for each block its adapter, media, salt and embeddings, in that order and untagged."""
    plain = (msgspec.msgpack.encode([adapter]) if adapter else b"\xc0") * blocks
    if len(extra_keys) - len(plain) == (1 if blocks < 16 else 3 if blocks < 2**16 else 5) and extra_keys.endswith(
        plain
    ):
        return []
    if blocks * merged > _MAX_BLOCKS_WITH_EXTRA_KEYS:
        raise _TooManyExtraKeys
    entries = (_decode_extra_keys(extra_keys) or [None] * blocks) * merged
    if len(entries) != blocks * merged:
        raise ValueError("extra_keys has one entry for each hash")
    items = [entry[1:] if entry and adapter and entry[0] == adapter else entry or [] for entry in entries]
    if sum(map(len, items)) > _MAX_EXTRA_KEYS:
        raise _TooManyExtraKeys
    labels: list[Label] = []
    # vLLM 0.17 and 0.18 send media as bare strings too, but only media carry on into the next block.
    names = [item for item in items[0] if isinstance(item, str)] if at_root else []
    if names and not (len(items) > 1 and names[-1] in items[1]):
        items[0].remove(names[-1])
        labels.append(salt_label(names[-1]))
    for block, block_items in enumerate(items):
        for item in block_items:
            match item:
                case [str(identifier), int(offset)]:
                    if offset >= 0:
                        labels.append(media_label(block * size + min(offset, size - 1), identifier))
                case str():
                    if block == 0 or item not in items[block - 1]:
                        labels.append(media_label(block * size, item))
                case _:
                    # Prompt embeddings, or something newer. No query has this label, so none can match.
                    labels.append((block * size, b"other:" + msgspec.msgpack.encode(item)))
    return labels
