"""Every publisher's stream: opens the sockets, and joins them to the index."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Coroutine, Iterator
from typing import Self

import zmq
from prometheus_client import CollectorRegistry

from warmpod_indexer.index import Index
from warmpod_indexer.pods import PodSpec, ServedModels
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.streams.central import CentralPort
from warmpod_indexer.streams.checkpoints import Checkpoints
from warmpod_indexer.streams.healing import RoutedPrompts
from warmpod_indexer.streams.link import Fetches, Link, set_models
from warmpod_indexer.streams.metrics import StreamMetrics
from warmpod_indexer.streams.roster import Refusal, Roster
from warmpod_indexer.streams.settings import StreamSettings
from warmpod_indexer.streams.snapshot import Snapshot, SnapshotError
from warmpod_indexer.streams.sockets import Curve, Sockets
from warmpod_indexer.streams.stream import Stream
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)

_TICK_SECONDS = 0.25
_TICKS_PER_TURN = 256
_PROBE_SECONDS = 2.0
_PROBES_PER_SECOND = 50
_FORGET_SECONDS = 60.0
_CONNECT_SECONDS = 0.5
"""Pods that connect do not say so. They try several times within this."""
_LAST_SAVE_SECONDS = 3.0


class Streams:
    """An async context manager. Its methods return at once, and may be called only inside it."""

    def __init__(self, settings: StreamSettings, index: Index, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._index = index
        self._roster = Roster()
        self._links: dict[str, dict[int, Link]] = {}
        self._publishers = 0
        self._ports: list[CentralPort] = []
        self._routed = RoutedPrompts()
        self._unheard_since: dict[str, float] = {}
        self._loading: dict[Link, asyncio.Task[None]] = {}
        self._metrics = StreamMetrics(registry, self._streams)
        self._curve = Curve(settings.curve_key_file) if settings.curve_key_file else None
        self._checkpoints = Checkpoints(settings, registry) if settings.redis else None

    async def __aenter__(self) -> Self:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            self._sockets = Sockets(settings.max_event_bytes, self._curve)
            self._fetches = Fetches(self._sockets)
            stack.push_async_callback(self._sockets.close)
            stack.callback(self._close_links)
            for rank in range(settings.ranks) if settings.events else ():
                assert settings.events is not None
                port = CentralPort(self._sockets, settings.events, rank, self._link_for, self._metrics.refuse)
                stack.callback(port.close)
                self._ports.append(port)
            stack.callback(_start(self._keep_ticking()).cancel)
            stack.callback(_start(self._keep_tidying()).cancel)
            if self._checkpoints:
                stack.push_async_callback(self._save_and_close, self._checkpoints)
                stack.callback(_start(self._checkpoints.keep_saving(self._streams)).cancel)
            self._exit, self._bound_at = stack.pop_all(), time.monotonic()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit.aclose()

    def add_pod(self, spec: PodSpec) -> None:
        if self._roster.specs.get(spec.id) == spec:
            return
        if spec.id in self._roster.specs:
            self.remove_pod(spec.id)
        self._roster.add(spec)
        # It may have been heard of first, under its id or only its IP.
        heard = [link for name in self._roster.names_of(spec) for link in self._links.get(name, {}).values()]
        carried = {link.stream.mirror.cache.rank: (link, link.stream.hand_over()) for link in heard if not spec.events}
        for link in heard:
            self._close(link)
        for rank in sorted({*range(spec.ranks), *carried}):
            if (opened := self._open(spec.id, rank)) and rank in carried:
                self._carry_on(opened, *carried[rank])
        self._forget_routes()

    def remove_pod(self, pod: str) -> None:
        self._roster.remove(pod, time.monotonic())
        for link in list(self._links.get(pod, {}).values()):
            self._close(link)
        self._index.remove(pod)
        self._forget_routes()

    def set_models(self, pod: str, models: ServedModels) -> None:
        set_models(self._index, pod, models, self._links.get(pod, {}).values())

    def set_healthy(self, pod: str, healthy: bool) -> None:
        for link in self._links.get(pod, {}).values():
            link.set_engine_up(healthy)

    def suspect(self, pod: str, started_at: float | None = None) -> None:
        """The pod has just failed a health check, or is a new process, which started at `started_at` (Unix time)."""
        for link in self._links.get(pod, {}).values():
            link.stream.suspect(time.monotonic(), started_at)
            link.follow_up()

    def note_routed(self, pod: str, rank: int, prompt: Prompt) -> None:
        link = self._links.get(pod, {}).get(rank)
        if link and (link.inlet or self._ports):
            link.stream.note_routed(prompt, time.monotonic())

    def note_outcome(self, pod: str, rank: int, predicted: int, reported: int) -> None:
        if link := self._links.get(pod, {}).get(rank):
            link.stream.note_outcome(predicted, reported)

    def ready(self) -> bool:
        """Whether every dialled pod has been reached, and every stream has caught up as far as it can."""
        awaits_pods = self._ports and any(spec.events is None for spec in self._roster.specs.values())
        if awaits_pods and time.monotonic() - self._bound_at < _CONNECT_SECONDS:
            return False
        return not self._loading and all(link.caught_up for link in self._each_link())

    def _each_link(self) -> Iterator[Link]:
        return (link for ranks in self._links.values() for link in ranks.values())

    def _streams(self) -> Iterator[Stream]:
        return (link.stream for link in self._each_link())

    def _forget_routes(self) -> None:
        for port in self._ports:
            port.forget_routes()

    def _link_for(self, topic: bytes, rank: int) -> Link | None:
        pod = self._roster.pod_of(topic, time.monotonic())
        if isinstance(pod, Refusal):
            self._metrics.refuse(pod)
            log.warning(f"Ignored events with the topic %r: {pod.value}", topic[:200])
            return None
        return self._links.get(pod, {}).get(rank) or self._open(pod, rank)

    def _open(self, pod: str, rank: int) -> Link | None:
        if self._publishers >= self._settings.max_publishers:
            self._metrics.refuse(Refusal.PUBLISHER_LIMIT)
            log.warning(f"Ignored the events of %r: {Refusal.PUBLISHER_LIMIT.value}", pod)
            return None
        spec = self._roster.specs.get(pod)
        replay = spec.replay.for_rank(rank) if spec and spec.replay else None
        cache, now = self._index.add(pod, rank), time.monotonic()
        stream = Stream(cache, self._metrics.tally, now, has_replay=replay is not None, routed=self._routed)
        link = self._links.setdefault(pod, {})[rank] = Link(stream, self._fetches, replay)
        self._publishers += 1
        if spec and spec.events:
            try:
                link.dial(spec.events.for_rank(rank), self._metrics.refuse)
            except zmq.ZMQError as error:
                log.warning("Cannot dial %s for the events of %s: %s", spec.events, stream, error)
        if spec and self._checkpoints:
            self._loading[link] = _start(self._load_checkpoint(self._checkpoints, link))
        link.follow_up()
        return link

    def _close(self, link: Link) -> None:
        cache = link.stream.mirror.cache
        if loading := self._loading.pop(link, None):
            loading.cancel()
        for port in self._ports:
            port.release(link)
        link.close()
        self._index.remove(cache.pod, cache.rank)
        link.stream.mirror.drop()  # Or a round of checkpoints under way would save the emptied cache as exact.
        self._publishers -= 1
        del self._links[cache.pod][cache.rank]
        if not self._links[cache.pod]:
            del self._links[cache.pod]

    def _close_links(self) -> None:
        for link in list(self._each_link()):
            self._close(link)

    def _carry_on(self, link: Link, old: Link, blocks: Snapshot | None) -> None:
        with contextlib.suppress(SnapshotError):
            link.stream.take_over(old.stream.topic, blocks, time.monotonic())
        for port in self._ports:
            port.hand_over(old, link)
        link.follow_up()

    async def _load_checkpoint(self, checkpoints: Checkpoints, link: Link) -> None:
        await checkpoints.load(link.stream)
        del self._loading[link]
        link.follow_up()

    async def _save_and_close(self, checkpoints: Checkpoints) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVE_SECONDS):
                await checkpoints.save_all(self._streams())
        await checkpoints.close()

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            probe_interval = max(_PROBE_SECONDS, self._publishers / _PROBES_PER_SECOND)
            for count, link in enumerate(list(self._each_link()), 1):
                link.tick(probe_interval)
                if count % _TICKS_PER_TURN == 0:
                    await asyncio.sleep(0)
            self._routed.expire(time.monotonic())
            self._forget_the_unheard(time.monotonic())

    async def _keep_tidying(self) -> None:
        while True:
            more = self._index.tidy()
            await asyncio.sleep(0 if more else _TICK_SECONDS)

    def _forget_the_unheard(self, now: float) -> None:
        """Nothing but its connection tells that a pod known only from a topic still exists."""
        self._unheard_since = {
            pod: self._unheard_since.get(pod, now)
            for pod in self._links.keys() - self._roster.specs.keys()
            if all(link.connection is None for link in self._links[pod].values())
        }
        for pod, since in self._unheard_since.items():
            if now - since > _FORGET_SECONDS:
                self.remove_pod(pod)


def _start(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    task.add_done_callback(_report_failure)
    return task


def _report_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logging.getLogger(__name__).error("Event intake failed", exc_info=error)
