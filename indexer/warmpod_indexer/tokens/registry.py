"""The tokenizer registry: which tokenizer each model needs, and loading it off the event loop."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Collection, Iterable

from warmpod_indexer.pods import ServedModels
from warmpod_indexer.tokens.demo import DEMO_MODEL
from warmpod_indexer.tokens.loading import TokenizerUnavailable, is_path, load_tokenizer
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.rules import DEFAULT_RULES, RenderingRules
from warmpod_indexer.tokens.settings import TokenizerChoice

log = logging.getLogger(__name__)

ENGINE = "engine"
_RETRY_SECONDS = 300.0

Sources = tuple[str, ...]
"""Where to look for a tokenizer, in order."""


def _load_first(sources: Sources, rebuild: bool) -> ModelTokenizer:
    """Blocks. Raises the first source's `TokenizerUnavailable` if none loads."""
    errors = []
    for source in sources:
        try:
            return load_tokenizer(source, rebuild)
        except TokenizerUnavailable as error:
            errors.append(error)
    raise errors[0]


class TokenizerLoad:
    """Loads a tokenizer in a thread. A load that failed is tried again every few minutes."""

    def __init__(self, sources: Sources, rebuild: bool) -> None:
        self.tokenizer: ModelTokenizer | None = None
        self.problem: str | None = None
        self._sources = sources
        self._rebuild = rebuild
        self._start()

    async def wait(self, patience: float) -> ModelTokenizer | None:
        """Waits until at most `patience` seconds after the load began."""
        if self._done.is_set():
            if self.tokenizer is None and time.monotonic() - self._began > _RETRY_SECONDS:
                self._start()
                self._began -= patience  # Nobody waits for a second try.
        elif (left := self._began + patience - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._done.wait(), left)
        return self.tokenizer

    def _start(self) -> None:
        self._began, self._done = time.monotonic(), asyncio.Event()
        # A daemon, since a Hub that hangs must not keep the process from ending.
        threading.Thread(target=self._run, args=(asyncio.get_running_loop(),), name="tokenizer", daemon=True).start()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            self.tokenizer = _load_first(self._sources, self._rebuild)
            log.info("loaded the tokenizer of %s", self._sources[0])
        except TokenizerUnavailable as error:
            self.problem = str(error)
            log.warning("%s. The engines are asked instead; --tokenizer MODEL=NAME_OR_DIR names another.", error)
        finally:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._done.set)


class TokenizerRegistry:
    def __init__(self, choices: Iterable[TokenizerChoice]) -> None:
        self._chosen = {choice.model: choice.source for choice in choices}
        self._loads: dict[tuple[Sources, bool], TokenizerLoad] = {}

    def sources(self, model: str, served: ServedModels | None, rules: RenderingRules = DEFAULT_RULES) -> Sources:
        """Only what configuration or a pod names: `model` comes from a request, and is never itself a source."""
        for name in (model, *(served.names if served else ())):
            if name in self._chosen:
                return () if self._chosen[name] == ENGINE else (self._chosen[name],)
        if served is None:
            return (DEMO_MODEL,) if model == DEMO_MODEL else ()
        if not rules.uses_hub_tokenizer:
            return ()
        # A pod that loaded a folder of its own often serves it under its name on the Hub.
        hub_names = (name for name in served.names if "/" in name and not is_path(name))
        return tuple(dict.fromkeys((served.root or served.names[0], *hub_names)))

    def load(self, sources: Sources, rules: RenderingRules) -> TokenizerLoad | None:
        """Starts the load, unless it has been started. None without sources."""
        key = sources, rules.rebuilds_tokenizer
        if sources and key not in self._loads:
            self._loads[key] = TokenizerLoad(*key)
        return self._loads.get(key)

    def keep_only(self, wanted: Collection[Sources]) -> None:
        """Drops every other tokenizer that the configuration does not name."""
        kept = {*wanted, *((source,) for source in self._chosen.values())}
        self._loads = {key: load for key, load in self._loads.items() if key[0] in kept}
