"""Applies changed files to a running server. Each source reloads by itself, so a broken one holds up no other."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.watched_files import Contents, contents_of, is_cut_short, noting_reads

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0

_Settings = TypeVar("_Settings")
_Value = TypeVar("_Value")


class NewSettings(NamedTuple, Generic[_Settings]):
    settings: _Settings
    """Those of the start, with the options that reload as they are now."""
    needs_restart: Sequence[str]
    """The flags of the other options that have changed."""


@dataclass
class _Source:
    name: str
    read: Callable[[], Any]
    apply: Callable[[Any], object]
    applied: Contents
    tried: Contents
    polled: Contents
    problem: str | None = None
    reloaded_at: float = 0.0

    def has_settled_change(self) -> bool:
        """A change counts once two polls agree, so that a file is not read while it is being written."""
        before, self.polled = self.polled, contents_of(self.tried)
        return self.tried != self.polled == before

    def read_again(self) -> Any:
        with noting_reads() as self.tried:
            value = self.read()
        for path, content in self.tried.items():
            if is_cut_short(content, self.applied.get(path)):
                raise UsageError(f"{path} looks half-written. If it is whole, end it with a line break")
        return value


class Reloader(Generic[_Settings]):
    def __init__(self, settings: _Settings, read_settings: Callable[[], NewSettings[_Settings]] | None = None) -> None:
        self.settings = settings
        self.needs_restart: Sequence[str] = ()
        self._sources: list[_Source] = []
        self._listeners: list[Callable[[_Settings], object]] = []
        self._after_reload: list[Callable[[], object]] = []
        self._results = Counter({"applied": 0, "failed": 0})
        self._requested, self._reloading = asyncio.Event(), asyncio.Lock()
        if read_settings:
            self.follow("--config", read_settings, self._apply_settings)

    def follow(self, name: str, read: Callable[[], _Value], apply: Callable[[_Value], object]) -> None:
        """Calls `apply(read())` now, and whenever a file that `read` took through `watched_files` has changed.

        Later on `read` runs in a thread. If it raises `UsageError`, what was last applied stays.
        """
        with noting_reads() as contents:
            value = read()
        apply(value)
        if contents:
            self._sources.append(_Source(name, read, apply, contents, contents, contents))

    def subscribe(self, listener: Callable[[_Settings], object]) -> None:
        self._listeners.append(listener)

    def after_reload(self, listener: Callable[[], object]) -> None:
        """The listener is called whenever a source has been applied again."""
        self._after_reload.append(listener)

    def applied_files(self) -> Contents:
        """A file that two sources share has its newer content, since the other source may be broken."""
        sources = sorted(self._sources, key=lambda source: source.reloaded_at)
        return {path: content for source in sources for path, content in source.applied.items()}

    async def adopt(self, settings: _Settings) -> None:
        """For a process that follows another's reloads, once it has pinned that one's `applied_files`."""
        for source in self._sources:
            if contents_of(source.applied) != source.applied:
                with contextlib.suppress(UsageError):  # The other process reports what is wrong with a file.
                    source.apply(await asyncio.to_thread(source.read_again))
                    source.applied = source.tried
        if settings != self.settings:
            self._apply_settings(NewSettings(settings, ()))

    def problems(self) -> dict[str, str]:
        return {source.name: source.problem for source in self._sources if source.problem}

    def request(self) -> None:
        """Has everything read again at once. SIGHUP does this."""
        self._requested.set()

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._requested.wait()
            if self._requested.is_set():
                self._requested.clear()
                await self.reload()
            elif self._sources:
                await self.reload(
                    await asyncio.to_thread(lambda: list(filter(_Source.has_settled_change, self._sources)))
                )

    async def reload(self, sources: Sequence[_Source] | None = None) -> None:
        async with self._reloading:
            for source in self._sources if sources is None else sources:
                try:
                    value = await asyncio.to_thread(source.read_again)
                except Exception as error:
                    # Only our own messages are known to quote no secret.
                    source.problem = str(error) if isinstance(error, UsageError) else type(error).__name__
                    log.error("cannot reload %s, so its last good content stays: %s", source.name, source.problem)
                else:
                    source.apply(value)
                    source.applied, source.problem, source.reloaded_at = source.tried, None, time.monotonic()
                    log.info("reloaded %s", source.name)
                    for listener in self._after_reload:
                        listener()
                self._results["failed" if source.problem else "applied"] += 1

    def collect(self) -> Iterator[Metric]:
        reloads = CounterMetricFamily("warmpod_reloads", "Times that a source was read again.", labels=["result"])
        for result, count in self._results.items():
            reloads.add_metric([result], count)
        failed = GaugeMetricFamily("warmpod_reload_failed", "1 while a source's files are broken.", labels=["source"])
        for source in self._sources:
            failed.add_metric([source.name], source.problem is not None)
        restart = GaugeMetricFamily("warmpod_restart_needed", "1 for a change that is not applied.", labels=["option"])
        for flag in self.needs_restart:
            restart.add_metric([flag], 1)
        yield from (reloads, failed, restart)

    def _apply_settings(self, new: NewSettings[_Settings]) -> None:
        self.settings, self.needs_restart = new
        if self.needs_restart:
            log.warning("a restart is needed to apply the change to %s", ", ".join(self.needs_restart))
        for listener in self._listeners:
            listener(self.settings)
