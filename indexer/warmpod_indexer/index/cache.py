"""The mirror of one publisher's cache: one data-parallel rank of one pod."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from warmpod_indexer.engines import Engine
from warmpod_indexer.index.adoption import Adoptions, FindPrefix
from warmpod_indexer.index.dump import Dump, DumpedTable, DumpError, decode_dump
from warmpod_indexer.index.events import GPU, Clear, Event, Removal, Store, decode_batch
from warmpod_indexer.index.faults import HARMLESS, Fault
from warmpod_indexer.index.layout import Layout
from warmpod_indexer.index.names import ModelNames
from warmpod_indexer.index.resolver import KeyResolver, has_gaps
from warmpod_indexer.index.slices import SLICE_BYTES, slices
from warmpod_indexer.index.tables import CacheTables, SharedTables, SizedTable
from warmpod_indexer.keys import block_keys, every, prompt_labels
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodState
from warmpod_proto.kv.framing import Payload
from warmpod_proto.runtime.logs import ThrottledLog

_log = ThrottledLog(__name__)
_WARNINGS = {fault: f"%s rank %d: {fault.explanation} ({fault})" for fault in Fault}


class Applied(msgspec.Struct, gc=False):
    """What came of one batch."""

    timestamp: float | None
    """The engine's clock. None if the batch could not be decoded."""
    faults: list[Fault] = []
    """Already counted and logged."""
    cleared: bool = False
    """The engine emptied its cache, so whatever was missed before no longer matters."""


