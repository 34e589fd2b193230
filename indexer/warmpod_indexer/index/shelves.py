"""Where blocks are kept: the tables that all publishers share, and one publisher's shelves in them."""

import math
from collections import Counter
from typing import NamedTuple

from warmpod_indexer import kernel
from warmpod_indexer.index.events import GPU, SGLANG_MEDIA, Place, Store
from warmpod_indexer.index.faults import Fault
from warmpod_indexer.index.layout import MAX_GROUPS, Group, Layout

MAX_SHELVES = 4 * MAX_GROUPS
_PURGED_BLOCKS_PER_SLICE = 10_000


class Tables:
    """What the caches of one index share."""

    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self.faults: Counter[Fault] = Counter()
        self.version = 0
        """Rises whenever a query would have to ask other caches, or in another way."""
        self.by_stride: dict[int, kernel.Table] = {}
        """Blocks that span several links of a chain have a table of their own, in which they form unbroken runs."""

    @property
    def blocks(self) -> int:
        return sum([table.blocks for table in self.by_stride.values()])

    def has_room(self, blocks: int) -> bool:
        return self.blocks + blocks <= self.max_blocks

    def open_shelf(self, stride: int) -> kernel.Shelf:
        if stride not in self.by_stride:
            self.by_stride[stride] = kernel.Table()
        return kernel.Shelf(self.by_stride[stride])

    def tidy(self) -> bool:
        return any(table.tidy(_PURGED_BLOCKS_PER_SLICE) for table in self.by_stride.values())


class Rack(NamedTuple):
    """A shelf, and the size of what it holds."""

    shelf: kernel.Shelf
    block_size: int
    stride: int


class Shelves:
    """One publisher's blocks, by medium, owner and group."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.racks: dict[Place, Rack] = {}
        self.all: list[kernel.Shelf] = []
        self.chunks: dict[tuple[str, str], int] = {}
        """For each offload medium and owner, the tokens that the engine loads from it at a time. 0 if unknown."""
        self.version = 0

    def __len__(self) -> int:
        return sum(map(len, self.all))

    def mark_changed(self) -> None:
        """Due after any change to what queries must know of this publisher, but for its blocks."""
        self._tables.version += 1
        self.version = self._tables.version

    def for_store(self, store: Store, layout: Layout) -> kernel.Shelf | Fault:
        """The shelf that takes `store`, or why there is none."""
        group = layout.groups.get(store.place.group)
        size = store.block_size or (group.block_size if group else layout.unit)
        if group and group.recurrent:
            size = layout.unit  # A state stands for the point where it was taken, whatever the block's size.
        if store.place.medium == GPU and (group is None or not (group.recurrent or size == group.block_size)):
            return Fault.LIMIT if len(layout.groups) == MAX_GROUPS else Fault.ODD_SHAPE
        if (rack := self.racks.get(store.place)) is None:
            if len(self.racks) == MAX_SHELVES:
                return Fault.LIMIT
            if size % layout.unit:
                return Fault.ODD_SHAPE
            rack = self.open(store.place, size, layout.unit)
        if rack.block_size != size:
            return Fault.ODD_SHAPE
        if store.place.medium != GPU:
            self._learn_chunk(store, group, size)
        return rack.shelf

    def may_outlive_a_clear(self, all_listed: bool) -> bool:
        """A clear does not say whether offload tiers went too. Only SGLang's host memory always does."""
        media = [place.medium for place, rack in self.racks.items() if len(rack.shelf)]
        media += [] if all_listed else [medium for medium, _ in self.chunks]
        return any(medium not in (GPU, "cpu_pinned") for medium in media)

    def open(self, place: Place, block_size: int, unit: int) -> Rack:
        rack = self.racks[place] = Rack(self._tables.open_shelf(block_size // unit), block_size, block_size // unit)
        self.all.append(rack.shelf)
        self.mark_changed()
        return rack

    def close(self, place: Place) -> None:
        self.racks.pop(place).shelf.retire()
        self.all = [rack.shelf for rack in self.racks.values()]
        self.mark_changed()

    def close_all(self) -> None:
        for place in list(self.racks):
            self.close(place)

    def _learn_chunk(self, store: Store, group: Group | None, size: int) -> None:
        """vLLM describes one whole chunk in each store. A placeholder, or a page of SGLang's, stands alone."""
        tier = store.place[:2]
        if (group and not group.needs_all) or (tier not in self.chunks and len(self.chunks) == MAX_SHELVES):
            return
        listed = len(store.hashes) // 8 // store.merged if store.tokens and tier[0] not in SGLANG_MEDIA else 1
        chunk = math.gcd(self.chunks.get(tier, 0), size * listed if store.block_size else 0)
        if chunk != self.chunks.get(tier):
            self.chunks[tier] = chunk
            self.mark_changed()
