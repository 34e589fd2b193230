"""`--pod-deletion-cost`: tells the ReplicaSet controller which pods to remove first."""

import asyncio
import random

from prometheus_client import CollectorRegistry, Counter

from warmpod_indexer.discovery.kubernetes import PodWatch
from warmpod_indexer.discovery.settings import DiscoverySettings
from warmpod_router.live.scaling import ScalingReporter
from warmpod_router.scheduling.scaling import deletion_cost

_DEFERRED_ROUNDS = 4, 8


class DeletionCostWriter:
    """Routers see the costs a little differently. So one that sees another's writes leaves the work to it."""

    def __init__(self, settings: DiscoverySettings, scaling: ScalingReporter, registry: CollectorRegistry) -> None:
        self._watch, self._scaling = PodWatch(settings, lambda _: None), scaling
        self._known: dict[str, int] = {}
        name = "warmpod_router_deletion_cost_writes"
        self._writes = Counter(name, "Patches of pods' annotations.", ["result"], registry=registry)
        self._written, self._failed = self._writes.labels("written"), self._writes.labels("failed")

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch.run())
            await self._keep_up_to_date()

    async def _keep_up_to_date(self) -> None:
        # A router that has just started has not seen the conversations yet.
        deferred = _DEFERRED_ROUNDS[0]
        while True:
            await asyncio.sleep(deletion_cost.INTERVAL_SECONDS * random.uniform(0.9, 1.1))
            annotated, deferred = self._watch.deletion_costs(), deferred - 1
            if any(self._known.get(pod, cost) != cost for pod, cost in annotated.items()):
                deferred = random.randint(*_DEFERRED_ROUNDS)
            self._known = annotated
            if deferred <= 0 and len(self._scaling.planner.recent):  # A standby router knows no conversation.
                await self._write(annotated)

    async def _write(self, annotated: dict[str, int]) -> None:
        for pod, cost in deletion_cost.writes_due(self._scaling.planner.survey, annotated).items():
            if not await self._watch.set_deletion_cost(pod, cost):
                self._failed.inc()
                return
            self._known[pod] = cost
            self._written.inc()
