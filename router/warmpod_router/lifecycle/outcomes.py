"""What each leg and each request teach, and who is told: the scheduler's side, metrics, log and trace."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_router.lifecycle.admission import Admission
from warmpod_router.lifecycle.aliasing import AliasResolver
from warmpod_router.lifecycle.context import CLIENT_LEFT, Leg, RequestContext
from warmpod_router.lifecycle.metrics import RequestMetrics
from warmpod_router.lifecycle.token_counts import meant_usage, used_tokens
from warmpod_router.lifecycle.verdict import Failure, Verdict, judge_silence
from warmpod_router.live import link
from warmpod_router.live.background import wait_for_response
from warmpod_router.live.records import RequestRecord
from warmpod_router.protocol.routes import BodyKind
from warmpod_router.protocol.usage import read_response, read_usage
from warmpod_router.scheduling.messages import Cancelled, Finished, FirstToken, TransferFailed, Usage

log = logging.getLogger(__name__)
faults = ThrottledLog(__name__)

_DOUBTFUL = (Verdict.FAULT, Verdict.REFUSAL)


@dataclass
class Outcomes:
    fleet: Fleet
    scheduler: link.SchedulerLink
    metrics: RequestMetrics
    tasks: BackgroundTasks
    admission: Admission
    aliases: AliasResolver
    log_requests: bool

    @contextmanager
    def deciding(self, context: RequestContext) -> Iterator[None]:
        """Times and traces the stages from a whole body to its scores. A hold that follows is left out."""
        started = context.parsing_at = time.monotonic()
        try:
            if context.span is None:
                yield
            else:
                with context.span.child("score") as span:
                    try:
                        yield
                    finally:
                        if context.scored_at:
                            span.end(seconds_ago=time.monotonic() - context.scored_at)
        finally:
            if context.scored_at:
                self.metrics.decision.observe(context.scored_at - started)

    def begin_leg(self, context: RequestContext, leg: Leg) -> None:
        if context.legs:
            self.metrics.retries.inc()
            self._end_leg(context, context.legs[-1])
        context.legs.append(leg)
        if leg.assignment.held_seconds:
            self.metrics.held.observe(leg.assignment.held_seconds)

    def begin_answer(self, context: RequestContext, leg: Leg) -> None:
        context.status = leg.status or 200
        if leg.failure is not None:
            return
        if leg.first_output_at is not None and leg.request.stream:
            self.scheduler.send(FirstToken(leg.request.leg))
        leg.has_begun = True
        if context.is_stored and (stored := _response_id(leg)):
            self.scheduler.send(link.ResponseStored(stored, leg.pod.id, leg.assignment.rank, context.caller.identity))
        if not context.route.runs_model:
            return
        doubted = [earlier for earlier in _with_prefills(context.legs[:-1]) if earlier.verdict in _DOUBTFUL]
        pods = [earlier.pod.id for earlier in doubted]
        self.scheduler.send(link.Answering(context.number, context.body_hash, leg.pod.id, pods))
        for earlier in doubted:
            if earlier.failure and earlier.verdict is Verdict.REFUSAL:
                self._count_failure(context, earlier, earlier.failure)

    def end_prefill(self, context: RequestContext, leg: Leg) -> None:
        """For the prefill leg of a split request, with or without its answer."""
        failure, leg.ended_at = leg.failure, time.monotonic()
        usage = read_usage(leg.document) if leg.status and failure is None else None
        if usage:
            leg.first_output_at = leg.ended_at
            self._check_hit(context, leg, usage)
        if leg.status or failure:  # Otherwise it ends with its decode leg.
            self.scheduler.send(Finished(leg.request.leg, leg.usage or usage, failure is None))
        self.scheduler.send(link.LegEnded(leg.pod.id, usage is not None))
        if failure is not None and failure.verdict is not Verdict.REFUSAL and failure.reason != "overload":
            self._count_failure(context, leg, failure)

    def learn(self, context: RequestContext) -> None:
        now = time.monotonic()
        for leg in context.legs[-1:]:
            leg.judge()
            if leg.failure is not None and context.status == 200:
                context.status = leg.failure.error.status
            gave_up = leg.failure is None and not leg.has_begun and context.status == CLIENT_LEFT
            awaited = leg.prefill if leg.prefill and not leg.is_sent else leg
            expected = awaited.assignment.expected_seconds
            if gave_up and (silence := judge_silence(now - leg.sent_at, expected, leg.request.stream)):
                self.tasks.start(self._learn_of_silence(context, awaited, silence))
                return
        self._end_request(context, now)

    async def _learn_of_silence(self, context: RequestContext, leg: Leg, silence: Failure) -> None:
        """A pod that has answered another request meanwhile is only busy."""
        if (await self.scheduler.pod_record(link.AskPodRecord(leg.pod.id))).answered_at <= leg.sent_at:
            leg.failure = silence
        self._end_request(context, time.monotonic())

    def _end_request(self, context: RequestContext, now: float) -> None:
        if context.legs:
            self._end_last_leg(context, context.legs[-1], now)
        if not context.is_followed:
            self.admission.release(context)
        past, tenant = context.past(now), context.caller.tenant
        self.metrics.ended(context, record := past.record)
        if record.alias is not None:
            self.aliases.ended(record)
        has_prompt, is_stream = context.route.body is BodyKind.PROMPT, context.request.stream
        name, used = tenant.name if tenant else None, context.used_tokens
        self.scheduler.send(
            link.RequestEnded(context.number, past, name, has_prompt, is_stream, used, context.conversation)
        )
        level = logging.INFO if self.log_requests else logging.DEBUG
        if context.span is not None or log.isEnabledFor(level):
            _log_and_trace(context, record, level)

    def _end_last_leg(self, context: RequestContext, leg: Leg, now: float) -> None:
        runs_model = context.route.runs_model
        self._end_leg(context, leg, is_complete=runs_model and leg.failure is None and context.status == 200)
        leg.ended_at = now
        if runs_model and not (leg.has_begun and leg.failure is None):
            legs = [leg] if leg.has_begun else _with_prefills(context.legs)
            if unserved := {each.pod.id: each.verdict is Verdict.FAULT for each in legs if each.verdict in _DOUBTFUL}:
                self.scheduler.send(link.Unserved(context.body_hash, unserved))

    def _end_leg(self, context: RequestContext, leg: Leg, is_complete: bool = False) -> None:
        failure, leg.ended_at = leg.failure, time.monotonic()
        if (prefill := leg.prefill) is not None:
            if prefill.ended_at is None:
                if prefill.task:
                    prefill.task.cancel()
                self.end_prefill(context, prefill)
            if failure and leg.is_excused:
                if failure.reason == "transfer":
                    self.scheduler.send(TransferFailed(leg.request.leg))
                    self._count_failure(context, prefill, failure)
                self.scheduler.send(Cancelled(leg.request.leg))
                return
        is_unfinished = context.is_background and leg.has_begun and not (leg.events and leg.events.concluded())
        if is_unfinished and (response_id := _response_id(leg)):
            leg.document = b""
            context.is_followed = True
            self.tasks.start(self._follow(context, leg, response_id))
        elif leg.has_begun and context.route.runs_model and (leg.request.prompt or leg.request.tenant):
            self._finish(context, leg, read_usage(leg.document) if leg.events is None else leg.events.usage())
        else:
            self._finish(context, leg, None)
        self.scheduler.send(link.LegEnded(leg.pod.id, is_complete))
        # A refusal counts only once another pod has served the request, and the router's own overload never does.
        if failure is not None and failure.verdict is not Verdict.REFUSAL and failure.reason != "overload":
            self._count_failure(context, leg, failure)

    async def _follow(self, context: RequestContext, leg: Leg, response_id: str) -> None:
        self._finish(context, leg, await wait_for_response(self.fleet, leg.pod, response_id))
        self.admission.release(context)

    def _finish(self, context: RequestContext, leg: Leg, usage: Usage | None) -> None:
        if usage is not None and leg.prefill:
            leg.usage = self._with_prefill_hit(context, leg.prefill, usage)
        elif usage is not None and leg.failure is None:
            self._check_hit(context, leg, usage)
        served = leg.failure is None or leg.has_begun
        if served and context.route.runs_model:
            context.used_tokens = used_tokens(context, leg, leg.usage or usage)
        output = context.used_tokens.output.tokens if context.used_tokens else None
        self.scheduler.send(Finished(leg.request.leg, leg.usage, served, output))

    def _check_hit(self, context: RequestContext, leg: Leg, usage: Usage) -> None:
        # A batch reports a sum over prompts, of which only one was scored.
        if leg.request.prompt is not None and not context.is_batch:
            leg.usage = meant_usage(leg, usage, context.has_choices)
            if (cached := leg.usage.cached_tokens) is not None or usage.cached_tokens is not None:
                given = leg.assignment
                expected = given.predicted_tokens, given.indexed_tokens
                self.scheduler.send(link.HitReported(given.pod, given.rank, leg.request.route, *expected, cached))

    def _with_prefill_hit(self, context: RequestContext, prefill: Leg, usage: Usage) -> Usage:
        """A decode pod reports the prefill pod's hit, or else the whole prompt, which no hit can be."""
        if prefill.status is None and (usage.cached_tokens or 0) < (usage.prompt_tokens or 0):
            self._check_hit(context, prefill, usage)  # The prefill pod's own answer was not seen.
        return usage._replace(cached_tokens=prefill.usage.cached_tokens if prefill.usage else None)

    def _count_failure(self, context: RequestContext, leg: Leg, failure: Failure) -> None:
        pod, leg.is_blamed = leg.pod.id, failure.verdict is not Verdict.ABORTED
        faults.warning("pod %s failed a request: %s", pod, failure, request_id=context.id)
        is_blamed = leg.is_blamed and self.fleet.pods.get(pod) is leg.pod  # A new pod may have its address by now.
        self.scheduler.send(link.LegFailed(pod, failure.reason, is_blamed, failure.pod_is_down))


def _log_and_trace(context: RequestContext, record: RequestRecord, level: int) -> None:
    known = msgspec.to_builtins(record) | {"route": context.route.name, "attempts": len(context.legs), "ended_at": None}
    facts = {name: round(fact, 4) if type(fact) is float else fact for name, fact in known.items() if fact is not None}
    log.log(level, "request", extra=facts)
    if context.span is not None:
        context.span.set(**facts)
        context.span.end(str(context.status) if context.status >= 500 else None)


def _with_prefills(legs: list[Leg]) -> list[Leg]:
    return [each for leg in legs for each in (leg.prefill, leg) if each]


def _response_id(leg: Leg) -> str | None:
    return leg.events.response_id if leg.events else read_response(leg.document).id
