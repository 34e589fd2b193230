import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self

from warmpod.simulate.trace_formats import TimeUnit
from warmpod_proto.runtime.errors import UsageError
from warmpod_router.scheduling.policies import PolicyName
from warmpod_router.scheduling.split import SplitMode
from warmpod_worker.engine.cost_model import CostSettings

GOOD_SECONDS = 2.0, 0.1
"""The goals that goodput counts by, unless `--slo` sets others: for the first token, and for the longest gap."""
_GOAL = re.compile(r"(?:(?:(ttft|e2e|itl)[_-])?(mean|p50|p90|p99) *(?:<=|[=<:]) *)?(\d*\.?\d+) *(ms|s)?", re.IGNORECASE)
_CHANGE = re.compile(r"(add|drain|replace) *(?:[:=] *(\d{1,9}))? *@ *(\d{1,9}(?:\.\d*)?) *s?", re.IGNORECASE)


@dataclass(frozen=True)
class Goal:
    measure: str
    """A field of a result, such as `ttft_p90`."""
    seconds: float
    also_itl_p99: float | None = None

    METAVAR = "GOAL"

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = sorted([_read_goal(part.strip()) for part in text.split(",")], key=lambda part: part[0] == "itl_p99")
        if [measure == "itl_p99" for measure, _ in parts[:3]] == [False, True]:
            return cls(*parts[0], parts[1][1])
        if len(parts) > 1:
            raise ValueError(f"only itl_p99 can go with another goal, as in ttft_p90=2,itl_p99=0.1, not {text!r}")
        return cls(*parts[0])

    @property
    def itl_p99(self) -> float | None:
        return self.seconds if self.measure == "itl_p99" else self.also_itl_p99

    def __str__(self) -> str:
        return f"{self.measure}={self.seconds:g}" + (f",itl_p99={self.also_itl_p99:g}" if self.also_itl_p99 else "")


def _read_goal(text: str) -> tuple[str, float]:
    match = _GOAL.fullmatch(text)
    measure = f"{match[1] or 'ttft'}_{match[2] or 'p90'}".lower() if match else ""
    if not match or not float(match[3]) or not (measure.startswith("ttft") or measure in ("e2e_mean", "itl_p99")):
        raise ValueError(
            f"expected ttft_mean, ttft_p50, ttft_p90, ttft_p99, e2e_mean or itl_p99, then = and seconds above 0, "
            f"as in ttft_p90=2, not {text!r}"
        )
    return measure, float(match[3]) / (1000 if (match[4] or "").lower() == "ms" else 1)


@dataclass(frozen=True)
class FleetChange:
    action: str
    pods: int
    seconds: float

    METAVAR = "CHANGE"
    SEPARATOR = ","

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _CHANGE.fullmatch(text.strip())) or not 0 < int(match[2] or 1) <= 4096:
            raise ValueError(
                f"expected add, drain or replace, then a number of pods and a time in seconds, "
                f"as in add:4@600, not {text!r}"
            )
        return cls(match[1].lower(), int(match[2] or 1), float(match[3]))

    def __str__(self) -> str:
        return f"{self.action}:{self.pods}@{self.seconds:g}"


