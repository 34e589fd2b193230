"""Checks each predicted hit against the one that the engine reports."""

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.scorer import Scorer
from warmpod_router.live.link import HitReported
from warmpod_router.live.metrics import FleetMetrics


class PredictionChecker:
    def __init__(self, fleet: Fleet, scorer: Scorer, metrics: FleetMetrics) -> None:
        self._fleet, self._scorer, self._metrics = fleet, scorer, metrics
        self._routes_with_hits: dict[str, set[str]] = {}
        """By pod, the routes on which it has reported a hit."""
        fleet.subscribe(self._on_change)

    def reports_hits(self, pod: str, route: str) -> bool:
        return route in self._routes_with_hits.get(pod, ())

    def check(self, hit: HitReported) -> None:
        if (pod := self._fleet.pods.get(hit.pod)) and pod.healthy:
            self._routes_with_hits.setdefault(hit.pod, set()).add(hit.route)
        if hit.cached_tokens is not None:
            self._metrics.compare(hit.pod, hit.predicted_tokens, hit.cached_tokens)
            if hit.indexed_tokens is not None:
                self._scorer.note_outcome(hit.pod, hit.rank, hit.indexed_tokens, hit.cached_tokens)

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in (Change.REMOVED, Change.SUSPECT):
            self._routes_with_hits.pop(pod.id, None)
