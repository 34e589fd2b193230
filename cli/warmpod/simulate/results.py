"""What a run measured."""

import math
import statistics
from dataclasses import dataclass, field

import msgspec

from warmpod.simulate.settings import Goal


class Result(msgspec.Struct, frozen=True):
    """Times are in seconds, from arrival at the router."""

    policy: str
    requests: int
    """Those that were served."""
    refused: int
    hit_rate: float
    """The share of prompt tokens that came from a cache."""
    ttft_mean: float
    ttft_p50: float
    ttft_p90: float
    ttft_p99: float
    e2e_mean: float
    """The time per turn."""
    turns_per_hour: float
    """Until nine in ten have ended. After that only the few longest conversations are left, and the fleet idles."""
    tenants: dict[str, "Result"] = {}
    """The same for each tenant that had a request served."""
    pod_hours: float | None = None
    """Set if the fleet changed, as is the next."""
    warmed_tokens: int | None = None

    def meets(self, goal: Goal) -> bool:
        return not self.refused and getattr(self, goal.measure) <= goal.seconds


@dataclass
class RunTotals:
    expected: int
    goal: Goal | None = None
    first_token_seconds: list[float] = field(default_factory=list)
    ended_at: list[float] = field(default_factory=list)
    total_seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    refused: int = 0
    tenants: dict[str, "RunTotals"] = field(default_factory=dict)
    _spent: float = 0.0

    @property
    def ended(self) -> int:
        return len(self.first_token_seconds) + self.refused

    @property
    def goal_missed(self) -> bool:
        """Whether the goal is out of reach, however well the other requests do."""
        if self.goal is None:
            return False
        statistic = self.goal.measure.partition("_")[2]
        allowed = self.goal.seconds if statistic == "mean" else 1 - int(statistic[1:]) / 100
        return self.refused > 0 or self._spent > allowed * self.expected + 1e-9

    def add(self, prompt_tokens: int, cached_tokens: int, first_token: float, total: float, now: float) -> None:
        self.ended_at.append(now)
        self.first_token_seconds.append(first_token)
        self.total_seconds += total
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        if self.goal:
            seconds = total if self.goal.measure.startswith("e2e") else first_token
            self._spent += seconds if self.goal.measure.endswith("mean") else seconds > self.goal.seconds

    def result(self, policy: str) -> Result:
        times = sorted(self.first_token_seconds)
        p50, p90, p99 = (times[math.ceil(percent * len(times) / 100) - 1] for percent in (50, 90, 99))
        hit_rate, e2e_mean = self.cached_tokens / self.prompt_tokens, self.total_seconds / len(times)
        turns = math.ceil(0.9 * len(times))
        rate = 3600 * turns / (sorted(self.ended_at)[turns - 1] or math.inf)
        mean = statistics.fmean(times)
        tenants = {name: each.result(policy) for name, each in sorted(self.tenants.items()) if each.ended_at}
        return Result(policy, len(times), self.refused, hit_rate, mean, p50, p90, p99, e2e_mean, rate, tenants)
