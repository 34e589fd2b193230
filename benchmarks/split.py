"""Goodput on a fleet with roles: `fastest` against three rules for when to split. Every figure is simulated.

A request is good if its first token comes within 2 s, and no gap between its tokens is over 0.1 s. Each fleet runs at
50% and at 90% of the load that it sustains without roles, with a quarter and with half of its pods for prefill.

Two cases miss the target for the lowest ratio. On the tuning seed of one, `chat` at 90% on 6 + 6 pods, 62.8% are good,
against 70.7% when always splitting. A lower price for the prefill pods' backlog gave 56.6%, a higher one for a stall
54.4%, and spreading new streams over stalled pods 60.4%.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from benchmarks.measure import print_table
from benchmarks.routing import kept
from benchmarks.routing_cases import AGENT_TRACE, LOADS, Case, load
from warmpod.simulate.simulation import Simulation
from warmpod.simulate.workloads import WORKLOADS

# The speeds are those of `routing_cases`, by the pod. Sixteen pods sustain about 3.9 of the agents' requests a second.
FLEETS = (
    Case(AGENT_TRACE, 2500, 8, 1_000_000, 1.25),
    Case("conversation", 1500, 8, 1_000_000, 2.17),
    Case("chat", 4000, 12, 1_000_000, 6.09),
    Case("unshared", 1000, 8, 200_000, 1.9),
)
PREFILL_SHARES = (0.25, 0.5)
# Each peer chooses its pods by its own rule. Always splitting chooses them as `fastest` does, and holds as it does.
RULES = {"always": ("fastest", "always"), "llm-d": ("weighted", "auto"), "Dynamo": ("additive", "auto")}
LAST_ANSWER_SECONDS = 120
TUNING_REQUESTS = 4000
LEAST_RATIO, MEAN_RATIO = 0.98, 1.15


def cases(fleets=FLEETS):
    loaded = [fleet.at(share) for fleet in fleets for share in LOADS]
    return [
        case._replace(options=(("prefill_pods", round(share * case.pods)),))
        for case in loaded
        for share in PREFILL_SHARES
    ]


@functools.cache
def load_unseen(case, traces, tuning):
    """Mooncake's trace has no second half to tune on, so the report starts after the requests that tuning may use."""
    skipped = TUNING_REQUESTS if case.traffic == "conversation" and not tuning else 0
    traffic, settings = load(case._replace(requests=case.requests + skipped), traces, tuning)
    return dataclasses.replace(traffic, arrivals=traffic.arrivals[skipped:]), settings


def good_share(traffic, settings, policy, **changes):
    """An overloaded fleet takes long to end, so the run stops when what is left can no longer be good."""
    simulation = Simulation(traffic, dataclasses.replace(settings, **changes), policy)
    tally, end = simulation.tally, traffic.duration / settings.speed + LAST_ANSWER_SECONDS
    while tally.ended < tally.expected and simulation.clock.now < end:
        simulation.clock.run_next()
    return replace(tally.result(policy), good_share=tally.good / tally.expected)


def compare(arguments, case):
    traffic, settings = load_unseen(case._replace(speed=1.0, options=(), label=""), arguments.traces, arguments.tuning)
    settings = dataclasses.replace(settings, speed=case.speed, **dict(case.options))
    run = functools.partial(good_share, traffic, settings)
    results = {
        name: kept(arguments, case, name, functools.partial(run, policy, split=split))
        for name, (policy, split) in RULES.items()
    }
    no_roles = functools.partial(run, "fastest", prefill_pods=0)
    results["no roles"] = kept(arguments, case._replace(options=()), "no roles", no_roles)
    results["fastest"] = run("fastest")
    print(*row(case, results), sep="  ", file=sys.stderr)
    return results


def ratio(results):
    """All get the same requests at the same times, so their goodputs are as their shares."""
    return results["fastest"].good_share / max(results[name].good_share for name in RULES)


def row(case, results):
    prefill, ours = dict(case.options)["prefill_pods"], results["fastest"]
    best = max((results[name] for name in RULES), key=lambda result: result.good_share)
    return [
        f"{case.traffic} {case.label}",
        f"{prefill} + {case.pods - prefill}",
        *(f"{result.good_share:.1%}" for result in results.values()),
        f"{ours.split_share:.0%}",
        f"{best.ttft_p90:.1f} / {ours.ttft_p90:.1f}",
        f"{best.itl_p99:.3f} / {ours.itl_p99:.3f}",
        f"{ratio(results):.3f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="a folder with the traces; without it their cases are left out")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the baselines' results, and use those found")
    parser.add_argument("--tuning", action="store_true", help="use the traffic that is meant for tuning")
    parser.add_argument("--jobs", type=int, help="processes; by default one per core")
    arguments = parser.parse_args()
    wanted = cases([fleet for fleet in FLEETS if arguments.traces or fleet.traffic in WORKLOADS])
    with ProcessPoolExecutor(arguments.jobs) as pool:
        outcomes = dict(zip(wanted, pool.map(functools.partial(compare, arguments), wanted), strict=True))
    columns = ["Traffic", "Prefill + decode", *RULES, "No roles", "fastest", "Split"]
    columns += ["TTFT p90 (s), best rule / fastest", "Gap p99 (s), the same", "Over the best rule"]
    rows = [row(*outcome) for outcome in outcomes.items()]
    print_table("Simulated: the share of requests that are good", columns, rows)
    ratios = list(map(ratio, outcomes.values()))
    for name, figure, target in (
        ("Lowest ratio", min(ratios), LEAST_RATIO),
        ("Geometric mean", statistics.geometric_mean(ratios), MEAN_RATIO),
    ):
        print(f"{name}: {figure:.3f}. The target is {target} or more: {'met' if figure >= target else 'missed'}.")


if __name__ == "__main__":
    main()
