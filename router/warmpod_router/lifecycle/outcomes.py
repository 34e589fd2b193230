"""What each leg and each request teach, and who is told: scheduler, fleet, index, metrics, log and trace."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.scorer import Scorer
from warmpod_indexer.scores import PodState
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_router.lifecycle.context import CLIENT_LEFT, Leg, RequestContext, RequestRecord
from warmpod_router.lifecycle.metrics import PodCounts, RouterMetrics
from warmpod_router.lifecycle.verdict import Verdict
from warmpod_router.live.driver import Driver
from warmpod_router.live.outliers import OutlierDetector
from warmpod_router.protocol.usage import read_usage
from warmpod_router.scheduling.messages import Finished, FirstToken, Usage

log = logging.getLogger(__name__)
faults = ThrottledLog(__name__)


@dataclass
class Outcomes:
    fleet: Fleet
    scorer: Scorer
    driver: Driver
    outliers: OutlierDetector
    metrics: RouterMetrics
    keep: Callable[[RequestRecord], None]
    log_requests: bool
    _pods_that_report_hits: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.fleet.subscribe(self._on_change)

    def begin_leg(self, context: RequestContext, leg: Leg) -> None:
        if context.legs:
            self.metrics.retries.inc()
            self._end_leg(context, context.legs[-1])
        context.legs.append(leg)
        assignment, prompt = leg.assignment, context.prompt
        if assignment.held_seconds:
            self.metrics.held.observe(assignment.held_seconds)
        if prompt is not None and not prompt.estimated and assignment.state is not PodState.EXACT:
            self.scorer.note_routed(assignment.pod, assignment.rank, prompt)

    def begin_answer(self, leg: Leg) -> None:
        if leg.first_output_at is not None and leg.failure is None and leg.request.stream:
            self.driver.send(FirstToken(leg.request.leg))

    def learn(self, context: RequestContext) -> None:
        if context.legs:
            self._end_leg(context, context.legs[-1])
        record = RequestRecord.of(context, time.monotonic())
        self.metrics.ended(context, record)
        self.keep(record)
        level = logging.INFO if self.log_requests else logging.DEBUG
        if context.span is None and not log.isEnabledFor(level):
            return
        known = msgspec.to_builtins(record) | {"route": context.route, "attempts": len(context.legs)}
        facts = {
            name: round(fact, 4) if type(fact) is float else fact for name, fact in known.items() if fact is not None
        }
        log.log(level, "request", extra=facts)
        if context.span is not None:
            context.span.set(**facts)
            context.span.end(str(context.status) if context.status >= 500 else None)

    def _end_leg(self, context: RequestContext, leg: Leg) -> None:
        pod, failure = leg.pod.id, leg.failure
        # A batch reports a sum over prompts, of which only one was scored.
        if failure is None and context.prompt is not None and not context.is_batch:
            usage = read_usage(leg.document) if leg.events is None else leg.events.usage()
            leg.usage = usage and self._check_prediction(leg, usage)
        served = leg.first_output_at is not None or (failure is None and context.status in (200, CLIENT_LEFT))
        self.driver.send(Finished(leg.request.leg, leg.usage, served))
        counts = self.metrics.pods.get(pod) or PodCounts()
        counts.requests += 1
        if failure is None:
            if context.status == 200:
                self.outliers.clear(pod)
        elif failure.verdict is not Verdict.REFUSAL:
            counts.failures += 1
            self.metrics.failures.labels(failure.reason).inc()
            faults.warning("pod %s failed a request: %s", pod, failure, request_id=context.id)
            if failure.verdict is not Verdict.ABORTED and self.fleet.pods.get(pod) is leg.pod:
                self.fleet.report_failure(pod, down=failure.pod_is_down)
                if failure.verdict is Verdict.FAULT:
                    self.outliers.add(pod, time.monotonic())

    def _check_prediction(self, leg: Leg, usage: Usage) -> Usage:
        pod, assignment, reported = leg.pod.id, leg.assignment, usage.cached_tokens
        if reported is not None:
            if leg.pod.healthy:
                self._pods_that_report_hits.add(pod)
        elif usage.prompt_tokens is not None and pod in self._pods_that_report_hits:
            # Many vLLM versions leave the field out when it is 0, which is just when a prediction may be wrong.
            reported = 0
        else:
            return usage
        self.metrics.compare(pod, assignment.predicted_tokens, reported)
        if assignment.indexed_tokens is not None:
            self.scorer.note_outcome(pod, assignment.rank, assignment.indexed_tokens, reported)
        return usage._replace(cached_tokens=reported)

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is Change.ADDED:
            self.metrics.pods[pod.id] = PodCounts()
        elif change is Change.REMOVED:
            del self.metrics.pods[pod.id]
        if change in (Change.REMOVED, Change.SUSPECT):
            self._pods_that_report_hits.discard(pod.id)
        if change in (Change.REMOVED, Change.HEALTHY, Change.RESTARTED):
            self.outliers.clear(pod.id)
