"""Scaling and rolling a fleet, against the targets. Every figure is simulated.

`rolling` and `scale-in` run on thirds of the agents' conversations, each about half of what 16 pods sustain.
`--calibrate` shows that. `autoscaling` gives each signal the threshold with which it meets the goal most cheaply.

`rolling` misses its target: --warm removes 33% of the rise, and 47% on the tuning trace. On that trace's hardest third,
the rise is 1.81 s without warming and 1.29 s with it. These did not close the gap:

- warming every conversation, however unlikely its next turn: 1.36 s;
- also filling caches to 97%, valuing early copies fully, and resting half as long: 1.23 s;
- steps of a second with no rest: 1.10 s, but a whole turn takes a second longer.

Without the copies ahead of a rolling update, the rise is 1.97 s.
"""

import argparse
import dataclasses
import functools
import gc
import math
import random
import statistics
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.scaling_cases import Observed, Rival, agent_trace, as_a_wave, in_a_copy, some_conversations
from warmpod.simulate.autoscaler import Autoscaler
from warmpod.simulate.bound import pooled_bound
from warmpod.simulate.command import load_traffic
from warmpod.simulate.scaling import ScalingSimulation
from warmpod.simulate.settings import FleetChange, Goal, Setup, SimulateSettings

PODS, THIRDS = 16, range(3)
# A change that never comes switches the routers' planning on. Rarer metrics only save time.
FLEET = Setup(pods=PODS, metrics_interval=5.0, change=(FleetChange("add", 1, math.inf),))
ROLLOUT_AT, ROLLOUT_SECONDS = 3900, PODS * FLEET.startup_seconds + 120
SCALE_IN_AT, SCALE_IN_SECONDS, RANDOM_CHOICES = (3900, 4800, 5700), 300, 3
WAVE_SECONDS = 190 * 60  # The agents' load rises from a quarter of its peak and falls back to that.
GOAL_OVER_BOUND = 2.0
THRESHOLDS = {"pods wanted": (0.35, 2.0), "waiting requests": (0.01, 2.0), "cache use": (0.02, 0.9)}
SEARCH_STEPS = 5


def third(trace, number, until=math.inf):
    return some_conversations(trace, lambda conversation: conversation % 3 == number, until)


def verdict(share, target):
    return f"{share:.0%} (target {target:.0%}: {'met' if share >= target else 'missed'})"


def rises(simulation, seconds, changes):
    """What each change adds to the sums of `Observed.totals`, over the requests of the next `seconds`."""

    def unchanged():
        earlier = simulation.arrived()
        simulation.run_until(simulation.clock.now + seconds)
        return (numbers := sorted(simulation.arrived() - earlier)), simulation.totals(numbers)

    def changed(change):
        change()
        return [after - before for after, before in zip(simulation.totals(numbers), calm, strict=True)]

    numbers, calm = in_a_copy(unchanged)
    return len(numbers), calm, [in_a_copy(functools.partial(changed, change)) for change in changes]


def roll(simulation, warms):
    if not warms:
        simulation.warmers.clear()
    simulation.apply(FleetChange("replace", 1, 0))


