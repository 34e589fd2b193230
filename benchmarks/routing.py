"""`fastest` against the best of four published rules, case by case. Every figure is simulated.

Each fleet runs at 50% and at 90% of the load that the best rule sustains. A load is sustained while the mean time to
first token stays within 2 seconds of the pooled bound. `--calibrate` finds those loads again.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.measure import print_table
from warmpod.simulate.bound import pooled_bound
from warmpod.simulate.command import load_traffic
from warmpod.simulate.results import Result
from warmpod.simulate.settings import Goal, SimulateSettings
from warmpod.simulate.simulation import simulate
from warmpod.simulate.workloads import WORKLOADS

RULES = ("product", "threshold", "weighted", "additive")
LOADS = (0.5, 0.9)
TARGETS = {"ttft_mean": 1.02, "ttft_p99": 1.1, "e2e_mean": 1.0}
SUSTAINED_WAIT = 2.0
CALIBRATION_STEP = 1.05


class Fleet(NamedTuple):
    traffic: str
    requests: int
    pods: int
    cache_tokens: int
    sustained: float
    """The highest speed that any of the rules sustains."""
    options: tuple = ()

    @property
    def group(self):
        return {"slow_pods": "half the pods twice as slow", "routers": "two routers"}.get(
            self.options[0][0] if self.options else "", "one router, equal pods"
        )


FLEETS = (
    Fleet("conversation", 4000, 8, 1_000_000, 2.17),
    Fleet("conversation", 5000, 24, 300_000, 5.83),
    Fleet("synthetic", 3993, 4, 1_000_000, 0.817),
    Fleet("synthetic", 3993, 16, 500_000, 4.62),
    Fleet("shared-prefix", 3000, 8, 307_328, 1.86),
    Fleet("shared-prefix", 4000, 16, 150_000, 2.3),
    Fleet("chat", 3000, 4, 200_000, 0.733),
    Fleet("chat", 6000, 12, 1_000_000, 6.09),
    Fleet("agents", 4000, 8, 500_000, 3.06),
    Fleet("adapters", 6000, 16, 300_000, 19.3, (("max_adapters", 8), ("adapter_load_ms", 100))),
    Fleet("hot-prefix", 5000, 8, 1_000_000, 2.36),
    Fleet("unshared", 6000, 32, 200_000, 7.6),
    Fleet("conversation", 4000, 12, 500_000, 2.15, (("slow_pods", 6),)),
    Fleet("agents", 4000, 8, 500_000, 2.03, (("slow_pods", 4),)),
    Fleet("synthetic", 3993, 8, 500_000, 1.67, (("routers", 2),)),
    Fleet("chat", 4000, 8, 300_000, 3.49, (("routers", 2),)),
)


def settings_of(fleet, speed, arguments):
    built_in = fleet.traffic in WORKLOADS
    return SimulateSettings(
        trace=fleet.traffic if built_in else str(arguments.traces / f"{fleet.traffic}_trace.jsonl"),
        requests=fleet.requests,
        pods=fleet.pods,
        cache_tokens=fleet.cache_tokens,
        speed=speed,
        seed=arguments.seed,
        **dict(fleet.options),
    )


def calibrate(arguments, fleet):
    settings = settings_of(fleet, fleet.sustained, arguments)
    traffic = load_traffic(settings)
    goal = Goal("ttft_mean", pooled_bound(traffic, settings).ttft_mean + SUSTAINED_WAIT)

    @functools.cache
    def sustained(steps):
        setup = dataclasses.replace(settings, speed=fleet.sustained * CALIBRATION_STEP**steps)
        return any(simulate(traffic, setup, rule, goal) for rule in RULES)

    steps = 0
    while not sustained(steps):
        steps -= 1
    while sustained(steps + 1):
        steps += 1
    return fleet.sustained * CALIBRATION_STEP**steps


def best_rule(traffic, settings, folder):
    name = "-".join(map(str, (traffic.name, settings.pods, settings.cache_tokens, settings.speed, settings.seed)))
    kept = folder and folder / f"{name}.json"
    if kept and kept.exists():
        return msgspec.json.decode(kept.read_bytes(), type=Result)
    best = None
    for rule in RULES:
        best = simulate(traffic, settings, rule, best and Goal("ttft_mean", best.ttft_mean)) or best
    if kept:
        folder.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(msgspec.json.encode(best))
    return best


def compare(arguments, case):
    fleet, load = case
    settings = settings_of(fleet, round(fleet.sustained * load, 4), arguments)
    traffic = load_traffic(settings)
    rule, fastest = best_rule(traffic, settings, arguments.keep), simulate(traffic, settings, "fastest")
    print(f"{fleet.traffic}, {fleet.pods} pods, {load:.0%}:", *marked(ratios_of(rule, fastest)), file=sys.stderr)
    return rule, fastest


def ratios_of(rule, fastest):
    return [getattr(fastest, measure) / getattr(rule, measure) for measure in TARGETS]


def marked(ratios):
    return [f"{ratio:.3f}{'*' * (ratio > most)}" for ratio, most in zip(ratios, TARGETS.values(), strict=True)]


def report(group, outcomes):
    rows, ratios = [], []
    for (fleet, load), (rule, fastest) in outcomes:
        ratios.append(ratios_of(rule, fastest))
        size, hits = f"{fleet.pods} x {fleet.cache_tokens // 1000}k", f"{rule.hit_rate:.0%} / {fastest.hit_rate:.0%}"
        times = f"{rule.ttft_mean:.3f} / {fastest.ttft_mean:.3f}"
        rows.append([fleet.traffic, size, f"{load:.0%}", rule.policy, hits, times, *marked(ratios[-1])])
    means = [f"{statistics.geometric_mean(column):.3f}" for column in zip(*ratios, strict=True)]
    columns = ["Traffic", "Pods", "Load", "Best rule", "Hits", "Mean TTFT (s)", "TTFT", "p99", "e2e"]
    print_table(
        f"Simulated, {group}: rule / fastest, then ratios", columns, [*rows, ["Geometric mean", *[""] * 5, *means]]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--traces", type=Path, help="a folder with Mooncake's traces; without it their cases are left out"
    )
    parser.add_argument("--only", nargs="+", metavar="TRAFFIC", help="run only the cases of this traffic")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the rules' results here, and use those found")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, help="processes; by default one per core")
    parser.add_argument("--calibrate", action="store_true", help="print each fleet's sustained speed, and stop")
    arguments = parser.parse_args()
    fleets = [fleet for fleet in FLEETS if arguments.traces or fleet.traffic in WORKLOADS]
    fleets = [fleet for fleet in fleets if fleet.traffic in (arguments.only or [fleet.traffic])]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        if arguments.calibrate:
            for fleet, speed in zip(fleets, pool.map(functools.partial(calibrate, arguments), fleets), strict=True):
                print(fleet._replace(sustained=float(f"{speed:.3g}")), flush=True)
            return
        cases = [(fleet, load) for fleet in fleets for load in LOADS]
        outcomes = list(zip(cases, pool.map(functools.partial(compare, arguments), cases), strict=True))
    for group in dict.fromkeys(fleet.group for fleet in fleets):
        report(group, [outcome for outcome in outcomes if outcome[0][0].group == group])
    print("* misses its target: TTFT at most 1.02, p99 at most 1.10, e2e at most 1.00.")


if __name__ == "__main__":
    main()
