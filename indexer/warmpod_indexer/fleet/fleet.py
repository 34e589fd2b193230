"""The set of pods, from configuration and discovery."""

import asyncio
import heapq
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Self

from prometheus_client import CollectorRegistry, Counter, Gauge

from warmpod_indexer.discovery import discover, source_names
from warmpod_indexer.fleet.calls import EngineCalls, EngineKey, Reply
from warmpod_indexer.fleet.monitor import PodMonitor
from warmpod_indexer.fleet.pacing import Pacing
from warmpod_indexer.fleet.pod import Change, Pod, PodListener
from warmpod_indexer.fleet.settings import FleetSettings
from warmpod_indexer.pods import Catalog, PodSpec
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.tasks import BackgroundTasks

log = logging.getLogger(__name__)

_CONFIGURED = "configuration"
_REFRESH_WAIT_SECONDS = 1.0
_ROUTING_CHANGES = frozenset({Change.REMOVED, Change.MODELS, Change.ENGINE, Change.HEALTHY, Change.EJECTED})


class Fleet:
    """Polls its pods inside its `async with` block, which raises if a polling or discovery task fails."""

    def __init__(
        self, settings: FleetSettings, registry: CollectorRegistry, reloader: Reloader[Any] | None = None
    ) -> None:
        self._reloader = reloader or Reloader(settings)
        self.key = EngineKey(settings.engine_api_key_file, self._reloader)
        self.urgency: Callable[[str], float] = lambda pod_id: 1.0
        """How often a pod's metrics are read, relative to the others', where not all can be read in each round."""
        self._settings = settings
        self._pods: dict[str, Pod] = {}
        self._pacing = Pacing(settings, self._pods)
        self._monitors: dict[str, tuple[PodMonitor, asyncio.Task[None]]] = {}
        self._listed: dict[str, Sequence[PodSpec]] = {_CONFIGURED: ()}
        self._discovered = asyncio.Event()
        self._listeners: list[PodListener] = []
        self._tasks = BackgroundTasks()
        self._exits = AsyncExitStack()
        self._serving: dict[str | None, tuple[Pod, ...]] = {}
        self._catalog: Catalog | None = None
        self._next_refresh = 0.0
        self._coming_refresh: asyncio.Task[None] | None = None
        self._healthy = Gauge("warmpod_pod_healthy", "1 while a pod passes its checks.", ["pod"], registry=registry)
        self._ejections = Counter("warmpod_pod_ejections", "Times that a healthy pod was ejected.", registry=registry)

    async def __aenter__(self) -> Self:
        discovery = discover(self._settings, self._set_source)
        self._calls = EngineCalls(self.key)
        self._exits.push_async_callback(self._calls.close)
        await self._exits.enter_async_context(self._tasks)
        self._tasks.start(discovery)
        self._tasks.start(self._poll_load())
        self._set_source(_CONFIGURED, self._settings.pod)
        self._reloader.subscribe(lambda settings: self._set_source(_CONFIGURED, settings.pod))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exits.aclose()

    @property
    def pods(self) -> Mapping[str, Pod]:
        return self._pods

    def serving(self, model: str | None) -> tuple[Pod, ...]:
        """The healthy pods that serve `model`, or all healthy pods. The same object until something changes."""
        if (pods := self._serving.get(model)) is not None:
            return pods
        if model is not None and not self.knows(model):
            return ()
        pods = self._serving[model] = tuple(
            pod for pod in self._pods.values() if pod.healthy and pod.models and (not model or pod.models.serves(model))
        )
        return pods

    def knows(self, model: str) -> bool:
        """Whether any pod, healthy or not, last listed this name."""
        return model in self.catalog()

    def catalog(self) -> Catalog:
        if self._catalog is None:
            listings = (pod.models for pod in self._pods.values() if pod.models)
            self._catalog = {name: models for models in listings for name in (*models.names, *models.adapters)}
        return self._catalog

    def ready(self) -> bool:
        """Whether every source has answered, and every pod's models are known."""
        return self._discovered.is_set() and all(
            pod.models and (pod.healthy or pod.problem) for pod in self._pods.values()
        )

    async def settled(self) -> None:
        """Waits until every source has answered and every pod has had its first check."""
        await self._discovered.wait()
        for monitor, _ in list(self._monitors.values()):
            await monitor.checked.wait()

    def subscribe(self, listener: PodListener) -> None:
        """The listener is first called with the changes that describe each pod as it is now."""
        self._listeners.append(listener)
        for pod in self._pods.values():
            facts = {
                Change.ADDED: True,
                Change.ENGINE: pod.models,
                Change.MODELS: pod.models,
                Change.LOAD: pod.load,
                Change.HEALTHY: pod.healthy,
            }
            for change in (change for change, holds in facts.items() if holds):
                listener(pod, change)

    def unsubscribe(self, listener: PodListener) -> None:
        self._listeners.remove(listener)

    def report_failure(self, pod_id: str, down: bool = False) -> None:
        """A request to the pod failed, so it is checked at once. With `down`, it is ejected until it passes."""
        if entry := self._monitors.get(pod_id):
            entry[0].report_failure(down)

    async def call(
        self,
        pod: Pod,
        method: str,
        path: str,
        json: object = None,
        timeout: float = 10.0,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        """`json` may be encoded already. Raises `EngineError` if no whole answer comes."""
        return await self._calls.call(method, pod.spec.url + path, json, timeout, headers)

    async def read_models(self, pod: Pod) -> None:
        """Reads one pod's listing now. Raises `EngineError`."""
        if entry := self._monitors.get(pod.id):
            await entry[0].description.read_models()

    def withdraw_adapters(self, pod: Pod, names: Collection[str]) -> None:
        """Takes adapters that are about to be unloaded out of the pod's listing."""
        if names and pod.models:
            kept = {name: root for name, root in pod.models.adapters.items() if name not in names}
            pod.models = replace(pod.models, adapters=kept)
            self._notify(pod, Change.MODELS)

    def schedule_refresh(self) -> asyncio.Task[None]:
        """Has every pod's models read again, as an adapter may just have been loaded.

        Any client can cause this by naming an unknown model, so callers share one refresh, and refreshes are spaced.
        """
        if self._coming_refresh is None:
            self._coming_refresh = self._tasks.start(self._refresh())
        return self._coming_refresh

    async def refresh_models(self) -> None:
        """Schedules a refresh, and waits about a second for it at most."""
        refresh = self.schedule_refresh()
        if self._next_refresh - time.monotonic() < _REFRESH_WAIT_SECONDS:
            await asyncio.wait([refresh], timeout=_REFRESH_WAIT_SECONDS)

    async def _refresh(self) -> None:
        await asyncio.sleep(self._next_refresh - time.monotonic())
        self._coming_refresh = None
        self._next_refresh = time.monotonic() + self._pacing.refresh_interval()
        await asyncio.gather(
            *(monitor.refresh_models() for monitor, _ in self._monitors.values() if monitor.pod.healthy)
        )

    async def _poll_load(self) -> None:
        """Each round reads the metrics that are oldest for their urgency, spread over the round."""
        while True:
            seconds, most = self._pacing.metrics_round()
            now, due = time.monotonic(), [monitor for monitor, _ in self._monitors.values() if monitor.pod.healthy]
            if len(due) > most:
                due = heapq.nlargest(most, due, key=lambda each: (now - each.load_asked_at) * self.urgency(each.pod.id))
            for number, monitor in enumerate(due, 1):
                await asyncio.sleep(self._pacing.aligned(now + seconds * number / len(due) - time.monotonic()))
                monitor.ask_for_load()
            if not due:
                await asyncio.sleep(seconds)

    def _set_source(self, source: str, specs: Sequence[PodSpec]) -> None:
        self._listed[source] = specs
        # What is configured by hand wins over what is discovered.
        wanted = {spec.id: spec for listed in (*self._listed.values(), self._listed[_CONFIGURED]) for spec in listed}
        for pod_id, (monitor, _) in list(self._monitors.items()):
            # A pod that only changes its role, or starts or stops draining, keeps its index and its requests.
            spec = wanted.get(pod_id)
            if spec and spec == replace(monitor.description.given, drain=spec.drain, role=spec.role):
                monitor.description.set_drain(spec.drain)
                monitor.description.set_role(spec.role)
            else:
                self._remove(pod_id)
        for pod_id, spec in wanted.items():
            if pod_id not in self._pods:
                self._add(spec)
        if all(name in self._listed for name in source_names(self._settings)):
            self._discovered.set()

    def _add(self, spec: PodSpec) -> None:
        pod = self._pods[spec.id] = Pod(spec)
        monitor = PodMonitor(pod, self._settings, self._calls, self._pacing, self._notify)
        self._monitors[pod.id] = monitor, self._tasks.start(monitor.run())
        self._notify(pod, Change.ADDED)

    def _remove(self, pod_id: str) -> None:
        monitor, task = self._monitors.pop(pod_id)
        task.cancel()
        monitor.checked.set()
        pod = self._pods.pop(pod_id)
        pod.healthy = False
        log.info("pod %s has left", pod_id)
        self._notify(pod, Change.REMOVED)

    def _notify(self, pod: Pod, change: Change) -> None:
        if change is not Change.REMOVED and self._pods.get(pod.id) is not pod:
            return  # The pod was removed while a call to it was in flight.
        if change in _ROUTING_CHANGES:
            self._serving.clear()
        if change in (Change.MODELS, Change.REMOVED):
            self._catalog = None
        if change is Change.REMOVED:
            self._healthy.remove(pod.id)
        elif change in (Change.ADDED, Change.HEALTHY, Change.EJECTED):
            self._healthy.labels(pod.id).set(pod.healthy)
            self._ejections.inc(change is Change.EJECTED)
        for listener in self._listeners:
            try:
                listener(pod, change)
            except Exception:
                log.exception("a listener failed on %s of pod %s", change.name, pod.id)
