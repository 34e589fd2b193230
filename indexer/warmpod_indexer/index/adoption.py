"""Prefixes that no event announced, inferred from a store that continues a prompt just routed to the pod."""

from array import array
from collections.abc import Callable

from warmpod_indexer import kernel
from warmpod_indexer.index.events import GPU, Place, Removal, Store
from warmpod_indexer.index.layout import Layout
from warmpod_indexer.index.tables import CacheTables
from warmpod_indexer.keys import words
from warmpod_indexer.prompt import Prompt, TokenIds

FindPrefix = Callable[[TokenIds, int, str | None], tuple[Prompt, int] | None]
"""Given an orphaned store's tokens, block size and adapter: the prompt that it continues, and from which token."""

MAX_CHAINS = 16384
_MAX_UNPLACED = 256


class Adoptions:
    def __init__(self, tables: CacheTables) -> None:
        self._tables = tables
        self.unplaced: list[Store] = []
        """The current batch's stores that found no keys, and whose blocks it has not removed again."""
        self.chains: dict[tuple[Place, int], bytes] = {}
        """Inferred blocks, by the parent hash that they were inferred from. Their keys serve as their hashes."""

    def hold(self, store: Store) -> None:
        if len(self.unplaced) < _MAX_UNPLACED:
            self.unplaced.append(store)

    def is_orphan(self, store: Store, layout: Layout) -> bool:
        """Only in a full-attention GPU group does a store show that everything before it is cached."""
        group = layout.groups.get(store.place.group)
        return (
            store.place.medium == GPU
            and group is not None
            and group.full_attention
            and store.dense
            and store.lookahead == layout.lookahead
            and store.parent is not None
            and not kernel.key_of(self._tables.all, store.parent)
        )

    def adopt(self, place: Place, parent: int, keys: bytes) -> None:
        """Lists a prefix whose last block has the engine hash `parent`."""
        if len(self.chains) >= MAX_CHAINS:
            oldest = next(iter(self.chains))
            self._tables.by_place[oldest[0]].blocks.remove(self.chains.pop(oldest))
        self._tables.by_place[place].blocks.store(keys[:-8] + _pack(parent), keys)
        self.chains[place, parent] = keys[:-8]

    def before_removal(self, removal: Removal) -> None:
        gone = set(words(removal.hashes))
        self.unplaced = [
            store
            for store in self.unplaced
            if store.place != removal.place or (store.parent not in gone and gone.isdisjoint(words(store.hashes)))
        ]
        for parent in [engine_hash for engine_hash in gone if (removal.place, engine_hash) in self.chains]:
            table = self._tables.by_place[removal.place].blocks
            table.remove(self.chains.pop((removal.place, parent)))
            # Longer chains may run through the parent too.
            stand_in = _pack(kernel.key_of([table], parent))
            for _ in self.chains:
                if table.remove(stand_in):
                    break

    def forget_closed_tables(self) -> None:
        self.chains = {at: keys for at, keys in self.chains.items() if at[0] in self._tables.by_place}


def _pack(word: int) -> bytes:
    return array("Q", [word]).tobytes()
