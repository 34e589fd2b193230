"""Keeps the figures for autoscalers up to date on the real clock, and exports them."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import GaugeMetricFamily

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.pods import Role
from warmpod_indexer.prompt import Prompt
from warmpod_router.live.link import RequestEnded
from warmpod_router.protocol.errors import NO_POD
from warmpod_router.scheduling.messages import Submit
from warmpod_router.scheduling.scaling.demand import IDLE_SECONDS
from warmpod_router.scheduling.scaling.planner import SURVEY_SECONDS, UPDATE_SECONDS, ScalingPlanner
from warmpod_router.scheduling.scaling.survey import PoolName
from warmpod_router.scheduling.scheduler import FleetScheduler
from warmpod_router.settings import RouterSettings

_SURVEYED_RUNS_RATE = 2000  # Runs a second, which keeps the surveys of a large fleet to about 2% of a core.
_UPDATED_PODS_RATE = 500
_GATHER_SECONDS = 0.05
_MOST_KNOWN_NAMES, _MOST_UNKNOWN_NAMES, _LONGEST_NAME = 4096, 32, 200
_ROUTER_IS_FULL = ("buffers_full", "too_many_requests")
_CHANGES = (Change.HEALTHY, Change.EJECTED, Change.DRAIN, Change.REMOVED, Change.ROLE)


class ScalingReporter:
    def __init__(
        self, scheduler: FleetScheduler, fleet: Fleet, settings: RouterSettings, registry: CollectorRegistry
    ) -> None:
        self._fleet, self._warms = fleet, settings.warm
        self._next_prompt: dict[int, Prompt] = {}
        self.planner = scheduler.scaling = ScalingPlanner(
            scheduler.ledger, scheduler.queue, lambda leg: self._next_prompt.pop(leg, None), settings.max_buffered_bytes
        )
        self.on_survey: Callable[[], None] = lambda: None
        self._base_models: OrderedDict[str, str] = OrderedDict()
        """By each name that a pod has ever served."""
        self._unknown: OrderedDict[str, float] = OrderedDict()
        """When each name that no pod has served was last asked for."""
        self.awaiting_pods = 0
        """Requests that `--wait-for-pods` holds."""
        self._changed = asyncio.Event()
        fleet.subscribe(self._on_change)
        registry.register(self)

    async def run(self) -> None:
        await self._fleet.settled()  # A part of the fleet would pass for all of it.
        async with asyncio.TaskGroup() as group:
            group.create_task(self._update())
            group.create_task(self._survey())

    def submitting(self, leg: int, prompt: Prompt) -> None:
        """Lends the token ids of the leg that the scheduler gets next, so that no held request need keep them."""
        if self._warms:
            self._next_prompt = {leg: prompt}

    def has_served(self, model: str | None) -> bool:
        return model in self._base_models

    def base_of(self, model: str) -> str:
        return self._base_models.get(model, model)

    def asked_for(self, model: str | None) -> None:
        """A request has found no pod. A router that started after the last pod left does not know its model."""
        now, names = time.monotonic(), [model] if model else list(self._base_models) or [""]
        for name in names:
            if not self.planner.asked_for(self.base_of(name), now):
                self._unknown[name := name[:_LONGEST_NAME].encode(errors="replace").decode()] = now
                self._unknown.move_to_end(name)
        while len(self._unknown) > _MOST_UNKNOWN_NAMES:
            self._unknown.popitem(last=False)

    def request_ended(self, ended: RequestEnded, first_leg: Submit | None) -> None:
        """Counts the refusals that the scheduler's queue never saw. One for a tenant's own limit asks for no pod."""
        if (error := ended.past.record.error) is None:
            return
        if first_leg is None and error in _ROUTER_IS_FULL:
            self.planner.turned_away += 1
        elif first_leg is not None and error == NO_POD:
            self.asked_for(first_leg.model)

    def wanted(self) -> dict[PoolName, int]:
        now = time.monotonic()
        names = [name for name, at in self._unknown.items() if now - at < IDLE_SECONDS and not self.has_served(name)]
        return {(name, role): 1 for name in names for role in get_args(Role)} | self.planner.wanted()

    def loss_seconds(self) -> Mapping[str, float]:
        losses = self.planner.survey.loss_seconds
        return {pod: losses.get(pod, 0.0) for pod in self._fleet.pods}

    def collect(self) -> Iterator[Metric]:
        wanted = GaugeMetricFamily(
            "warmpod_router_pods_wanted", "Pods that the whole fleet's offered load needs.", labels=["model", "role"]
        )
        for pool, pods in self.wanted().items():
            wanted.add_metric(pool, pods)
        loss = GaugeMetricFamily(
            "warmpod_router_pod_loss_seconds", "Prefill time of the live prefixes that only it holds.", labels=["pod"]
        )
        for pod, seconds in self.loss_seconds().items():
            loss.add_metric([pod], seconds)
        yield from (wanted, loss)
        yield GaugeMetricFamily("warmpod_router_awaiting_pods", "Requests held by --wait-for-pods.", self.awaiting_pods)

    async def _update(self) -> None:
        while True:
            self._next_prompt = {}  # The scheduler does not take the prompt of every leg.
            self.planner.update(time.monotonic())
            await asyncio.sleep(max(UPDATE_SECONDS, len(self._fleet.pods) / _UPDATED_PODS_RATE))

    async def _survey(self) -> None:
        while True:
            self._changed.clear()
            open_pods = frozenset(pod.id for pod in self._fleet.pods.values() if pod.healthy and not pod.spec.drain)
            for _ in self.planner.take_survey(open_pods, time.monotonic()):
                await asyncio.sleep(0)
            self.on_survey()
            seconds = len(self.planner.recent) / _SURVEYED_RUNS_RATE
            await asyncio.sleep(max(_GATHER_SECONDS, seconds / 10))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(SURVEY_SECONDS, seconds)):
                    await self._changed.wait()

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in _CHANGES:
            self._changed.set()
        if change is Change.MODELS and pod.models:
            for name in (*pod.models.adapters, *pod.models.names):
                self._base_models[name] = pod.models.names[0]
                self._base_models.move_to_end(name)
            while len(self._base_models) > _MOST_KNOWN_NAMES:
                self._base_models.popitem(last=False)
