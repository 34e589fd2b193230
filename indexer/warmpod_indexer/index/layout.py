"""The shape of one publisher's cache, as its stores reveal it."""

import math
from collections.abc import Sequence
from typing import Annotated

import msgspec

from warmpod_indexer.index.events import GPU, MAX_BLOCK_SIZE, MAX_LOOKAHEAD, Store

MAX_GROUPS = 256
_FULL_KINDS = frozenset({"full_attention", "mla_attention", "sink_full_attention"})
# Every prompt is announced in every group. A group that misses this many in a row was an earlier engine's.
_PROMPTS_UNTIL_STALE = 32

Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_SIZE)]


class Group(msgspec.Struct, frozen=True):
    """A KV cache group: layers that share a block size and a rule for hits."""

    block_size: Size
    kind: str | None = None
    window: Annotated[int, msgspec.Meta(ge=0)] | None = None

    @property
    def recurrent(self) -> bool:
        return self.kind == "mamba"

    @property
    def needs_all(self) -> bool:
        """Whether a hit needs every block before it. A group whose rule is unknown is held to this, the strictest."""
        return not self.recurrent and not self.window

    @property
    def full_attention(self) -> bool:
        return self.kind is None or self.kind in _FULL_KINDS

    def blocks_needed(self, block_size: int) -> int | None:
        """How many blocks must be cached right before the end of a hit. None for all of them."""
        if self.recurrent:
            return 1
        return max(1, -(-(self.window - 1) // block_size)) if self.window else None


class Layout(msgspec.Struct):
    unit: Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOCK_SIZE)] = 0
    """Tokens for each link of a key chain, 0 until known. Every block size is a multiple of it."""
    lookahead: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOOKAHEAD)] = 0
    groups: Annotated[dict[int, Group], msgspec.Meta(max_length=MAX_GROUPS)] = {}
    missed: dict[int, int] = {}
    """For each group not heard of since the blocks were dropped, the prompts that it has missed."""

    @property
    def key_shape(self) -> tuple[int, int]:
        """When this changes, all stored keys are invalid."""
        return self.unit, self.lookahead

    @property
    def has_partial_entries(self) -> bool:
        """With several groups, a prompt's tail may be announced with a size below its group's."""
        return len(self.groups) > 1

    def is_idle_entry(self, number: int, size: int) -> bool:
        """Whether a block of this size in that group is a partial entry. Only Mamba models can hit those."""
        group = self.groups.get(number)
        return (
            self.has_partial_entries
            and group is not None
            and size < group.block_size
            and not any(other.recurrent for other in self.groups.values())
        )

    @property
    def alignment(self) -> int:
        """A hit is a multiple of this. Mamba states can lie within a block, so they do not count."""
        return math.lcm(self.unit or 1, *(group.block_size for group in self.groups.values() if not group.recurrent))

    @property
    def understood(self) -> bool:
        """Whether each group's rule is known. vLLM 0.20 and 0.21 send no kinds, and none sends a local chunk's size."""
        return all(
            not group.needs_all or group.kind in _FULL_KINDS or (group.kind is None and len(self.groups) == 1)
            for group in self.groups.values()
        )

    def describes(self, store: Store) -> bool:
        """Whether there is nothing to learn from `store`."""
        if store.place.medium != GPU:
            return bool(self.unit)
        group = self.groups.get(store.place.group)
        return (
            group is not None
            and (group.block_size, group.kind, group.window) == (store.block_size, store.kind, store.window)
            and (self.lookahead == store.lookahead or not store.hashes)
        )

    def learn(self, stores: Sequence[Store], empty: bool) -> "Layout":
        """The layout after a batch's stores with tokens. While the cache is `empty`, they may overrule this one."""
        main = [store for store in stores if store.place.medium == GPU]
        anew = not self.unit or any(self._contradicts(store, empty) for store in main)
        layout = Layout() if anew else Layout(self.unit, self.lookahead, dict(self.groups), dict(self.missed))
        if anew:
            layout.unit = math.gcd(*(store.block_size for store in main or stores))
            layout.lookahead = max(store.lookahead for store in main or stores)
        for store in sorted(main, key=lambda store: -store.block_size):
            known = layout.groups.get(store.place.group)
            if store.block_size % layout.unit or (known is None and len(layout.groups) == MAX_GROUPS):
                continue
            if known is None or (known.block_size < store.block_size and layout.has_partial_entries):
                layout.groups[store.place.group] = Group(store.block_size, store.kind, store.window)
            layout.missed.pop(store.place.group, None)
        if any(store.parent is None for store in main):
            layout._forget_silent_groups()
        return layout

    def _contradicts(self, store: Store, empty: bool) -> bool:
        group = self.groups.get(store.place.group)
        if group is None:
            return store.block_size % self.unit != 0
        if not empty:
            return False
        partial_entry = self.has_partial_entries and len(store.hashes) == 8 and store.block_size < group.block_size
        return not partial_entry and not self.describes(store)

    def _forget_silent_groups(self) -> None:
        for number in list(self.missed):
            self.missed[number] += 1
            if self.missed[number] >= _PROMPTS_UNTIL_STALE:
                del self.missed[number]
                self.groups.pop(number, None)