def scale_in(simulation, dice):
    """Without dice, by the annotations as they stand, which are a little old."""
    simulation.warmers.clear()
    if dice is None:
        simulation.resize("both", PODS * 3 // 4)
    for replica in dice.sample(simulation.replicas, PODS // 4) if dice else ():
        simulation.drain(replica)


def rolling(arguments):
    rows, trace = [], agent_trace(arguments.traces, arguments.tuning)
    for number in THIRDS:
        simulation = Observed(third(trace, number), dataclasses.replace(FLEET, warm=True))
        simulation.run_until(ROLLOUT_AT)
        changes = [functools.partial(roll, simulation, warms) for warms in (False, True)]
        count, calm, (cold, warm) = rises(simulation, ROLLOUT_SECONDS, changes)
        rows.append([count, calm[0], *(each[column] for column in range(3) for each in (cold, warm))])
    rows.append([sum(column) for column in zip(*rows, strict=True)])
    cells = [[count, *(f"{each / count:,.2f}" for each in sums)] for count, *sums in rows]
    columns = ["Turns", "Mean TTFT", "Its rise", "--warm", "Rise of e2e", "--warm", "Of computed tokens", "--warm"]
    print_table("Simulated: a rolling update of 16 pods, for each third and for all", columns, cells)
    print("--warm removes this much of the rise in mean TTFT:", verdict(1 - rows[-1][3] / rows[-1][2], 0.5))


def scaling_in(arguments):
    rows, trace = [], agent_trace(arguments.traces, arguments.tuning)
    for number in THIRDS:
        simulation = Observed(third(trace, number), dataclasses.replace(FLEET, pod_deletion_cost=True))
        for seconds in SCALE_IN_AT:
            simulation.run_until(seconds)
            choices = [None, *(random.Random(f"{number} {seconds} {seed}") for seed in range(RANDOM_CHOICES))]
            changes = [functools.partial(scale_in, simulation, dice) for dice in choices]
            coldest, *others = (computed for *_, computed in rises(simulation, SCALE_IN_SECONDS, changes)[2])
            rows.append([statistics.fmean(others), coldest])
    rows.append([sum(column) for column in zip(*rows, strict=True)])
    title = "Simulated: tokens computed again after going from 16 pods to 12, at each moment and in all"
    print_table(title, ["Random pods", "By deletion cost"], [[f"{each:,.0f}" for each in row] for row in rows])
    print("Fewer tokens are computed again by", verdict(1 - rows[-1][1] / rows[-1][0], 0.25))


def autoscaled(traffic, setup, goal, signal, threshold):
    """The pod-hours until the last arrival, and the p90. None if the goal is missed."""
    if signal == "pods wanted":
        simulation = ScalingSimulation(traffic, setup, "fastest", goal)
        simulation.autoscalers["both"] = Autoscaler(threshold)
    else:
        simulation = Rival(traffic, setup, goal, signal, threshold)
    hours = []
    simulation.clock.at(traffic.duration, lambda: hours.append(simulation.pod_hours()))
    return (result := simulation.run()) and (hours[0], result.ttft_p90, threshold)


def cheapest(traffic, setup, goal, signal):
    """Halves the range of thresholds on a logarithmic scale."""
    (low, high), found = THRESHOLDS[signal], []
    for _ in range(SEARCH_STEPS):
        threshold = math.sqrt(low * high)
        outcome = in_a_copy(functools.partial(autoscaled, traffic, setup, goal, signal, threshold))
        print(f"{traffic.name}, {signal}, {threshold:.3g}: {outcome or 'missed'}", flush=True)
        found += [outcome] * bool(outcome)
        low, high = (threshold, high) if outcome else (low, threshold)
    return min(found, default=None)


def waves(arguments):
    if "agents" in arguments.waves:
        yield third(agent_trace(arguments.traces, arguments.tuning), 0, WAVE_SECONDS)
    if "mooncake" in arguments.waves:
        trace = load_traffic(SimulateSettings(trace=str(arguments.traces / "conversation_trace.jsonl")))
        yield as_a_wave(trace, lowest_speed=0.35)


def autoscaling(arguments):
    setup = Setup(pods=3, autoscale=True, max_pods=32, open_loop=True, metrics_interval=5.0)
    for traffic in waves(arguments):
        goal = Goal("ttft_p90", GOAL_OVER_BOUND * pooled_bound(traffic, dataclasses.replace(setup, pods=PODS)).ttft_p90)
        best = {signal: cheapest(traffic, setup, goal, signal) for signal in arguments.signals}
        rows = [[signal, *(f"{each:.3g}" for each in found or ())] for signal, found in best.items()]
        print_table(f"Simulated: {traffic.name}, {goal}", ["Signal", "Pod-hours", "p90 TTFT", "Threshold"], rows)
        ours, rivals = best.pop("pods wanted", None), [found[0] for found in best.values() if found]
        if ours and rivals:
            print("Fewer pod-hours than the better rival by", verdict(1 - ours[0] / min(rivals), 0.15))


def calibrate(arguments):
    """A load is sustained while the mean TTFT stays within 2 seconds of the pooled bound."""
    trace = agent_trace(arguments.traces, arguments.tuning)
    for thirds in (1, 2, 3):
        traffic = some_conversations(trace, lambda number, most=thirds: number % 3 < most, ROLLOUT_AT + ROLLOUT_SECONDS)
        result = Observed(traffic, dataclasses.replace(FLEET, open_loop=True)).run()
        print(
            f"{thirds}/3: {result.ttft_mean - pooled_bound(traffic, FLEET).ttft_mean:.2f} s over the bound", flush=True
        )


CASES = {"rolling": rolling, "scale-in": scaling_in, "autoscaling": autoscaling}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, required=True, help="a folder with the traces")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--waves", nargs="+", choices=["agents", "mooncake"], default=["agents", "mooncake"])
    parser.add_argument("--signals", nargs="+", choices=THRESHOLDS, default=list(THRESHOLDS))
    parser.add_argument("--tuning", action="store_true", help="use the agents' trace that is meant for tuning")
    parser.add_argument("--calibrate", action="store_true", help="show which load 16 pods sustain, and stop")
    arguments = parser.parse_args()
    gc.set_threshold(200_000)
    for case in [calibrate] if arguments.calibrate else map(CASES.get, arguments.cases):
        case(arguments)


if __name__ == "__main__":
    main()
