"""What is learned from a request's end, and who is told: ledger, fleet, index, metrics, log, trace and status page."""

import logging
import time

import msgspec

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.scorer import Scorer
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_router.decision.request import Usage
from warmpod_router.flight import CLIENT_LEFT, Flight, Placement
from warmpod_router.metrics import PodCounts, RouterMetrics
from warmpod_router.status import Decision, StatusBoard
from warmpod_router.strikes import Strikes

log = logging.getLogger(__name__)
faults = ThrottledLog(__name__)


class Outcomes:
    def __init__(
        self,
        fleet: Fleet,
        scorer: Scorer,
        strikes: Strikes,
        metrics: RouterMetrics,
        board: StatusBoard,
        log_requests: bool,
    ) -> None:
        self._fleet = fleet
        self._scorer = scorer
        self._strikes = strikes
        self._metrics = metrics
        self._board = board
        self._log_level = logging.INFO if log_requests else logging.DEBUG
        self._pods_that_report_hits: set[str] = set()
        fleet.subscribe(self._on_change)

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is Change.ADDED:
            self._metrics.pods[pod.id] = PodCounts()
        elif change is Change.REMOVED:
            del self._metrics.pods[pod.id]
        if change in (Change.REMOVED, Change.SUSPECT):
            self._pods_that_report_hits.discard(pod.id)
        if change in (Change.REMOVED, Change.HEALTHY, Change.RESTARTED):
            self._strikes.clear(pod.id)

    def left_pod(self, flight: Flight, placement: Placement) -> None:
        """The request is no longer load on that pod."""
        ticket, failure = placement.ticket, placement.failure
        if placement.prefill_check is not None:
            placement.prefill_check.cancel()
        if flight.is_batch:
            flight.usage = None  # It is a sum over prompts, of which only one was scored.
        if failure is None and flight.usage is not None and flight.prompt is not None:
            flight.usage = self._check_prediction(placement, flight.usage)
        served = flight.first_byte_at is not None or (failure is None and flight.status in (200, CLIENT_LEFT))
        ticket.finish(time.monotonic(), flight.usage, failed=not served)
        counts = self._metrics.pods.get(placement.pod.id) or PodCounts()
        counts.requests += 1
        if failure is None:
            if flight.status == 200:
                self._strikes.clear(placement.pod.id)
            return
        counts.failures += 1
        self._metrics.failures.labels(failure.reason).inc()
        faults.warning("pod %s failed a request: %s", placement.pod.id, failure, request_id=flight.id)
        if failure.reason != "shutdown" and self._fleet.pods.get(placement.pod.id) is placement.pod:
            self._fleet.report_failure(placement.pod.id, down=failure.pod_is_down)
            if failure.error.status >= 500:
                self._strikes.add(placement.pod.id, time.monotonic())

    def _check_prediction(self, placement: Placement, usage: Usage) -> Usage:
        pod, ticket = placement.pod.id, placement.ticket
        reported = usage.cached_tokens
        if reported is not None:
            if placement.pod.healthy:
                self._pods_that_report_hits.add(pod)
        elif usage.prompt_tokens is not None and pod in self._pods_that_report_hits:
            # Many vLLM versions leave the field out when it is 0, which is just when a prediction may be wrong.
            reported = 0
        else:
            return usage
        self._metrics.compare(pod, ticket.predicted_tokens, reported)
        if ticket.indexed_tokens is not None:
            self._scorer.note_outcome(pod, ticket.rank, ticket.indexed_tokens, reported)
        return usage._replace(cached_tokens=reported)

    def ended(self, flight: Flight) -> None:
        now, placement = time.monotonic(), flight.placement
        self._metrics.ended(flight, now)
        ticket = placement and placement.ticket
        decision = Decision(
            request_id=flight.id,
            model=flight.model,
            pod=ticket.pod if ticket else None,
            rank=ticket.rank if ticket else 0,
            status=flight.status,
            prompt_tokens=ticket.prompt_tokens if ticket and flight.prompt else 0,
            predicted_tokens=ticket.predicted_tokens if ticket else 0,
            cached_tokens=flight.usage.cached_tokens if flight.usage else None,
            first_byte_seconds=None if flight.first_byte_at is None else flight.first_byte_at - flight.arrived_at,
            seconds=now - flight.arrived_at,
        )
        self._board.record(decision)
        if flight.span is not None or log.isEnabledFor(self._log_level):
            self._describe(flight, decision)

    def _describe(self, flight: Flight, decision: Decision) -> None:
        known = msgspec.to_builtins(decision) | {
            "route": flight.path,
            "attempts": flight.attempts,
            "error": flight.refusal,
        }
        facts = {
            name: round(fact, 4) if type(fact) is float else fact for name, fact in known.items() if fact is not None
        }
        log.log(self._log_level, "request", extra=facts)
        if flight.span is not None:
            flight.span.set(**facts)
            flight.span.end(str(flight.status) if flight.status >= 500 else None)
