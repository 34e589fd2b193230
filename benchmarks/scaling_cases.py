"""The traffic, the fleets and the rival signals of `benchmarks.scaling`."""

import dataclasses
import math
import os
import pickle
import statistics
from collections import deque

from warmpod.simulate.autoscaler import Autoscaler
from warmpod.simulate.command import load_traffic
from warmpod.simulate.results import RunTotals
from warmpod.simulate.scaling import ScalingSimulation
from warmpod.simulate.settings import SimulateSettings

_LONGEST_THINK_SECONDS = 600  # The trace's timestamps cut a gap to this too.
_KUBERNETES_STABILIZATION_SECONDS = 300


def agent_trace(traces, tuning):
    return load_traffic(SimulateSettings(trace=str(traces / f"claude_code_{'a' if tuning else 'b'}.jsonl.gz")))


def some_conversations(traffic, is_kept, until=math.inf):
    """Lowers the load as --speed cannot: the pauses between turns stay as they were."""
    conversations, kept, arrivals = 0, {}, []
    for number, arrival in enumerate(traffic.arrivals):
        conversations += arrival.follows is None
        if arrival.time < until and (is_kept(conversations) if arrival.follows is None else arrival.follows in kept):
            kept[number] = len(arrivals)
            think = min(arrival.think_seconds, _LONGEST_THINK_SECONDS)
            arrivals.append(arrival._replace(follows=kept.get(arrival.follows), think_seconds=think))
    return dataclasses.replace(traffic, arrivals=arrivals)


def as_a_wave(traffic, lowest_speed):
    """The same requests, at a speed that rises to 4 times `lowest_speed` and falls back."""
    seconds, time, passed, arrivals = traffic.duration / (2.5 * lowest_speed), 0.0, 0.0, []
    for arrival in traffic.arrivals:
        while passed < arrival.time:
            time += 0.05
            passed += 0.05 * lowest_speed * (2.5 - 1.5 * math.cos(2 * math.pi * time / seconds))
        arrivals.append(arrival._replace(time=time))
    return dataclasses.replace(traffic, arrivals=arrivals)


class Observed(ScalingSimulation):
    """Keeps each request's own figures, so that two runs can be compared on the same requests."""

    def __init__(self, traffic, setup):
        self.ended = {}
        super().__init__(traffic, setup, "fastest")

    def _tallies(self, number):
        return [*super()._tallies(number), self.ended.setdefault(number, RunTotals(1))]

    def arrived(self):
        return {*self.ended, *self._in_system}

    def run_until(self, seconds):
        while self.clock.now < seconds:
            self.clock.run_next()

    def totals(self, numbers):
        """Runs until these requests have ended. Gives their TTFT, e2e time and computed tokens, each as a sum."""
        for number in numbers:
            while number not in self.ended:
                self.clock.run_next()
        ended = [self.ended[number] for number in numbers]
        computed = sum(each.prompt_tokens - each.cached_tokens for each in ended)
        return sum(each.first_token_seconds[0] for each in ended), sum(each.total_seconds for each in ended), computed


class Rival(ScalingSimulation):
    """Scales by the mean of a gauge over a minute, with Kubernetes' default stabilization."""

    def __init__(self, traffic, setup, goal, gauge, threshold):
        super().__init__(traffic, setup, "fastest", goal)
        self.autoscalers["both"] = Autoscaler(threshold, _KUBERNETES_STABILIZATION_SECONDS)
        self.planners, self.routers[0].scaling = [], None  # They would only take time.
        self._gauge, self._readings = gauge, deque(maxlen=12)
        self._every(5, lambda: self._readings.append(self._read()))

    def metric(self, role):
        return statistics.fmean(self._readings)

    def _read(self):
        loads = [target.engine for target in self.routers[0].ledger.targets() if target.engine]
        if self._gauge == "cache use":
            return sum(load.kv_usage for load in loads)
        # The engines' own count misses what the router holds, so that is added.
        return sum(load.waiting for load in loads) + len(self.routers[0].queue.legs)


def in_a_copy(call):
    """Calls in a copy of this process, so that several runs can go on from one moment."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(call(), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(child, 0)
    return result
