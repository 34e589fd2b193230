"""Finds the key of each block that a batch stores, before anything in the batch is applied.

So a store can refer to a block that the same batch removes, or announces only later.
"""

from array import array
from collections.abc import Callable, Sequence

from warmpod_indexer import kernel
from warmpod_indexer.index.events import GPU, Store
from warmpod_indexer.index.layout import Layout
from warmpod_indexer.index.tables import CacheTables
from warmpod_indexer.keys import block_keys, every, words

_MAX_PASSES = 8
_ZERO = bytes(8)


def has_gaps(keys: bytes) -> bool:
    return _ZERO in keys and 0 in words(keys)


class KeyResolver:
    def __init__(self, layout: Layout, tables: CacheTables, root: Callable[[str | None], int], exact: bool) -> None:
        self.guessed = False
        """Whether a block was placed at its most likely position, which no known hash confirms."""
        self._layout = layout
        self._tables, self._engine = tables.all, tables.engine
        self._root = root
        self._exact = exact
        self._chains: list[bytes] = []
        # Most batches never look into themselves, so their blocks go into the dict only on demand.
        self._placed: list[tuple[bytes, bytes]] = []
        self._batch_keys: dict[int, int] = {}

    def place(self, stores: Sequence[Store]) -> list[bytes]:
        """For each store, a key for each hash. Key 0 stands where none could be found."""
        keys = [b""] * len(stores)
        waiting = []
        for number, store in enumerate(stores):
            if store.place.medium == GPU and (found := self._from_tokens(store)):
                keys[number] = found
                self._placed.append((store.hashes, found))
            elif store.hashes:
                waiting.append(number)
        for _ in range(_MAX_PASSES):
            progress = False
            for number in waiting:
                found = self._indirectly(stores[number])
                if found != keys[number]:
                    keys[number], progress = found, True
                    self._placed.append((stores[number].hashes, found))
            # A child may precede its parent, so the next pass runs the other way.
            waiting = [number for number in reversed(waiting) if has_gaps(keys[number])]
            if not waiting or not progress:
                break
        return keys

    def _indirectly(self, store: Store) -> bytes:
        """A known hash comes first: offload stores leave out salts and adapters, and sparse ones positions."""
        known = self._from_hashes(store.hashes)
        if not has_gaps(known) or not store.tokens:
            return known
        if not store.dense:
            return self._around_anchors(store, array("Q", known))
        # A first block that is not known from the GPU may be a salted one whose store was missed.
        if store.parent is None and not self._exact and not self._engine.is_tree_tier(store.place.medium):
            return known
        computed = self._from_tokens(store)
        if not computed or any(key and key != other for key, other in zip(words(known), words(computed), strict=True)):
            return known
        return computed

    def _from_tokens(self, store: Store) -> bytes | None:
        links = self._chain(store) if store.dense else None
        return links and every(links, store.block_size // self._layout.unit)

    def _chain(self, store: Store) -> bytes | None:
        if store.block_size % self._layout.unit or store.lookahead != self._layout.lookahead:
            return None
        if store.parent is None:
            parent = self._root(store.adapter)
        elif not (parent := kernel.key_of(self._tables, store.parent) or self._in_batch().get(store.parent, 0)):
            return None
        self._chains.append(block_keys(parent, store.tokens, store.labels, self._layout.unit, store.lookahead))
        return self._chains[-1]

    def _from_hashes(self, hashes: bytes) -> bytes:
        keys = kernel.keys_of(self._tables, hashes)
        if not has_gaps(keys):
            return keys
        in_batch = self._in_batch()
        pairs = zip(words(hashes), words(keys), strict=True)
        return array("Q", [key or in_batch.get(engine_hash, 0) for engine_hash, key in pairs]).tobytes()

    def _in_batch(self) -> dict[int, int]:
        for hashes, keys in self._placed:
            self._batch_keys.update(zip(words(hashes), words(keys), strict=True))
        self._placed.clear()
        return self._batch_keys

    def _around_anchors(self, store: Store, keys: "array[int]") -> bytes:
        """Places a window's blocks that no full-attention group announces.

        A window keeps unbroken runs, each up to a boundary where a hit can end. A known hash there anchors its run.
        """
        group = self._layout.groups.get(store.place.group)
        if store.place.medium != GPU or group is None or group.needs_all or store.block_size != group.block_size:
            return keys.tobytes()
        stride, needed = group.block_size // self._layout.unit, group.blocks_needed(group.block_size) or 1
        joined = [other.block_size for other in self._layout.groups.values() if other.needs_all]
        if any(group.block_size % size == 0 for size in joined):
            return keys.tobytes()  # Every hash would be known, had no event been missed.
        own = self._chain(store)
        if own and not joined and not keys[-1] and store.merged == 1:
            # With nothing to join to, the last run is taken to end where the tokens do, as a prompt's does.
            keys[-1], self.guessed = words(own)[-1], True
            # A prompt that ends on a boundary keeps one block more.
            needed += len(keys) == needed + 1
        for anchor in [number for number in range(1, len(keys)) if keys[number] and not keys[number - 1]]:
            links, end = self._locate(keys[anchor])
            for back in range(1, min(anchor, needed - 1, end // stride) + 1):
                if keys[anchor - back]:
                    break
                keys[anchor - back] = links[end - back * stride]
        return keys.tobytes()

    def _locate(self, key: int) -> tuple["array[int]", int]:
        """A chain of this batch that has `key`, and its position there."""
        for packed in self._chains:
            if key in (links := array("Q", packed)):
                return links, links.index(key)
        return array("Q"), 0
