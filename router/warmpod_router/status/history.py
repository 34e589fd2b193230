"""Finished requests, summed over time in a bounded amount of memory."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from msgspec.structs import astuple

from warmpod_router.live.records import RequestRecord
from warmpod_router.scheduling.state.account import TokenAccount

STEPS = 60
# Latencies are counted in bins that grow by 5%, from 0.1 ms up.
_SHORTEST, _GROWTH = 1e-4, 1.05
_MOST_REFUSAL_KINDS = 24
_REFUSALS_OF_SERVED_MODELS = ("overloaded", "displaced", "held_too_long", "tenant_tokens_per_minute")

_Key = TypeVar("_Key")
_Counts = TypeVar("_Counts", bound=msgspec.Struct)
Refusal = tuple[int, str | None, str | None]
"""A status, an error code, and the model that was asked for."""


class Summary(msgspec.Struct, gc=False):
    requests: int
    errors: int
    answered: int
    """Requests with a prompt that a pod answered."""
    hit_rate: float | None
    first_byte_p50: float | None
    first_byte_p95: float | None
    checked: int
    """Those of them whose answer reported cached tokens. The others count with their prediction."""
    exact: int
    """Those of the checked ones for which it was the predicted number."""


class TargetTotals(msgspec.Struct, gc=False):
    requests: int = 0
    failures: int = 0
    retries: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    unchecked: int = 0


class TenantTotals(msgspec.Struct, gc=False):
    requests: int = 0
    refused: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimates: int = 0
    """Answers whose tokens the router estimated."""
    held_seconds: float = 0.0
    streams: int = 0
    first_token_seconds: float = 0.0

    def add(self, record: RequestRecord) -> None:
        self.requests += 1
        self.refused += record.pod is None and record.status != 499
        self.held_seconds += record.held_seconds
        if record.output_tokens is not None:
            self.prompt_tokens += record.prompt_tokens
            self.cached_tokens += record.hit_tokens
            self.output_tokens += record.output_tokens
            self.estimates += bool(record.is_estimate)
        if record.first_byte_seconds is not None:
            self.streams += 1
            self.first_token_seconds += record.first_byte_seconds


def added(kind: type[_Counts], parts: Iterable[_Counts]) -> _Counts:
    return kind(*map(sum, zip(*map(astuple, parts), strict=True)))


@dataclass(slots=True)
class RequestTotals:
    counts: Counter[str] = field(default_factory=Counter)
    latencies: Counter[int] = field(default_factory=Counter)
    refusals: Counter[Refusal] = field(default_factory=Counter)
    account: TokenAccount = field(default_factory=TokenAccount)
    targets: defaultdict[tuple[str, int], TargetTotals] = field(default_factory=lambda: defaultdict(TargetTotals))
    tenants: defaultdict[tuple[str, str | None], TenantTotals] = field(
        default_factory=lambda: defaultdict(TenantTotals)
    )
    """By tenant and model."""

    def add(self, record: RequestRecord, computed_on: tuple[str, int] | None = None) -> None:
        """`computed_on` is the prefill pod of a split request, and its rank."""
        counts, reported = self.counts, record.cached_tokens
        if record.tenant is not None:
            # Clients choose the names of models that no pod serves.
            is_served = record.pod is not None or record.error in _REFUSALS_OF_SERVED_MODELS
            self.tenants[record.tenant, record.model if is_served else None].add(record)
        counts["requests"] += 1
        if record.status >= 400:
            counts["errors"] += record.status >= 500 or record.status == 429
            if record.pod is None and record.status != 499:
                self._count_refusal((record.status, record.error, record.model), 1)
            return
        # An answer that is not streamed comes all at once.
        latency = record.seconds if record.first_byte_seconds is None else record.first_byte_seconds
        self.latencies[round(math.log(max(latency / _SHORTEST, 1), _GROWTH))] += 1
        if record.pod is not None and record.prompt_tokens:
            counts["answered"] += 1
            counts["prompt_tokens"] += record.prompt_tokens
            counts["cached_tokens"] += (hit := record.hit_tokens)
            counts["checked"] += reported is not None
            counts["exact"] += reported == record.predicted_tokens
            target = self.targets[computed_on or (record.pod, record.rank)]
            target.prompt_tokens += record.prompt_tokens
            target.cached_tokens += hit
            target.unchecked += reported is None

    def absorb(self, other: "RequestTotals") -> None:
        """Adds all but the targets and the tenants, which are many."""
        self.counts.update(other.counts)
        self.latencies.update(other.latencies)
        self.account = added(TokenAccount, (self.account, other.account))
        for refusal, count in other.refusals.items():
            self._count_refusal(refusal, count)

    def summary(self) -> Summary:
        counts = self.counts
        hit_rate = counts["cached_tokens"] / counts["prompt_tokens"] if counts["prompt_tokens"] else None
        requests = counts["requests"], counts["errors"], counts["answered"]
        return Summary(
            *requests, hit_rate, self._quantile(0.5), self._quantile(0.95), counts["checked"], counts["exact"]
        )

    def _count_refusal(self, refusal: Refusal, count: int) -> None:
        """Clients choose the names, so only the first few are kept."""
        has_room = refusal in self.refusals or len(self.refusals) < _MOST_REFUSAL_KINDS
        self.refusals[refusal if has_room else (*refusal[:2], None)] += count

    def _quantile(self, share: float) -> float | None:
        wanted = share * self.latencies.total()
        for size in sorted(self.latencies):
            if (wanted := wanted - self.latencies[size]) <= 0:
                return _SHORTEST * _GROWTH**size
        return None


def merged(kind: type[_Counts], tables: Iterable[Mapping[_Key, _Counts]]) -> dict[_Key, _Counts]:
    parts = defaultdict(list)
    for table in tables:
        for key, totals in table.items():
            parts[key].append(totals)
    return {key: added(kind, totals) for key, totals in parts.items()}


class Histories:
    """The last seconds of each window, in `STEPS` steps. A request is added once, and handed on once a second."""

    def __init__(self, windows: tuple[int, ...]) -> None:
        self._steps: dict[int, deque[tuple[int, RequestTotals]]] = {window: deque(maxlen=STEPS) for window in windows}
        self._second, self._totals = 0, RequestTotals()

    def current(self, now: float) -> RequestTotals:
        if int(now) != self._second:
            self._hand_on(now)
        return self._totals

    def steps(self, window: int, now: float) -> list[RequestTotals]:
        """Oldest first. The last is still in progress."""
        self._hand_on(now)
        last, kept = int(now * STEPS // window), dict(self._steps[window])
        return [kept.get(number) or RequestTotals() for number in range(last - STEPS + 1, last + 1)]

    def _hand_on(self, now: float) -> None:
        for window, steps in self._steps.items():
            if not steps or steps[-1][0] != self._second * STEPS // window:
                steps.append((self._second * STEPS // window, RequestTotals()))
            (step := steps[-1][1]).absorb(self._totals)
            for target, totals in self._totals.targets.items():
                step.targets[target] = added(TargetTotals, (step.targets[target], totals))
            for tenant, used in self._totals.tenants.items():
                step.tenants[tenant] = added(TenantTotals, (step.tenants[tenant], used))
        self._second, self._totals = int(now), RequestTotals()
