"""A publisher's blocks as bytes: the body of a snapshot or checkpoint. It holds no tokens and no salts."""

from typing import Annotated, Literal

import msgspec

from warmpod_indexer.index.adoption import MAX_CHAINS
from warmpod_indexer.index.events import Place
from warmpod_indexer.index.layout import Layout, Size
from warmpod_indexer.index.names import MAX_ADAPTERS
from warmpod_indexer.index.tables import MAX_TABLES


class DumpError(ValueError):
    """The bytes are not a dump that this version can load."""


class DumpedTable(msgspec.Struct):
    place: Place
    block_size: Size
    hashes: memoryview
    keys: memoryview
    copies: memoryview


class Dump(msgspec.Struct):
    version: Literal[1]
    """Of this format, and of the way in which keys are made."""
    complete: bool
    base: str | None
    adapter_ids: Annotated[dict[str, int | None], msgspec.Meta(max_length=MAX_ADAPTERS)]
    first_roots: Annotated[dict[str, str], msgspec.Meta(max_length=MAX_ADAPTERS)]
    layout: Layout
    chunks: Annotated[list[tuple[str, str, Annotated[int, msgspec.Meta(ge=0)]]], msgspec.Meta(max_length=MAX_TABLES)]
    tables: Annotated[list[DumpedTable], msgspec.Meta(max_length=MAX_TABLES)] = msgspec.field(name="shelves")
    """Version 1 stores them under that name."""
    inferred: Annotated[list[tuple[Place, int, bytes]], msgspec.Meta(max_length=MAX_CHAINS)]


def decode_dump(data: bytes | memoryview) -> Dump:
    try:
        dump = msgspec.msgpack.decode(data, type=Dump)
    except (ValueError, RecursionError) as error:
        raise DumpError(f"not a dump of version 1: {error}") from None
    unit, places = dump.layout.unit, {table.place for table in dump.tables}
    sizes = [table.block_size for table in dump.tables] + [group.block_size for group in dump.layout.groups.values()]
    if any(not unit or size % unit for size in sizes):
        raise DumpError("a block size in the dump does not fit its layout")
    if any(len(s.hashes) % 8 or not len(s.hashes) == len(s.keys) == len(s.copies) for s in dump.tables):
        raise DumpError("the dump's hashes, keys and copy counts differ in length")
    if len(places) < len(dump.tables) or any(at not in places or len(keys) % 8 for at, _, keys in dump.inferred):
        raise DumpError("the dump's tables are inconsistent")
    return dump
