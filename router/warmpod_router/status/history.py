"""Finished requests, summed over time in a fixed amount of memory."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

import msgspec

STEPS = 60
# Latencies are counted in bins that grow by 5%, from 0.1 ms up.
_SHORTEST, _GROWTH = 1e-4, 1.05


class Decision(msgspec.Struct, kw_only=True, gc=False):
    """Where a request went, and how it ended. It holds no prompt text."""

    request_id: str
    model: str | None
    pod: str | None
    """None if the request was refused."""
    rank: int = 0
    status: int
    prompt_tokens: int = 0
    predicted_tokens: int = 0
    cached_tokens: int | None = None
    """What the engine reported, if it did."""
    first_byte_seconds: float | None = None
    seconds: float
    ended_at: float | None = None
    """In Unix seconds. The board sets it."""

    @property
    def hit_tokens(self) -> int:
        """The engine's own number where there is one, or else the prediction."""
        return min(self.prompt_tokens, self.predicted_tokens if self.cached_tokens is None else self.cached_tokens)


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
class Tally:
    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    checked: int = 0
    exact: int = 0
    latencies: Counter[int] = field(default_factory=Counter)

    def add(self, decision: Decision) -> None:
        self.requests += 1
        if decision.status >= 400:
            self.errors += decision.status >= 500 or decision.status == 429
            return
        reported = decision.cached_tokens
        self.prompt_tokens += decision.prompt_tokens
        self.cached_tokens += decision.hit_tokens
        self.checked += reported is not None
        self.exact += reported == decision.predicted_tokens
        # An answer that is not streamed comes all at once.
        latency = decision.seconds if decision.first_byte_seconds is None else decision.first_byte_seconds
        self.latencies[round(math.log(max(latency / _SHORTEST, 1), _GROWTH))] += 1

    def absorb(self, other: "Tally") -> None:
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


class History:
    """The last `window` seconds, in `STEPS` steps."""

    def __init__(self, window: int) -> None:
        self.step = window / STEPS
        self._tallies: deque[tuple[int, Tally]] = deque(maxlen=STEPS)

    def add(self, tally: Tally, at: float) -> None:
        number = int(at // self.step)
        if not self._tallies or self._tallies[-1][0] != number:
            self._tallies.append((number, Tally()))
        self._tallies[-1][1].absorb(tally)

    def steps(self, now: float) -> list[Tally]:
        """Oldest first. The last is still in progress."""
        last, kept = int(now // self.step), dict(self._tallies)
        return [kept.get(number) or Tally() for number in range(last - STEPS + 1, last + 1)]


class Histories:
    """One history for each window. A request costs one tally, which is handed on once a second."""

    def __init__(self, windows: tuple[int, ...]) -> None:
        self._histories = {window: History(window) for window in windows}
        self._second, self._tally = 0, Tally()

    def add(self, decision: Decision, now: float) -> None:
        if int(now) != self._second:
            self._hand_on(now)
        self._tally.add(decision)

    def steps(self, window: int, now: float) -> list[Tally]:
        self._hand_on(now)
        return self._histories[window].steps(now)

    def _hand_on(self, now: float) -> None:
        for history in self._histories.values():
            history.add(self._tally, self._second)
        self._second, self._tally = int(now), Tally()
