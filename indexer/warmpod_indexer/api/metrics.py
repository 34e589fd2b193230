"""Metrics of the scoring APIs."""

from prometheus_client import CollectorRegistry, Counter, Histogram

_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)


class ApiMetrics:
    def __init__(self, api: str, registry: CollectorRegistry) -> None:
        self.score_seconds = Histogram(
            f"warmpod_{api}_score_seconds",
            "Time to answer a score request, tokenizing included.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self.refusals = Counter(
            f"warmpod_{api}_refusals", "Refused API calls, by HTTP status.", ["status"], registry=registry
        )
