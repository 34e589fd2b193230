"""Checks each predicted hit against the one that the engine reports."""

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.scorer import Scorer
from warmpod_router.lifecycle.context import Leg
from warmpod_router.lifecycle.metrics import RouterMetrics
from warmpod_router.scheduling.messages import Usage


class PredictionChecker:
    def __init__(self, fleet: Fleet, scorer: Scorer, metrics: RouterMetrics) -> None:
        self._scorer, self._metrics = scorer, metrics
        self._routes_with_hits: dict[str, set[str]] = {}
        """By pod, the routes on which it has reported a hit."""
        fleet.subscribe(self._on_change)

    def check(self, leg: Leg, usage: Usage, has_choices: bool) -> Usage:
        """Returns the usage with the hit that the engine meant, or with none if it tells nothing of this prompt."""
        pod, assignment, reported = leg.pod.id, leg.assignment, usage.cached_tokens
        if reported is not None:
            if leg.pod.healthy:
                self._routes_with_hits.setdefault(pod, set()).add(leg.request.route)
        elif usage.prompt_tokens is not None and leg.request.route in self._routes_with_hits.get(pod, ()):
            # Many vLLM versions leave the field out when it is 0, which is just when a prediction may be wrong.
            reported = 0
        else:
            return usage
        if has_choices and reported > assignment.predicted_tokens:
            return usage._replace(cached_tokens=None)  # A later choice has hit the blocks of the first.
        self._metrics.compare(pod, assignment.predicted_tokens, reported)
        if assignment.indexed_tokens is not None:
            self._scorer.note_outcome(pod, assignment.rank, assignment.indexed_tokens, reported)
        return usage._replace(cached_tokens=reported)

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in (Change.REMOVED, Change.SUSPECT):
            self._routes_with_hits.pop(pod.id, None)
