"""Placing adapters, against loading each wherever its request lands. Simulated.

200 adapters of Zipf popularity on 16 pods of 8 seats. A load stalls its pod for 100 ms, whoever asked for it. The
target is at most half the loads, and no worse p90 of the time to first token.
"""

import argparse
from collections import defaultdict
from functools import partial
from unittest.mock import patch

from benchmarks.measure import print_table
from warmpod.simulate import workloads
from warmpod.simulate.settings import Setup
from warmpod.simulate.simulation import Simulation
from warmpod_router.scheduling.adapters import AdapterPlacer
from warmpod_router.scheduling.messages import PodChanged
from warmpod_worker.engine.scheduler import Scheduler
from warmpod_worker.engine.sequence import Adapter

ADAPTERS, PODS, SEATS, REQUESTS = 200, 16, 8, 8000
POLICIES = "fastest", "weighted", "least-load"


class Placed(Simulation):
    """Does what the live router does for `--adapter-source`."""

    def __init__(self, traffic, setup, policy):
        self._holders = defaultdict(dict)
        super().__init__(traffic, setup, policy)
        (router,) = self.routers
        self._placer, router.eligible = AdapterPlacer(router.ledger), lambda request: self._holders[request.adapter]

    def _arrive(self, number):
        placer, now, adapter = self._placer, self.clock.now, self._arrivals[number].adapter
        holders = self._holders[adapter]
        placer.note_use(adapter, now)
        placer.waiting[adapter] += 1
        others = {pod: SEATS for pod in self._pods if pod not in holders}
        if others and (not holders or placer.needs_another_pod(adapter, holders, self._pods)):
            pod, unload = placer.place(adapter, others, now)
            for name in unload:
                del self._holders[name][pod]
                self._pods[pod]._scheduler._resident.pop(Adapter(name, 1), None)  # vLLM keeps its cached blocks.
            holders[pod] = None
            placer.set_adapters(pod, {*placer.adapters_on(pod), adapter}.difference(unload))
            self._tell(self.routers[0], PodChanged(pod, self._models.names[0], {0: self._block_size}))
        super()._arrive(number)

    def _send(self, router, assignment):
        self._placer.waiting[self._arrivals[assignment.leg].adapter] -= 1
        super()._send(router, assignment)


def run(kind, traffic, setup, policy):
    loads, seat = 0, Scheduler._seat

    def counting(scheduler, batch, adapter):
        nonlocal loads
        before = batch.adapter_loads
        seat(scheduler, batch, adapter)
        loads += batch.adapter_loads - before

    with patch.object(Scheduler, "_seat", counting):
        result = kind(traffic, setup, policy).run()
    return loads, result.ttft_p90


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the constants were chosen on seed 0")
    parser.add_argument("--speeds", type=float, nargs="+", default=[1, 3], help="1 is 20 requests a second")
    parser.add_argument("--policies", nargs="+", default=POLICIES, help="that choose where one lands")
    arguments = parser.parse_args()
    workload = workloads.WORKLOADS["adapters"]
    with patch.dict(workloads.WORKLOADS, adapters=workload._replace(sessions=partial(workload[0], count=ADAPTERS))):
        traffic = workloads.generate("adapters", REQUESTS, arguments.seed)
    rows = []
    for speed in arguments.speeds:
        setup = Setup(pods=PODS, cache_tokens=300_000, max_adapters=SEATS, adapter_load_ms=100, speed=speed)
        placed = run(Placed, traffic, setup, "fastest")
        rows.append([speed, "placed", placed[0], f"{placed[1]:.3f}", "", ""])
        for policy in arguments.policies:
            loads, p90 = run(Simulation, traffic, setup, policy)
            ratios = f"{placed[0] / loads:.2f}", f"{placed[1] / p90:.2f}"
            rows.append([speed, f"wherever {policy} sends it", loads, f"{p90:.3f}", *ratios])
    columns = ["Speed", "Adapters are loaded", "Loads", "p90 TTFT, s", "Placed / this: loads", "p90"]
    print_table(f"{REQUESTS:,} requests, simulated", columns, rows)


if __name__ == "__main__":
    main()
