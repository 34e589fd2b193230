"""What each tenant has used of each model, as Prometheus metrics."""

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

_FIRST_TOKEN_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)
_MOST_SERIES = 20_000


class TokenCount(NamedTuple):
    tokens: int
    is_estimate: bool


class UsedTokens(NamedTuple):
    prompt: TokenCount
    cached: TokenCount
    output: TokenCount


@dataclass(slots=True)
class _Used:
    requests: int = 0
    held_seconds: float = 0.0
    tokens: Counter[tuple[str, bool]] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    first_tokens: list[int] = field(default_factory=lambda: [0] * (len(_FIRST_TOKEN_BUCKETS) + 1))
    first_token_seconds: float = 0.0


class TenantUsage:
    def __init__(self, registry: CollectorRegistry, in_flight: Callable[[], Mapping[str, int]]) -> None:
        self._used: defaultdict[tuple[str, str], _Used] = defaultdict(_Used)
        self._in_flight = in_flight
        registry.register(self)

    def add_request(
        self, tenant: str, model: str, held_seconds: float, first_token_seconds: float | None, refusal: str | None
    ) -> None:
        used = self._of(tenant, model)
        used.requests += 1
        used.held_seconds += held_seconds
        if refusal is not None:
            used.refusals[refusal] += 1
        if first_token_seconds is not None:
            used.first_tokens[bisect_left(_FIRST_TOKEN_BUCKETS, first_token_seconds)] += 1
            used.first_token_seconds += first_token_seconds

    def add_tokens(self, tenant: str, model: str, tokens: UsedTokens) -> None:
        counter = self._of(tenant, model).tokens
        for kind, count in zip(tokens._fields, tokens, strict=True):
            counter[kind, count.is_estimate] += count.tokens

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"warmpod_router_tenant_{name}", meaning, labels=["tenant", "model", *labels])

        requests, held = (
            counter("requests", "Requests that ended."),
            counter("held_seconds", "Time that they were held."),
        )
        tokens = counter("tokens", "Tokens of requests that were served.", "kind", "source")
        refusals = counter("refusals", "Requests that the router refused.", "code")
        first = HistogramMetricFamily(
            "warmpod_router_tenant_first_token_seconds",
            "From arrival to a stream's first token.",
            labels=["tenant", "model"],
        )
        bounds = [*map(str, map(float, _FIRST_TOKEN_BUCKETS)), "+Inf"]
        for labels, used in self._used.items():
            requests.add_metric(labels, used.requests)
            held.add_metric(labels, used.held_seconds)
            for (kind, is_estimate), count in used.tokens.items():
                tokens.add_metric([*labels, kind, "estimated" if is_estimate else "reported"], count)
            for code, count in used.refusals.items():
                refusals.add_metric([*labels, code], count)
            if used.first_token_seconds:
                buckets = list(zip(bounds, itertools.accumulate(used.first_tokens), strict=True))
                first.add_metric(labels, buckets, used.first_token_seconds)
        running = GaugeMetricFamily("warmpod_router_tenant_in_flight", "Requests in progress.", labels=["tenant"])
        for tenant, count in self._in_flight().items():
            running.add_metric([tenant], count)
        yield from (requests, held, tokens, refusals, first, running)

    def _of(self, tenant: str, model: str) -> _Used:
        """Adapters come and go, so past a bound a new pair counts under no model."""
        return self._used[tenant, model if (tenant, model) in self._used or len(self._used) < _MOST_SERIES else ""]
