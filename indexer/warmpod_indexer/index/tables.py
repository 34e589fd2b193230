"""Where blocks are kept: a block table for each publisher, tier and group, and the key tables that all share."""

import math
from collections import Counter
from typing import NamedTuple

from warmpod_indexer import kernel
from warmpod_indexer.engines import Engine
from warmpod_indexer.index.events import GPU, Place, Store
from warmpod_indexer.index.faults import Fault
from warmpod_indexer.index.layout import MAX_GROUPS, Group, Layout

MAX_TABLES = 4 * MAX_GROUPS
_PURGED_BLOCKS_PER_SLICE = 10_000


class SharedTables:
    """What the caches of one index share."""

    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self.faults: Counter[Fault] = Counter()
        self.version = 0
        """Rises whenever cached query plans become invalid."""
        self.by_stride: dict[int, kernel.KeyTable] = {}
        """Blocks that span several links of a chain get a key table of their own, where they form unbroken runs."""

    @property
    def blocks(self) -> int:
        return sum([table.blocks for table in self.by_stride.values()])

    def has_room(self, blocks: int) -> bool:
        return self.blocks + blocks <= self.max_blocks

    def open_table(self, stride: int) -> kernel.BlockTable:
        if stride not in self.by_stride:
            self.by_stride[stride] = kernel.KeyTable()
        return kernel.BlockTable(self.by_stride[stride])

    def tidy(self) -> bool:
        return any(table.tidy(_PURGED_BLOCKS_PER_SLICE) for table in self.by_stride.values())


class SizedTable(NamedTuple):
    """A block table, and the size of its blocks in tokens and in links of a key chain."""

    blocks: kernel.BlockTable
    block_size: int
    stride: int


class CacheTables:
    """One publisher's blocks, by medium, owner and group."""

    def __init__(self, shared: SharedTables) -> None:
        self._shared = shared
        self.engine = Engine()
        self.by_place: dict[Place, SizedTable] = {}
        self.all: list[kernel.BlockTable] = []
        self.chunks: dict[tuple[str, str], int] = {}
        """For each offload medium and owner, the tokens that the engine loads from it at a time. 0 if unknown."""
        self.version = 0

    def __len__(self) -> int:
        return sum(map(len, self.all))

    def mark_changed(self) -> None:
        """Invalidates cached query plans. Call it when this publisher's tables, layout or model names change."""
        self._shared.version += 1
        self.version = self._shared.version

    def for_store(self, store: Store, layout: Layout) -> kernel.BlockTable | Fault:
        """The table that takes `store`, or why there is none."""
        group = layout.groups.get(store.place.group)
        size = store.block_size or (group.block_size if group else layout.unit)
        if group and group.recurrent:
            size = layout.unit  # A Mamba state belongs to one position, whatever the block's size.
        if store.place.medium == GPU and (group is None or not (group.recurrent or size == group.block_size)):
            return Fault.LIMIT if len(layout.groups) == MAX_GROUPS else Fault.ODD_SHAPE
        if (sized := self.by_place.get(store.place)) is None:
            if len(self.by_place) == MAX_TABLES:
                return Fault.LIMIT
            if size % layout.unit:
                return Fault.ODD_SHAPE
            sized = self.open(store.place, size, layout.unit)
        if sized.block_size != size:
            return Fault.ODD_SHAPE
        if store.place.medium != GPU:
            self._learn_chunk(store, group, size)
        return sized.blocks

    def may_outlive_a_clear(self, all_listed: bool) -> bool:
        """A clear does not say whether offload tiers went too."""
        media = [place.medium for place, sized in self.by_place.items() if len(sized.blocks)]
        media += [] if all_listed else [medium for medium, _ in self.chunks]
        return any(medium != GPU and not self.engine.is_emptied_by_clear(medium) for medium in media)

    def open(self, place: Place, block_size: int, unit: int) -> SizedTable:
        sized = self.by_place[place] = SizedTable(
            self._shared.open_table(block_size // unit), block_size, block_size // unit
        )
        self.all.append(sized.blocks)
        self.mark_changed()
        return sized

    def close(self, place: Place) -> None:
        self.by_place.pop(place).blocks.retire()
        self.all = [sized.blocks for sized in self.by_place.values()]
        self.mark_changed()

    def close_all(self) -> None:
        for place in list(self.by_place):
            self.close(place)

    def _learn_chunk(self, store: Store, group: Group | None, size: int) -> None:
        """A connector describes one whole chunk in each store. A placeholder, or a radix tree's page, stands alone."""
        tier = store.place[:2]
        if (group and not group.needs_all) or (tier not in self.chunks and len(self.chunks) == MAX_TABLES):
            return
        stands_alone = not store.tokens or self.engine.is_tree_tier(store.place.medium)
        listed = 1 if stands_alone else len(store.hashes) // 8 // store.merged
        chunk = math.gcd(self.chunks.get(tier, 0), size * listed if store.block_size else 0)
        if chunk != self.chunks.get(tier):
            self.chunks[tier] = chunk
            self.mark_changed()
