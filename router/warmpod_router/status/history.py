"""Finished requests, summed over time in a fixed amount of memory."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

import msgspec

from warmpod_router.lifecycle.context import RequestRecord

STEPS = 60
# Latencies are counted in bins that grow by 5%, from 0.1 ms up.
_SHORTEST, _GROWTH = 1e-4, 1.05


class Summary(msgspec.Struct, gc=False):
    requests: int
    errors: int
    hit_rate: float | None
    first_byte_p50: float | None
    first_byte_p95: float | None
    checked: int
    """Requests whose answer reported cached tokens."""
    exact: int
    """Those of them for which it was the predicted number."""


@dataclass(slots=True)
class RequestTotals:
    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    checked: int = 0
    exact: int = 0
    latencies: Counter[int] = field(default_factory=Counter)

    def add(self, record: RequestRecord) -> None:
        self.requests += 1
        if record.status >= 400:
            self.errors += record.status >= 500 or record.status == 429
            return
        reported = record.cached_tokens
        self.prompt_tokens += record.prompt_tokens
        self.cached_tokens += record.hit_tokens
        self.checked += reported is not None
        self.exact += reported == record.predicted_tokens
        # An answer that is not streamed comes all at once.
        latency = record.seconds if record.first_byte_seconds is None else record.first_byte_seconds
        self.latencies[round(math.log(max(latency / _SHORTEST, 1), _GROWTH))] += 1

    def absorb(self, other: "RequestTotals") -> None:
        self.requests += other.requests
        self.errors += other.errors
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.checked += other.checked
        self.exact += other.exact
        self.latencies.update(other.latencies)

    def summary(self) -> Summary:
        hit_rate = self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None
        median, tail = self._quantile(0.5), self._quantile(0.95)
        return Summary(self.requests, self.errors, hit_rate, median, tail, self.checked, self.exact)

    def _quantile(self, share: float) -> float | None:
        wanted = share * self.latencies.total()
        for size in sorted(self.latencies):
            if (wanted := wanted - self.latencies[size]) <= 0:
                return _SHORTEST * _GROWTH**size
        return None


class Histories:
    """The last seconds of each window, in `STEPS` steps. A request is added once, and handed on once a second."""

    def __init__(self, windows: tuple[int, ...]) -> None:
        self._steps: dict[int, deque[tuple[int, RequestTotals]]] = {window: deque(maxlen=STEPS) for window in windows}
        self._second, self._totals = 0, RequestTotals()

    def add(self, record: RequestRecord, now: float) -> None:
        if int(now) != self._second:
            self._hand_on(now)
        self._totals.add(record)

    def steps(self, window: int, now: float) -> list[RequestTotals]:
        """Oldest first. The last is still in progress."""
        self._hand_on(now)
        last, kept = int(now * STEPS // window), dict(self._steps[window])
        return [kept.get(number) or RequestTotals() for number in range(last - STEPS + 1, last + 1)]

    def _hand_on(self, now: float) -> None:
        for window, steps in self._steps.items():
            if not steps or steps[-1][0] != self._second * STEPS // window:
                steps.append((self._second * STEPS // window, RequestTotals()))
            steps[-1][1].absorb(self._totals)
        self._second, self._totals = int(now), RequestTotals()
