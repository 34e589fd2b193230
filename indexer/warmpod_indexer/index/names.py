"""The model names that reach one publisher's cache, and the root of each one's keys."""

from warmpod_indexer.keys import root_key
from warmpod_indexer.pods import ServedModels

MAX_ADAPTERS = 16384


class ModelNames:
    def __init__(self, model: str | None, served: ServedModels | None) -> None:
        self.model = model
        """The base model that the publisher's topic names."""
        self.served = served
        self.base: str | None = None
        """The name that the stored keys are rooted in. It cannot change while there are blocks."""
        self.adapter_ids: dict[str, int | None] = {}
        """The adapters seen in events, the most recent last."""
        self.first_roots: dict[str, str] = {}
        """Each adapter's first known path. Loaded from another path, an adapter gets other keys, as in the engine."""
        self._reloaded: set[str] = set()
        self._root_keys: dict[str | None, int] = {}
        self.start_over()

    @property
    def adapters(self) -> list[str]:
        return list(self.served.adapters if self.served else self.adapter_ids)

    @property
    def base_names(self) -> tuple[str, ...]:
        names = self.served.names if self.served else ()
        return names if self.model is None or self.model in names else (*names, self.model)

    def resolve(self, model: str) -> tuple[bool, str | None]:
        """Whether the pod serves `model`, and the adapter that this means."""
        if model in self.base_names:
            return True, None
        adapters = self.served.adapters if self.served else self.adapter_ids
        # A caller of the scoring API may name an adapter as `<base>:<adapter>`.
        for name in (model, *(model.removeprefix(f"{base}:") for base in self.base_names)):
            if name in adapters:
                return True, name
        return False, None

    def root(self, adapter: str | None) -> int:
        if adapter not in self._root_keys:
            if len(self._root_keys) >= MAX_ADAPTERS:
                self._root_keys.clear()
            self._root_keys[adapter] = root_key(self.base or "", adapter, self._revision(adapter))
        return self._root_keys[adapter]

    def fix_base(self) -> None:
        self.base = next(iter(self.base_names), "")
        self._root_keys.clear()

    def start_over(self) -> None:
        """With no blocks left, nothing ties the keys to earlier names and paths."""
        self.base, self.first_roots = None, {}
        self._reloaded.clear()
        self.set_served(self.served)

    def restore(self, base: str | None, adapter_ids: dict[str, int | None], first_roots: dict[str, str]) -> None:
        self.base, self.adapter_ids = base, adapter_ids
        self.first_roots |= first_roots
        self._root_keys.clear()

    def saw_adapter(self, name: str, adapter_id: int | None) -> bool:
        """Tells whether the name is new."""
        new = name not in self.adapter_ids
        if self.adapter_ids.pop(name, adapter_id) != adapter_id:
            self._reloaded.add(name)
        self.adapter_ids[name] = adapter_id
        if len(self.adapter_ids) > MAX_ADAPTERS:
            oldest = next(iter(self.adapter_ids))
            del self.adapter_ids[oldest]
            self._reloaded.discard(oldest)
        return new

    def set_served(self, served: ServedModels | None) -> bool:
        """Returns whether an adapter was reloaded from a new path, and stored blocks under its old keys meanwhile."""
        before = {name: self._revision(name) for name in self._reloaded}
        self.served = served
        for name, path in served.adapters.items() if served else ():
            if path is not None and len(self.first_roots) < MAX_ADAPTERS:
                self.first_roots.setdefault(name, path)
        self._root_keys.clear()
        self._reloaded = {name for name in self._reloaded if not served or name not in served.adapters}
        return any(revision != self._revision(name) for name, revision in before.items())

    def _revision(self, adapter: str | None) -> str:
        if adapter is None or self.served is None or (path := self.served.adapters.get(adapter)) is None:
            return ""
        return "" if path == self.first_roots.get(adapter) else path