@dataclass(frozen=True, kw_only=True)
class Setup(CostSettings):
    """The simulated fleet, and how fast the traffic comes."""

    pods: Annotated[int, "Pods in the fleet.", "positive"] = 8
    prefill_pods: Annotated[int, "How many of the pods have the role prefill. The others then have decode."] = 0
    split: Annotated[SplitMode, "Whether requests are split with those: as the policy decides, always or never."] = (
        "auto"
    )
    cache_tokens: Annotated[int, "The KV cache of each pod, in tokens.", "positive"] = 1_000_000
    speed: Annotated[float, "Divides arrival times and think times: 2 doubles the load.", "positive"] = 1.0
    open_loop: Annotated[bool, "A session's turn comes at its timestamp, even if the one before has not ended."] = False
    block_size: Annotated[
        int | None, "Tokens in a block. By default 128, or --hash-tokens for a trace. Smaller is slower.", "positive"
    ] = None
    max_sequences: Annotated[int, "Requests that a pod runs at once.", "positive"] = 256
    prefill_tokens: Annotated[int, "Prompt tokens that a pod computes in one step.", "positive"] = 8192
    max_adapters: Annotated[int | None, "Adapters that a pod runs at once. No limit by default.", "positive"] = None
    slow_pods: Annotated[int, "How many of the pods are slower."] = 0
    slowdown: Annotated[float, "How many times longer the slower pods take.", "positive"] = 2.0
    routers: Annotated[int, "Router replicas. Each request goes to one at random, and they share load.", "positive"] = 1
    max_held: Annotated[int | None, "Requests that each router may hold before it refuses. No limit by default."] = None
    event_delay_ms: Annotated[float, "Milliseconds from a pod's step until its KV events are in the index."] = 20.0
    metrics_interval: Annotated[
        float | None,
        "Seconds between readings of each pod's metrics. By default 1, or llm-d's 0.05 for weighted.",
        "positive",
    ] = None
    estimated: Annotated[bool, "Pods publish no KV events, so the routers estimate their caches."] = False
    stream: Annotated[bool, "Clients stream, so the routers see each answer's first byte."] = True
    change: Annotated[
        tuple[FleetChange, ...],
        "Change the fleet at a time in seconds: add:4@600, drain:4@600, or replace:1@600 for a rolling update of all "
        "pods, one at a time.",
    ] = ()
    autoscale: Annotated[bool, "Start with --pods, and then scale by the routers' pods_wanted."] = False
    max_pods: Annotated[int | None, "The most pods of a role that --autoscale may have.", "positive"] = None
    startup_seconds: Annotated[float, "Seconds from a new pod's creation until it is ready."] = 120.0
    warm: Annotated[bool, "The routers hand caches over when the fleet changes."] = False
    pod_deletion_cost: Annotated[bool, "The pods whose loss costs least are removed first, not the newest."] = False
    seed: Annotated[int, "The same seed gives the same result."] = 0

    @property
    def good_seconds(self) -> tuple[float, float]:
        return GOOD_SECONDS

    @property
    def fleet_changes(self) -> bool:
        return bool(self.change) or self.autoscale

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.warm or self.pod_deletion_cost) and not self.fleet_changes:
            raise UsageError("--warm and --pod-deletion-cost need a fleet that changes, by --change or --autoscale")
        if self.max_pods and not self.autoscale:
            raise UsageError("--max-pods needs --autoscale")
        if self.prefill_pods >= self.pods:
            raise UsageError(
                f"--prefill-pods is {self.prefill_pods}, which leaves none of {self.pods} --pods to decode"
            )
        if self.slow_pods > self.pods:
            raise UsageError(f"--slow-pods is {self.slow_pods}, but there are only {self.pods} pods")


@dataclass(frozen=True, kw_only=True)
class SimulateSettings(Setup):
    trace: Annotated[
        str,
        "A trace in JSON lines or CSV (- reads standard input), or a built-in workload: "
        "shared-prefix, chat, agents, adapters, hot-prefix, unshared or two-teams.",
        "positional",
        "stdin",
    ]
    policy: Annotated[tuple[PolicyName, ...], "The policies to compare. All of them by default."] = ()
    requests: Annotated[
        int | None, "Take only this many requests. By default all of a trace, or 4000 of a workload.", "positive"
    ] = None
    hash_tokens: Annotated[
        int | None, "Tokens that each of a trace's hash_ids stands for. By default 512, or 16 in Alibaba's.", "positive"
    ] = None
    time_unit: Annotated[TimeUnit | None, "The unit of a trace's timestamps. By default its format's."] = None
    tenants_file: Annotated[Path | None, "A router's tenants file. Its priorities and weights are used."] = None
    json: Annotated[bool, "Print one JSON object per policy, a line each."] = False
    plot: Annotated[Path | None, "Also draw latency against load, to this .png, .svg or .pdf file."] = None
    slo: Annotated[
        Goal | None,
        "A latency goal in seconds to search for, such as ttft_p90=2 or ttft_p90=2,itl_p99=0.1. See --find.",
    ] = None
    find: Annotated[
        Literal["load", "pods"],
        "What --slo finds: the highest load, or the fewest pods, that meets the goal. "
        "With itl_p99 or --prefill-pods, `pods` also finds the best mix of roles.",
    ] = "load"
    given: frozenset[str] = field(default=frozenset(), metadata={"option": False})
    """The options that the user set. A capture's figures replace only the others."""

    @property
    def good_seconds(self) -> tuple[float, float]:
        first_token = self.slo.seconds if self.slo and self.slo.measure.startswith("ttft") else GOOD_SECONDS[0]
        return first_token, (self.slo and self.slo.itl_p99) or GOOD_SECONDS[1]

    @property
    def finds_roles(self) -> bool:
        wants_roles = bool(self.prefill_pods or (self.slo and self.slo.itl_p99))
        return self.find == "pods" and self.split != "never" and wants_roles

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split == "always" and not (self.prefill_pods or self.finds_roles):
            raise UsageError("--split always needs --prefill-pods")
        if self.find == "pods" and self.autoscale:
            raise UsageError("--find pods looks for a fleet of one size, so it cannot go with --autoscale")
        if self.find == "pods" and self.slo is None:
            raise UsageError("--find pods needs a goal to meet, such as --slo ttft_p90=2")
