"""What a run measured."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from warmpod.simulate.settings import GOOD_SECONDS, Goal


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
    itl_p99: float | None = None
    """Of all gaps between two tokens of an answer. Not kept by tenant."""
    good_share: float = 0.0
    """The requests whose first token and whose longest gap both met their goals, of all that came."""
    split_share: float = 0.0

    @property
    def goodput(self) -> float:
        """Those requests, per second."""
        return self.good_share * (self.requests + self.refused) / self.requests * self.turns_per_hour / 3600

    def meets(self, goal: Goal) -> bool:
        if self.refused or (self.itl_p99 or 0) > (goal.itl_p99 or math.inf):
            return False
        return (getattr(self, goal.measure) or 0) <= goal.seconds


@dataclass
class RunTotals:
    expected: int
    goal: Goal | None = None
    good_seconds: tuple[float, float] = GOOD_SECONDS
    first_token_seconds: list[float] = field(default_factory=list)
    ended_at: list[float] = field(default_factory=list)
    total_seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    refused: int = 0
    tenants: dict[str, "RunTotals"] = field(default_factory=dict)
    gaps: defaultdict[float, int] = field(default_factory=lambda: defaultdict(int))
    """How many gaps between two tokens took each time, to a tenth of a millisecond."""
    expected_gaps: int = 0
    good: int = 0
    split: int = 0
    _spent: float = 0.0

    @property
    def ended(self) -> int:
        return len(self.first_token_seconds) + self.refused

    @property
    def goal_missed(self) -> bool:
        """Whether the goal is out of reach, however well the other requests do."""
        if self.goal is None:
            return False
        if (limit := self.goal.itl_p99) and self.expected_gaps < 100 * sum(
            n for gap, n in self.gaps.items() if gap > limit
        ):
            return True
        statistic = self.goal.measure.partition("_")[2]
        allowed = self.goal.seconds if statistic == "mean" else 1 - int(statistic[1:]) / 100
        return self.refused > 0 or self._spent > allowed * self.expected + 1e-9

    def add(
        self,
        prompt_tokens: int,
        cached_tokens: int,
        first_token: float,
        total: float,
        now: float,
        longest_gap: float = 0.0,
    ) -> None:
        first_token_goal, gap_goal = self.good_seconds
        self.good += first_token <= first_token_goal and longest_gap <= gap_goal
        self.ended_at.append(now)
        self.first_token_seconds.append(first_token)
        self.total_seconds += total
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        if self.goal and self.goal.measure != "itl_p99":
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
        result = Result(policy, len(times), self.refused, hit_rate, mean, p50, p90, p99, e2e_mean, rate, tenants)
        shares = {"good_share": self.good / self.ended, "split_share": self.split / len(times)}
        return msgspec.structs.replace(result, itl_p99=self._itl_p99(), **shares)

    def _itl_p99(self) -> float | None:
        longer, allowed = 0, sum(self.gaps.values()) / 100
        return next(
            (gap for gap in sorted(self.gaps, reverse=True) if (longer := longer + self.gaps[gap]) > allowed), None
        )
