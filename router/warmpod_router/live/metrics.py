"""Metrics of the pods' load and of the predictions. Labels are fixed words, and the pods of the fleet."""

from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_router.live.outliers import OutlierDetector
from warmpod_router.scheduling.scheduler import FleetScheduler

UNSCORED_REASONS = ("no_tokens", "indexer_unavailable")
FAILURE_REASONS = ("connect", "broken", "timeout", "frozen", "status", "shutdown", "transfer")


@dataclass(slots=True)
class PodCounts:
    requests: int = 0
    failures: int = 0
    exact: int = 0
    too_high: int = 0
    too_low: int = 0
    error_tokens: int = 0


class FleetMetrics:
    def __init__(
        self, registry: CollectorRegistry, fleet: Fleet, scheduler: FleetScheduler, outliers: OutlierDetector
    ) -> None:
        self._scheduler = scheduler
        self.pods: dict[str, PodCounts] = {}
        """One entry for each pod of the fleet."""

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"warmpod_router_{name}", meaning, labels, registry=registry)

        self.failures = counter("failures", "Attempts that a pod did not complete.", "reason")
        self.unscored = counter("unscored_requests", "Prompts that were routed without a score.", "reason")
        for family, reasons in ((self.failures, FAILURE_REASONS), (self.unscored, UNSCORED_REASONS)):
            for reason in reasons:
                family.labels(reason)
        ejected = Gauge("warmpod_router_pods_set_aside", "Pods ejected as outliers.", registry=registry)
        ejected.set_function(lambda: len(outliers.ejected()))
        registry.register(self)
        fleet.subscribe(self._on_change)

    def compare(self, pod: str, predicted: int, reported: int) -> None:
        if (counts := self.pods.get(pod)) is not None:
            counts.exact += predicted == reported
            counts.too_high += predicted > reported
            counts.too_low += predicted < reported
            counts.error_tokens += abs(predicted - reported)

    def collect(self) -> Iterable[Metric]:
        account = CounterMetricFamily(
            "warmpod_router_prompt_tokens", "Prompt tokens, by why they were or were not cached.", labels=["outcome"]
        )
        for outcome, tokens in msgspec.structs.asdict(self._scheduler.ledger.account).items():
            account.add_metric([outcome], tokens)
        yield account
        yield GaugeMetricFamily("warmpod_router_held", "Requests held in the router.", len(self._scheduler.queue.legs))
        yield from self._load()
        yield from self._pod_counts()

    def _load(self) -> Iterable[Metric]:
        labels = ["pod", "rank"]
        in_flight = GaugeMetricFamily("warmpod_router_pod_in_flight", "Requests on a pod now.", labels=labels)
        queued = GaugeMetricFamily("warmpod_router_pod_queued_tokens", "Their tokens not yet prefilled.", labels=labels)
        for target in self._scheduler.ledger.targets():
            in_flight.add_metric([target.pod, str(target.rank)], target.in_flight)
            queued.add_metric([target.pod, str(target.rank)], target.queued_tokens)
        return in_flight, queued

    def _pod_counts(self) -> Iterable[Metric]:
        def family(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"warmpod_router_{name}", meaning, labels=["pod", *labels])

        requests = family("pod_requests", "Requests sent to a pod.")
        failures = family("pod_failures", "Those that it did not complete.")
        predictions = family("predictions", "Predicted hits, against the engine's cached_tokens.", "result")
        error = family("prediction_error_tokens", "The sum of the differences, whatever their sign.")
        for pod, counts in self.pods.items():
            requests.add_metric([pod], counts.requests)
            failures.add_metric([pod], counts.failures)
            error.add_metric([pod], counts.error_tokens)
            for result in ("exact", "too_high", "too_low"):
                predictions.add_metric([pod, result], getattr(counts, result))
        return requests, failures, predictions, error

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is Change.ADDED:
            self.pods[pod.id] = PodCounts()
        elif change is Change.REMOVED:
            del self.pods[pod.id]