class PodCache:
    def __init__(self, pod: str, rank: int, names: ModelNames, shared: SharedTables) -> None:
        self.pod = pod
        self.rank = rank
        self.seq: int | None = None
        """The last batch applied. Whoever follows the stream sets it."""
        self.stream_state = PodState.ESTIMATED
        """What is known of the stream. `state` also allows for the events that could not be used."""
        self.complete = True
        """Whether every store since the blocks were dropped is listed."""
        self.names = names
        self.layout = Layout()
        self.tables = CacheTables(shared)
        self._shared = shared
        self._understood = True
        self._removed = False
        self._adoptions = Adoptions(self.tables)

    @property
    def state(self) -> PodState:
        state = self.stream_state
        if self.tables.engine.unannounced_state and state is not PodState.RECOVERING:
            return PodState.ESTIMATED  # Its scores are upper bounds, and `partial` promises lower ones.
        return state if (self.complete and self._understood) or state is not PodState.EXACT else PodState.PARTIAL

    @state.setter
    def state(self, state: PodState) -> None:
        self.stream_state = state

    @property
    def engine(self) -> Engine:
        return self.tables.engine

    @engine.setter
    def engine(self, engine: Engine) -> None:
        self.tables.engine = engine
        self.tables.mark_changed()

    @property
    def model(self) -> str | None:
        """The base model that the topic names. Setting another one drops the blocks."""
        return self.names.model

    @model.setter
    def model(self, model: str | None) -> None:
        if model == self.names.model:
            return
        if model and self.names.model and model not in self.names.base_names:
            self._change_model()
        self.names.model = model
        self.tables.mark_changed()

    @property
    def blocks(self) -> int:
        return len(self.tables)

    @property
    def block_size(self) -> int | None:
        """A hit on the GPU is a multiple of this."""
        return self.layout.alignment if self.layout.unit else None

    def set_models(self, models: ServedModels | None) -> None:
        before = self.names.served
        # Blocks that were stored under one of the new names are already the new model's.
        if before and models and not {*before.names, self.names.base} & {*models.names}:
            self._change_model()
            self.names.model = None
        if self.names.set_served(models):
            self.complete = False
        self.tables.mark_changed()

    def apply(self, payload: Payload, find_prefix: FindPrefix | None = None) -> Applied:
        """Applies one batch, whatever its bytes are. An event that cannot be used costs only itself."""
        timestamp, events = decode_batch(payload, self.engine)
        applied = Applied(timestamp)
        if self._removed:
            return applied
        start = 0
        for end, event in enumerate(events):
            if isinstance(event, Clear):
                self._apply(events[start:end], applied)
                survivors = self.tables.may_outlive_a_clear(all_listed=self.state is PodState.EXACT)
                self.drop_blocks()
                self.complete, applied.cleared, start = not survivors, True, end + 1
        self._apply(events[start:], applied)
        for store in list(self._adoptions.unplaced):
            # Checked one by one, since each adoption may place the stores after it.
            orphan = self._adoptions.is_orphan(store, self.layout)
            if orphan and find_prefix and (found := find_prefix(store.token_ids, store.block_size, store.adapter)):
                self._adopt(store, *found)
        self._adoptions.unplaced.clear()
        return applied

    def apply_in_slices(self, payload: Payload, find_prefix: FindPrefix | None = None) -> Iterator[Applied]:
        """Like `apply`, with a short part of the work in each step."""
        for part in slices(payload):
            applied = self.apply(part, find_prefix) if isinstance(part, bytes) else Applied(None)
            if isinstance(part, Fault):
                self._apply([part], applied)
            yield applied

    def drop_blocks(self) -> None:
        """Forgets every block, and keeps what was learned of groups, block sizes and chunks."""
        self.tables.close_all()
        self.names.start_over()
        self.layout.missed = dict.fromkeys(self.layout.groups, 0) | self.layout.missed
        self._adoptions, self.complete = Adoptions(self.tables), True
        self.tables.mark_changed()

    def close(self) -> None:
        """Drops the blocks for good. Batches that were still queued are ignored."""
        self.drop_blocks()
        self._removed = True

    def dump(self) -> bytes:
        """Keys, engine hashes, copy counts, tiers and group shapes. `seq` and the stream's state are not included."""
        by_place, names = self.tables.by_place.items(), self.names
        tables = [
            DumpedTable(place, sized.block_size, *(memoryview(words) for words in sized.blocks.dump()))
            for place, sized in by_place
        ]
        chunks = [(medium, owner, chunk) for (medium, owner), chunk in self.tables.chunks.items()]
        inferred = [(place, parent, keys) for (place, parent), keys in self._adoptions.chains.items()]
        roots = names.base, names.adapter_ids, names.first_roots
        return msgspec.msgpack.encode(Dump(1, self.complete, *roots, self.layout, chunks, tables, inferred))

    def load(self, data: bytes | memoryview) -> None:
        """Replaces the blocks with a dump's. Raises `DumpError`, and changes nothing, if it is unusable or too big."""
        for _ in self.start_loading(data):
            pass

    def start_loading(self, data: bytes | memoryview) -> Iterator[None]:
        """Like `load`, but each step of the result stores a part of the blocks."""
        dump = decode_dump(data)
        blocks = sum(len(table.keys) // 8 for table in dump.tables)
        if not self._shared.has_room(blocks - self.blocks):
            raise DumpError(f"its {blocks} blocks would pass the index's limit of {self._shared.max_blocks}")
        if self._removed:
            return iter(())
        first_roots = self.names.first_roots | dump.first_roots
        self.drop_blocks()
        self.names.restore(dump.base, dump.adapter_ids, first_roots)
        self.layout, self._understood, self.complete = dump.layout, dump.layout.understood, dump.complete
        self.tables.chunks = {(medium, owner): chunk for medium, owner, chunk in dump.chunks}
        self._adoptions.chains = {(place, parent): keys for place, parent, keys in dump.inferred}
        opened = [self.tables.open(dumped.place, dumped.block_size, dump.layout.unit) for dumped in dump.tables]
        return self._fill(zip(opened, dump.tables, strict=True))

    def _fill(self, tables: Iterable[tuple[SizedTable, DumpedTable]]) -> Iterator[None]:
        for sized, dumped in tables:
            for start in range(0, len(dumped.keys), SLICE_BYTES):
                if self.tables.by_place.get(dumped.place) is not sized:  # The pod's model has changed meanwhile.
                    return
                part = slice(start, start + SLICE_BYTES)
                sized.blocks.store(dumped.hashes[part], dumped.keys[part], dumped.copies[part])
                yield

    def _change_model(self) -> None:
        complete = self.complete and not self.blocks
        self.drop_blocks()
        self.layout, self._understood, self.complete = Layout(), True, complete
        self.tables.chunks.clear()
        self.names.adapter_ids.clear()

    def _apply(self, events: list[Event], applied: Applied) -> None:
        described = [event for event in events if isinstance(event, Store) and event.tokens]
        if described:
            self._learn(described)
        faults = self._store_and_remove(events)
        for fault in faults:
            self._shared.faults[fault] += 1
            self.complete = self.complete and fault in HARMLESS
            _log.warning(_WARNINGS[fault], self.pod, self.rank)
        applied.faults += faults

    def _learn(self, stores: list[Store]) -> None:
        if self.layout.missed or not all(map(self.layout.describes, stores)):
            before, self.layout = self.layout, self.layout.learn(stores, empty=not self.blocks)
            if before.key_shape != self.layout.key_shape or before.groups != self.layout.groups:
                self._refit_tables(before)
        if self.names.base is None:
            self.names.fix_base()
            self.tables.mark_changed()
        for store in stores:
            if store.adapter is not None and self.names.saw_adapter(store.adapter, store.adapter_id):
                self.tables.mark_changed()

    def _refit_tables(self, before: Layout) -> None:
        """Closes the tables whose keys or block size belong to the layout `before`."""
        rekeyed = before.key_shape != self.layout.key_shape
        for place, sized in list(self.tables.by_place.items()):
            group, was = self.layout.groups.get(place.group), before.groups.get(place.group)
            if rekeyed or (was and group != was):
                if len(sized.blocks) and (rekeyed or not self.layout.is_idle_entry(place.group, sized.block_size)):
                    self.complete = False
                self.tables.close(place)
        self._adoptions.forget_closed_tables()
        self._understood = self.layout.understood
        self.tables.mark_changed()

    def _store_and_remove(self, events: Sequence[Event]) -> list[Fault]:
        stores = [event for event in events if isinstance(event, Store)]
        faults: list[Fault] = []
        placed: Iterator[bytes] = iter(())
        if stores and self.layout.unit:
            exact = self.complete and self.stream_state is PodState.EXACT
            resolver = KeyResolver(self.layout, self.tables, self.names.root, exact)
            placed = iter(resolver.place(stores))
            self.complete = self.complete and not resolver.guessed
        for event in events:
            if isinstance(event, Store):
                fault = self._store(event, next(placed, None))
            elif isinstance(event, Removal):
                fault = self._remove(event)
            else:
                fault = event if isinstance(event, Fault) else None
            if fault:
                faults.append(fault)
        return faults

    def _store(self, store: Store, keys: bytes | None) -> Fault | None:
        if not store.hashes:
            return None
        if keys is None:
            return Fault.UNKNOWN_HASH
        table = self.tables.for_store(store, self.layout)
        if isinstance(table, Fault):
            idle = store.place.medium == GPU and self.layout.is_idle_entry(store.place.group, store.block_size)
            return None if idle else table
        if not self._shared.has_room(len(keys) // 8):
            return Fault.LIMIT
        table.store(store.hashes, keys)
        if not has_gaps(keys):
            return None
        if not any(keys):
            self._adoptions.hold(store)
        if store.dense and (store.lookahead != self.layout.lookahead or store.block_size % self.layout.unit):
            return Fault.ODD_SHAPE
        return Fault.UNKNOWN_PARENT if store.dense and store.parent is not None else Fault.UNKNOWN_HASH

    def _remove(self, removal: Removal) -> Fault | None:
        if self._adoptions.chains or self._adoptions.unplaced:
            self._adoptions.before_removal(removal)
        sized = self.tables.by_place.get(removal.place)
        missing = sized.blocks.remove(removal.hashes) if sized is not None else len(removal.hashes)
        return Fault.UNKNOWN_REMOVAL if missing else None

    def _adopt(self, orphan: Store, prompt: Prompt, offset: int) -> None:
        """Lists the blocks of `prompt` before token `offset`, and then the stores that were waiting for them."""
        unit, end, blocks = self.layout.unit, offset + orphan.lookahead, offset // orphan.block_size
        if orphan.parent is None or self.names.resolve(prompt.model) != (True, orphan.adapter):
            return
        if blocks < 1 or offset % orphan.block_size or end > len(prompt.tokens) or not self._shared.has_room(blocks):
            return
        root = self.names.root(orphan.adapter)
        links = block_keys(root, prompt.tokens[:end], prompt_labels(prompt), unit, orphan.lookahead)
        self._adoptions.adopt(orphan.place, orphan.parent, every(links, orphan.block_size // unit))
        waiting, self._adoptions.unplaced = self._adoptions.unplaced, []
        self._store_and_remove(waiting)
