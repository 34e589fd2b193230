"""What each leg and each request teach, and who is told: scheduler, fleet, index, metrics, log and trace."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import msgspec

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.scorer import Scorer
from warmpod_indexer.scores import PodState
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_router.lifecycle.admission import Admission
from warmpod_router.lifecycle.aliasing import AliasResolver
from warmpod_router.lifecycle.context import CLIENT_LEFT, Leg, RequestContext, RequestRecord
from warmpod_router.lifecycle.metrics import PodCounts, RouterMetrics
from warmpod_router.lifecycle.predictions import PredictionChecker
from warmpod_router.lifecycle.token_counts import used_tokens
from warmpod_router.lifecycle.verdict import Failure, Verdict, judge_silence
from warmpod_router.live.background import wait_for_response
from warmpod_router.live.driver import Driver
from warmpod_router.live.outliers import OutlierDetector
from warmpod_router.live.responses import ResponseDirectory
from warmpod_router.protocol.usage import read_response, read_usage
from warmpod_router.scheduling.messages import Finished, FirstToken, Usage
from warmpod_router.tenants.usage import TenantUsage

log = logging.getLogger(__name__)
faults = ThrottledLog(__name__)

_DOUBTFUL = (Verdict.FAULT, Verdict.REFUSAL)


@dataclass
class Outcomes:
    fleet: Fleet
    scorer: Scorer
    driver: Driver
    outliers: OutlierDetector
    metrics: RouterMetrics
    responses: ResponseDirectory
    tasks: BackgroundTasks
    admission: Admission
    tenant_usage: TenantUsage
    aliases: AliasResolver
    keepers: Sequence[Callable[[RequestContext, RequestRecord], None]]
    log_requests: bool

    def __post_init__(self) -> None:
        self._predictions = PredictionChecker(self.fleet, self.scorer, self.metrics)
        self.fleet.subscribe(self._on_change)

    @contextmanager
    def deciding(self, context: RequestContext) -> Iterator[None]:
        """Times and traces the stages from a whole body to its scores."""
        started = context.parsing_at = time.monotonic()
        with context.span.child("score") if context.span else nullcontext():
            yield
        context.scored_at = time.monotonic()
        self.metrics.decision.observe(context.scored_at - started)

    def begin_leg(self, context: RequestContext, leg: Leg) -> None:
        if context.legs:
            self.metrics.retries.inc()
            self._end_leg(context, context.legs[-1])
        context.legs.append(leg)
        assignment, prompt = leg.assignment, context.prompt_for(leg.pod.id)
        if assignment.held_seconds:
            self.metrics.held.observe(assignment.held_seconds)
        if prompt is not None and not prompt.estimated and assignment.state is not PodState.EXACT:
            self.scorer.note_routed(assignment.pod, assignment.rank, prompt)

    def begin_answer(self, context: RequestContext, leg: Leg) -> None:
        context.status = leg.status or 200
        if leg.failure is not None:
            return
        if leg.first_output_at is not None and leg.request.stream:
            self.driver.send(FirstToken(leg.request.leg))
        leg.has_begun = True
        if context.is_stored and (response_id := _response_id(leg)):
            self.responses.remember(response_id, leg.pod.id, leg.assignment.rank, context.caller.identity)
        if not context.route.runs_model:
            return
        doubted = [earlier for earlier in context.legs[:-1] if earlier.verdict in _DOUBTFUL]
        self.outliers.answering(context.body_hash, leg.pod.id, [earlier.pod.id for earlier in doubted])
        for earlier in doubted:
            if earlier.failure and earlier.verdict is Verdict.REFUSAL:
                self._count_failure(context, earlier, earlier.failure)

    def learn(self, context: RequestContext) -> None:
        if context.legs:
            self._end_last_leg(context, context.legs[-1])
        if not context.is_followed:
            self._release(context)
        record = RequestRecord.of(context, time.monotonic())
        if record.tenant is not None:
            first_token = record.first_byte_seconds if context.request.stream else None
            refusal = None if context.legs or record.status == CLIENT_LEFT else record.error or "invalid_request"
            self.tenant_usage.add_request(
                record.tenant, self._label(context), record.held_seconds, first_token, refusal
            )
        self.metrics.ended(context, record)
        if record.alias is not None:
            self.aliases.ended(record)
        for keep in self.keepers:
            keep(context, record)
        level = logging.INFO if self.log_requests else logging.DEBUG
        if context.span is None and not log.isEnabledFor(level):
            return
        known = msgspec.to_builtins(record) | {
            "route": context.route.name,
            "attempts": len(context.legs),
            "ended_at": None,
        }
        facts = {
            name: round(fact, 4) if type(fact) is float else fact for name, fact in known.items() if fact is not None
        }
        log.log(level, "request", extra=facts)
        if context.span is not None:
            context.span.set(**facts)
            context.span.end(str(context.status) if context.status >= 500 else None)

    def _end_last_leg(self, context: RequestContext, leg: Leg) -> None:
        leg.judge()
        if leg.failure is not None and context.status == 200:
            context.status = leg.failure.error.status
        gave_up = leg.failure is None and not leg.has_begun and context.status == CLIENT_LEFT
        if gave_up and not self.outliers.has_answered_since(leg.pod.id, leg.sent_at):
            waited = time.monotonic() - leg.sent_at
            leg.failure = judge_silence(waited, leg.assignment.expected_seconds, leg.request.stream)
        self._end_leg(context, leg)
        if not context.route.runs_model:
            return
        if leg.failure is None and context.status == 200:
            self.outliers.completed(leg.pod.id)
        legs = [leg] if leg.has_begun else context.legs
        if unserved := {each.pod.id: each.verdict is Verdict.FAULT for each in legs if each.verdict in _DOUBTFUL}:
            self.outliers.unserved(context.body_hash, unserved)

    def _end_leg(self, context: RequestContext, leg: Leg) -> None:
        failure, leg.ended_at = leg.failure, time.monotonic()
        is_unfinished = context.is_background and leg.has_begun and not (leg.events and leg.events.concluded())
        if is_unfinished and (response_id := _response_id(leg)):
            leg.document = b""
            context.is_followed = True
            self.tasks.start(self._follow(context, leg, response_id))
        elif leg.has_begun and context.route.runs_model and (leg.request.prompt or leg.request.tenant):
            self._finish(context, leg, read_usage(leg.document) if leg.events is None else leg.events.usage())
        else:
            self._finish(context, leg, None)
        if counts := self.metrics.pods.get(leg.pod.id):
            counts.requests += 1
        # A refusal counts only once another pod has served the request, and the router's own overload never does.
        if failure is not None and failure.verdict is not Verdict.REFUSAL and failure.reason != "overload":
            self._count_failure(context, leg, failure)

    async def _follow(self, context: RequestContext, leg: Leg, response_id: str) -> None:
        self._finish(context, leg, await wait_for_response(self.fleet, leg.pod, response_id))
        self._release(context)

    def _finish(self, context: RequestContext, leg: Leg, usage: Usage | None) -> None:
        # A batch reports a sum over prompts, of which only one was scored.
        if usage is not None and leg.failure is None and leg.request.prompt is not None and not context.is_batch:
            leg.usage = self._predictions.check(leg, usage, context.has_choices)
        served = leg.failure is None or leg.has_begun
        if served and context.route.runs_model:
            context.used_tokens = used_tokens(context, leg, leg.usage or usage)
        output = context.used_tokens.output.tokens if context.used_tokens else None
        self.driver.send(Finished(leg.request.leg, leg.usage, served, output))

    def _release(self, context: RequestContext) -> None:
        self.admission.release(context)
        if context.caller.label is not None and context.used_tokens:
            self.tenant_usage.add_tokens(context.caller.label, self._label(context), context.used_tokens)

    def _label(self, context: RequestContext) -> str:
        """A client can ask for any name, so only one that a pod serves becomes a label."""
        model = context.request.model
        return model if model and (context.legs or self.fleet.knows(model)) else ""

    def _count_failure(self, context: RequestContext, leg: Leg, failure: Failure) -> None:
        pod, leg.is_blamed = leg.pod.id, failure.verdict is not Verdict.ABORTED
        if counts := self.metrics.pods.get(pod):
            counts.failures += 1
        self.metrics.failures.labels(failure.reason).inc()
        faults.warning("pod %s failed a request: %s", pod, failure, request_id=context.id)
        if leg.is_blamed and self.fleet.pods.get(pod) is leg.pod:
            self.fleet.report_failure(pod, down=failure.pod_is_down)

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is Change.ADDED:
            self.metrics.pods[pod.id] = PodCounts()
        elif change is Change.REMOVED:
            del self.metrics.pods[pod.id]


def _response_id(leg: Leg) -> str | None:
    return leg.events.response_id if leg.events else read_response(leg.document).id
