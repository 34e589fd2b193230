"""Tells when a pod with `drain=true` has finished its work, and can be stopped."""

import asyncio
import logging
from collections.abc import Iterator
from typing import Literal

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import GaugeMetricFamily

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_router.scheduling.state.ledger import Ledger

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0

DrainState = Literal["draining", "idle"]


def drain_state(pod: Pod, ledger: Ledger) -> DrainState | None:
    """A pod is idle once this router, the routers that report to it, and its own metrics show no request."""
    if not pod.spec.drain:
        return None
    routed = any(target.in_flight or target.peers.in_flight for target in ledger.pods.get(pod.id, {}).values())
    return "draining" if routed or any(load.running or load.waiting for load in pod.load.values()) else "idle"


class DrainReporter:
    def __init__(self, fleet: Fleet, ledger: Ledger, registry: CollectorRegistry) -> None:
        self._fleet, self._ledger = fleet, ledger
        registry.register(self)

    async def run(self) -> None:
        idle: set[str] = set()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            before, idle = idle, {pod for pod, state in self._states() if state == "idle"}
            for pod in idle - before:
                log.info("pod %s is drained and idle", pod)

    def collect(self) -> Iterator[Metric]:
        drained = GaugeMetricFamily(
            "warmpod_router_pod_drained", "For a pod with drain=true: 0 while it works, then 1.", labels=["pod"]
        )
        for pod, state in self._states():
            drained.add_metric([pod], state == "idle")
        yield drained

    def _states(self) -> list[tuple[str, DrainState | None]]:
        return [(pod.id, drain_state(pod, self._ledger)) for pod in self._fleet.pods.values() if pod.spec.drain]
