"""The traffic and the fleets that `benchmarks.routing` compares policies on."""

import dataclasses
import statistics
from typing import NamedTuple

from warmpod.simulate.command import load_traffic
from warmpod.simulate.settings import SimulateSettings
from warmpod.simulate.workloads import WORKLOADS

AGENT_TRACE = "claude_code"
LOADS = (0.5, 0.9)
CLOSED_LOOP_SECONDS = 3600
_LONGEST_THINK_SECONDS = 600  # The trace's timestamps cut a gap to this too.
_CLIENTS_START_SECONDS = 600


class Case(NamedTuple):
    traffic: str
    requests: int | None
    pods: int
    cache_tokens: int = 1_000_000
    speed: float = 1.0
    options: tuple = ()
    label: str = ""
    seed: int = 0
    working_set: float | None = None
    """For a closed loop: the clients' prompts together, as a multiple of what the caches hold."""

    def at(self, load):
        return self._replace(speed=round(self.speed * load, 4), label=f"{self.label} {load:.0%}".strip())


def costs(step_ms, decode_context_ns, prefill_token_us, prefill_context_ns):
    return tuple(locals().items())


# The speed of each of these is the highest that any of the rules sustains with metrics read once a second.
EQUAL_PODS = (
    Case("conversation", 4000, 8, 1_000_000, 2.17),
    Case("conversation", 5000, 24, 300_000, 5.83),
    Case("synthetic", 3993, 4, 1_000_000, 0.817),
    Case("synthetic", 3993, 16, 500_000, 4.62),
    Case("shared-prefix", 3000, 8, 307_328, 1.86),
    Case("shared-prefix", 4000, 16, 150_000, 2.3),
    Case("chat", 3000, 4, 200_000, 0.733),
    Case("chat", 6000, 12, 1_000_000, 6.09),
    Case("agents", 4000, 8, 500_000, 3.06),
    Case("adapters", 6000, 16, 300_000, 19.3, (("max_adapters", 8), ("adapter_load_ms", 100))),
    Case("hot-prefix", 5000, 8, 1_000_000, 2.36),
    Case("unshared", 6000, 32, 200_000, 7.6),
)
UNEVEN = (
    Case("conversation", 4000, 12, 500_000, 2.15, (("slow_pods", 6),), "half slow"),
    Case("agents", 4000, 8, 500_000, 2.03, (("slow_pods", 4),), "half slow"),
    Case("synthetic", 3993, 8, 500_000, 1.67, (("routers", 2),), "two routers"),
    Case("chat", 4000, 8, 300_000, 3.49, (("routers", 2),), "two routers"),
)
# Rough costs of other kinds of model, each with a speed that loads it about as the default model is loaded at 1.
OTHER_MODELS = {
    "small model": (costs(4, 40, 8, 0.8), 1.8),
    "mixture of experts": (costs(25, 15, 20, 1.7), 1.2),
    "sliding window": (costs(12, 8, 55, 0.25), 2.5),
}

GROUPS = {
    "agents-open": [Case(AGENT_TRACE, 5000, pods) for pods in (12, 16, 24, 32)],
    "agents-overload": [Case(AGENT_TRACE, 5000, 8)],
    "agents-closed": [Case(AGENT_TRACE, None, 6, working_set=times, label=f"{times}x") for times in (1.5, 3)],
    "equal-pods": [case.at(load) for case in EQUAL_PODS for load in LOADS],
    "mooncake": [
        Case(traffic, None, 8, speed=speed, label=f"{speed}x")
        for traffic, speed in (("conversation", 1), ("conversation", 1.8), ("synthetic", 2))
    ],
    "seeds": [EQUAL_PODS[4].at(0.9)._replace(seed=seed, label=f"seed {seed}") for seed in range(8)],
    "uneven": [case.at(load) for case in UNEVEN for load in LOADS],
    "other-models": [
        Case(traffic, 3000, pods, speed=speed * faster, options=options, label=model)
        for model, (options, faster) in OTHER_MODELS.items()
        for traffic, pods, speed in ((AGENT_TRACE, 12, 1), ("conversation", 8, 1.5))
    ],
}
# Each is run once for every part of `fastest`, so they are short.
ABLATED = [
    Case(AGENT_TRACE, 2000, 8),
    *(EQUAL_PODS[number].at(0.9)._replace(requests=2000) for number in (0, 4, 8, 9)),
]


def load(case, traces, tuning):
    """The tuning set has the other half of the agents' conversations, and other seeds."""
    trace = case.traffic
    if trace == AGENT_TRACE:
        trace = str(traces / f"{trace}_{'a' if tuning else 'b'}.jsonl.gz")
    elif trace not in WORKLOADS:
        trace = str(traces / f"{trace}_trace.jsonl")
    settings = SimulateSettings(
        trace=trace,
        requests=case.requests,
        pods=case.pods,
        cache_tokens=case.cache_tokens,
        speed=case.speed,
        seed=case.seed + 100 * tuning,
        open_loop=case.working_set is None,
        **dict(case.options),
    )
    traffic = load_traffic(settings)
    if case.working_set:
        traffic = steady_clients(traffic, case.working_set * case.pods * case.cache_tokens)
    return traffic, settings


def steady_clients(traffic, working_set_tokens):
    """Clients that each play one conversation after another, with more turns than any fleet could end in the hour."""
    conversations, conversation_of = [], {}
    for number, arrival in enumerate(traffic.arrivals):
        if arrival.follows is None:
            conversations.append([])
        conversation_of[number] = conversation_of.get(arrival.follows, conversations[-1])
        conversation_of[number].append(arrival)
    clients, turns, tokens = [], [], 0
    for conversation in conversations:
        for turn in conversation:
            turns.append(turn._replace(think_seconds=min(turn.think_seconds, _LONGEST_THINK_SECONDS)))
            if sum(each.think_seconds for each in turns) > CLOSED_LOOP_SECONDS:
                clients.append(turns)
                tokens += statistics.fmean(each.prompt_tokens for each in turns)
                turns = []
                break
        if tokens >= working_set_tokens:
            break
    else:
        raise ValueError("the trace has too few conversations for this working set")
    arrivals = []
    for number, turns in enumerate(clients):
        start = _CLIENTS_START_SECONDS * number / len(clients)
        for position, turn in enumerate(turns):
            arrivals.append(turn._replace(time=start, follows=len(arrivals) - 1 if position else None))
    return dataclasses.replace(traffic, arrivals=arrivals)
