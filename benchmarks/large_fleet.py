"""What a large fleet loses by pricing only a shortlist, and by reading metrics at a fixed rate. Simulated.

The fleet has 80 pods, and is given a 25th of the router's rate of reads. Its metrics are then as old as those of 2,000
pods. Its model is four times as slow as the default, so that a run lasts minutes. The outside load comes from clients
that call a tenth of the pods directly, and move on every minute.
"""

import argparse
import heapq
import random
import statistics
from unittest.mock import patch

from benchmarks.measure import print_table
from warmpod.simulate.blocks import BlockedRequest
from warmpod.simulate.command import load_traffic
from warmpod.simulate.pod import Job
from warmpod.simulate.settings import SimulateSettings
from warmpod.simulate.simulation import Simulation
from warmpod_indexer.fleet.pacing import METRICS_RATE
from warmpod_router.scheduling import messages
from warmpod_router.scheduling.policies.fastest import Fastest
from warmpod_router.scheduling.polling import urgency

PODS, REQUESTS = 80, 8000
READS_PER_SECOND = METRICS_RATE * PODS // 2000
# For each pod, these speeds are about 70% of the highest in `routing_cases`.
TRAFFIC = {"agents": 5.3, "unshared": 3.3}
OUTSIDE_PODS, OUTSIDE_CLIENTS_EACH, OUTSIDE_SECONDS = PODS // 10, 6, 60


class LargeFleet(Simulation):
    def __init__(self, traffic, setup, reads, by_urgency, outside):
        self._reads, self._by_urgency, self._read_at = reads, by_urgency, {}
        super().__init__(traffic, setup, "fastest")
        if outside:
            self._outside, self._outside_dice = outside, random.Random(setup.seed)
            self._move_outside_clients()

    def _read_metrics(self):
        now, (router,) = self.clock.now, self.routers

        def priority(name):
            weight = urgency(router.ledger.pods[name].values(), now) if self._by_urgency else 1
            return weight * (now - self._read_at.get(name, -1))

        for name in heapq.nlargest(self._reads, self._pods, key=priority):
            self._read_at[name] = now
            self._tell(router, messages.LoadMeasured(name, 0, self._pods[name].metrics()))
        self._polling_metrics = True
        self.clock.at(now + 1, self._read_metrics)

    def _move_outside_clients(self):
        until = self.clock.now + OUTSIDE_SECONDS
        for name in self._outside_dice.sample(list(self._pods), OUTSIDE_PODS) * OUTSIDE_CLIENTS_EACH:
            self._call_directly(name, until)
        self.clock.at(until, self._move_outside_clients)

    def _call_directly(self, name, until):
        if self.clock.now < until:
            request = BlockedRequest(self._outside_dice.choice(self._outside), self._block_size)
            again = lambda _: self.clock.at(self.clock.now, self._call_directly, name, until)  # noqa: E731
            self._pods[name].submit(Job(request, lambda: None, again))


def mean_ttft(workload, seeds, reads=PODS, by_urgency=False, shortlist=True, outside=False):
    means = []
    for seed in seeds:
        settings = SimulateSettings(
            trace=workload, requests=REQUESTS, pods=PODS, slow_pods=PODS, slowdown=4, speed=TRAFFIC[workload], seed=seed
        )
        others = outside and load_traffic(SimulateSettings(trace="unshared", requests=4000, seed=seed + 1)).arrivals
        with patch.object(Fastest, "samples_large_fleets", shortlist):
            means.append(LargeFleet(load_traffic(settings), settings, reads, by_urgency, others).run().ttft_mean)
    return statistics.fmean(means)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="the constants were chosen on seed 0")
    parser.add_argument("--traffic", nargs="+", choices=TRAFFIC, default=TRAFFIC)
    arguments = parser.parse_args()
    cases = {
        "Every pod priced, metrics 1 s old": {"shortlist": False},
        "Shortlist, metrics 1 s old": {},
        "Shortlist, pods read in turn": {"reads": READS_PER_SECOND},
        "Shortlist, pods read by urgency": {"reads": READS_PER_SECOND, "by_urgency": True},
        "Outside load, metrics 1 s old": {"outside": True},
        "Outside load, pods read in turn": {"outside": True, "reads": READS_PER_SECOND},
        "Outside load, pods read by urgency": {"outside": True, "reads": READS_PER_SECOND, "by_urgency": True},
    }
    rows = [
        [name, *(f"{mean_ttft(workload, arguments.seeds, **options):.3f}" for workload in arguments.traffic)]
        for name, options in cases.items()
    ]
    print_table("Mean time to first token in seconds, simulated", ["Case", *arguments.traffic], rows)


if __name__ == "__main__":
    main()
