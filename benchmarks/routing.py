"""`fastest` against the best of four published rules, case by case. Every figure is simulated.

Most fleets run at 50% and at 90% of the load that the best rule sustains. A load is sustained while the mean time to
first token stays within 2 seconds of the pooled bound. `--calibrate` finds those loads again.
"""

import argparse
import dataclasses
import functools
import hashlib
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec

from benchmarks.measure import print_table
from benchmarks.routing_cases import ABLATED, AGENT_TRACE, CLOSED_LOOP_SECONDS, EQUAL_PODS, GROUPS, UNEVEN, load
from benchmarks.routing_policies import ThreeTerms, Without
from warmpod.simulate.bound import pooled_bound
from warmpod.simulate.results import Result
from warmpod.simulate.settings import Goal
from warmpod.simulate.simulation import Simulation, simulate
from warmpod.simulate.workloads import WORKLOADS

RULES = ("product", "weighted", "threshold", "additive")
THREE_TERMS = "three terms"
SUSTAINED_WAIT = 2.0
CALIBRATION_STEP = 1.05


def run(case, traffic, settings, policy, goal=None):
    """`policy` is a policy's name, `THREE_TERMS`, or the part that `fastest` goes without."""
    simulation = Simulation(traffic, settings, policy if policy in RULES else "fastest", goal)
    for router in simulation.routers if policy not in (*RULES, "fastest") else ():
        router.policy = ThreeTerms() if policy == THREE_TERMS else Without(policy)
    if case.working_set is None:
        return simulation.run()
    while simulation.clock.now < CLOSED_LOOP_SECONDS:
        simulation.clock.run_next()
    rate = simulation.tally.ended * 3600 / CLOSED_LOOP_SECONDS
    # Turns that are still waiting count in the latencies too, or starving them would look good.
    simulation.stop_arrivals()
    return msgspec.structs.replace(simulation.run(), turns_per_hour=rate)


def best_rule(case, traffic, settings):
    if case.working_set:
        return max((run(case, traffic, settings, rule) for rule in RULES), key=lambda result: result.turns_per_hour)
    best = None
    for rule in RULES:
        best = run(case, traffic, settings, rule, best and Goal("ttft_mean", best.ttft_mean)) or best
    return best


def kept(arguments, case, name, compute):
    if not arguments.keep:
        return compute()
    key = repr((case._replace(label=""), arguments.tuning, name))
    path = arguments.keep / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        arguments.keep.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(compute()))
    return msgspec.json.decode(path.read_bytes(), type=Result)


def compare(arguments, case):
    traffic, settings = load(case, arguments.traces, arguments.tuning)
    results = {"rule": kept(arguments, case, "rule", lambda: best_rule(case, traffic, settings))}
    if case.traffic == AGENT_TRACE or case in GROUPS["mooncake"]:
        results[THREE_TERMS] = kept(arguments, case, THREE_TERMS, lambda: run(case, traffic, settings, THREE_TERMS))
    results["fastest"] = run(case, traffic, settings, "fastest")
    print(*row(case, results), sep="  ", file=sys.stderr)
    return results


def ratios(results, over="rule"):
    measures = ("ttft_mean", "ttft_p99", "e2e_mean", "turns_per_hour")
    return [getattr(results["fastest"], measure) / getattr(results[over], measure) for measure in measures]


def row(case, results):
    rule, fastest = results["rule"], results["fastest"]
    three = f"{ratios(results, THREE_TERMS)[0]:.3f}" if THREE_TERMS in results else ""
    return [
        f"{case.traffic} {case.label}",
        f"{case.pods} x {case.cache_tokens // 1000}k",
        rule.policy,
        f"{rule.hit_rate:.0%} / {fastest.hit_rate:.0%}",
        f"{rule.ttft_mean:.3f} / {fastest.ttft_mean:.3f}",
        *(f"{ratio:.3f}" for ratio in ratios(results)),
        three,
    ]


def report(group, outcomes):
    means = [statistics.geometric_mean(column) for column in zip(*map(ratios, outcomes.values()), strict=True)]
    if all(THREE_TERMS in results for results in outcomes.values()):
        means.append(statistics.geometric_mean(ratios(results, THREE_TERMS)[0] for results in outcomes.values()))
    columns = ["Traffic", "Pods", "Best rule", "Hits", "Mean TTFT (s)", "TTFT", "p99", "e2e", "Turns", "TTFT / 3 terms"]
    last = ["Geometric mean", *[""] * 4, *(f"{mean:.3f}" for mean in means), ""][: len(columns)]
    rows = [row(*outcome) for outcome in outcomes.items()]
    print_table(f"Simulated, {group}: rule / fastest, then fastest over the rule", columns, [*rows, last])


def ablate(arguments, case):
    """How many times longer the first token takes without each part."""
    traffic, settings = load(case, arguments.traces, arguments.tuning)
    whole = run(case, traffic, settings, "fastest").ttft_mean
    losses = [f"{run(case, traffic, settings, part).ttft_mean / whole:.2f}" for part in Without.PARTS]
    print(case.traffic, *losses, file=sys.stderr)
    return [case.traffic, *losses]


def calibrate(arguments, case):
    traffic, settings = load(case, arguments.traces, arguments.tuning)
    goal = Goal("ttft_mean", pooled_bound(traffic, settings).ttft_mean + SUSTAINED_WAIT)

    @functools.cache
    def sustained(steps):
        setup = dataclasses.replace(settings, speed=case.speed * CALIBRATION_STEP**steps, metrics_interval=1.0)
        return any(simulate(traffic, setup, rule, goal) for rule in RULES)

    steps = 0
    while not sustained(steps):
        steps -= 1
    while sustained(steps + 1):
        steps += 1
    return case._replace(speed=float(f"{case.speed * CALIBRATION_STEP**steps:.3g}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="a folder with the traces; without it their cases are left out")
    parser.add_argument("--groups", nargs="*", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--only", nargs="+", metavar="TRAFFIC", help="run only the cases of this traffic")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the baselines' results, and use those found")
    parser.add_argument("--tuning", action="store_true", help="use the traffic that is meant for tuning")
    parser.add_argument("--ablate", action="store_true", help="also run fastest without each of its parts")
    parser.add_argument("--jobs", type=int, help="processes; by default one per core")
    parser.add_argument("--calibrate", action="store_true", help="print each fleet's sustained speed, and stop")
    arguments = parser.parse_args()

    def wanted(cases):
        cases = [case for case in cases if arguments.traces or case.traffic in WORKLOADS]
        return [case for case in cases if case.traffic in (arguments.only or [case.traffic])]

    with ProcessPoolExecutor(arguments.jobs) as pool:
        if arguments.calibrate:
            print(*pool.map(functools.partial(calibrate, arguments), wanted(EQUAL_PODS + UNEVEN)), sep="\n")
            return
        cases = wanted(case for group in arguments.groups for case in GROUPS[group])
        outcomes = dict(zip(cases, pool.map(functools.partial(compare, arguments), cases), strict=True))
        ablation = list(pool.map(functools.partial(ablate, arguments), wanted(ABLATED * arguments.ablate)))
    for group in arguments.groups:
        if cases := wanted(GROUPS[group]):
            report(group, {case: outcomes[case] for case in cases})
    if ablation:
        print_table("Simulated: mean TTFT without a part, over that with it", ["Traffic", *Without.PARTS], ablation)


if __name__ == "__main__":
    main()
