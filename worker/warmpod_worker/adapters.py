"""Which adapters a worker serves, and those that are on their way in or out."""

import asyncio
import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from warmpod_worker.backend import AdapterBuffer, AdapterError, AdapterSource, Backend
from warmpod_worker.engine.sequence import Adapter, Sequence

_LONGEST_NAME = 256
_MOST_ADAPTERS = 4096


class ServedAdapter(NamedTuple):
    adapter: Adapter
    root: str


class Adapters:
    def __init__(self, backend: Backend, base_names: Collection[str]) -> None:
        self.served: dict[str, ServedAdapter] = {}
        self._backend = backend
        self._base_names = base_names
        self._ids = itertools.count(1)
        self._loading: set[str] = set()
        self._draining: dict[str, tuple[Adapter, asyncio.Event]] = {}

    async def load(self, name: str, source: AdapterSource | None) -> None:
        self._check(name)
        self._loading.add(name)
        try:
            # Events name an adapter and not its weights, so the old blocks must be gone before new ones appear.
            if name in self._draining:
                await self._draining[name][1].wait()
            adapter = Adapter(name, next(self._ids))
            await self._backend.load_adapter(adapter, source)
        finally:
            self._loading.remove(name)
        root = source.label if isinstance(source, AdapterBuffer) else str(source or name)
        self.served[name] = ServedAdapter(adapter, root)

    def withdraw(self, name: str) -> None:
        """Refuses new requests for the adapter. It is freed once no sequence uses it."""
        if name not in self.served:
            raise AdapterError(f"the adapter {name[:_LONGEST_NAME]!r} is not loaded")
        self._draining[name] = (self.served.pop(name).adapter, asyncio.Event())

    def free_drained(self, sequences: Iterable[Sequence]) -> list[Adapter]:
        """Frees the withdrawn adapters that none of `sequences` uses, and returns them."""
        if not self._draining:
            return []
        in_use = {sequence.adapter for sequence in sequences}
        drained = [adapter for adapter, _ in self._draining.values() if adapter not in in_use]
        for adapter in drained:
            self._backend.unload_adapter(adapter)
            self._draining.pop(adapter.name)[1].set()
        return drained

    def _check(self, name: str) -> None:
        # vLLM's metric joins adapters' names with commas.
        if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable() or "," in name:
            raise AdapterError(f"an adapter's name has 1 to {_LONGEST_NAME} printable characters, and no comma")
        if name in self._base_names:
            raise AdapterError(f"{name!r} is the base model's name")
        if name in self.served or name in self._loading:
            raise AdapterError(f"the adapter {name!r} is already loaded; unload it first")
        if len(self.served) + len(self._loading) >= _MOST_ADAPTERS:
            raise AdapterError(f"a worker holds at most {_MOST_ADAPTERS} adapters")
