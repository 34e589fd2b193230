"""The stages of a request. The proxy and the endpoint picker both run them."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from msgspec.structs import replace

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.tracing import Tracer, current_span
from warmpod_router.lifecycle.admission import Admission
from warmpod_router.lifecycle.authenticator import Authenticator
from warmpod_router.lifecycle.budget import MemoryBudget, Reservation
from warmpod_router.lifecycle.context import REQUEST_ID_HEADER, Exchange, Leg, RequestContext, request_id
from warmpod_router.lifecycle.intake import Intake
from warmpod_router.lifecycle.leg_body import write_body
from warmpod_router.lifecycle.outcomes import Outcomes
from warmpod_router.lifecycle.prompts import PromptReader, next_stage
from warmpod_router.lifecycle.split import SplitSender, retry_after_split
from warmpod_router.lifecycle.verdict import Verdict, stalled_client
from warmpod_router.lifecycle.watchdog import Stalled, Watchdog
from warmpod_router.live.link import AskPodRecord, AwaitModel, Schedule, SchedulerLink
from warmpod_router.protocol import cors
from warmpod_router.protocol.errors import NO_POD, held_too_long
from warmpod_router.protocol.routes import BodyKind, Route
from warmpod_router.scheduling.messages import Submit
from warmpod_router.scheduling.scheduler import Eligible
from warmpod_router.settings import RouterSettings

_MOST_LEGS = 3


@dataclass(kw_only=True)
class Pipeline:
    settings: RouterSettings
    authenticator: Authenticator
    admission: Admission
    budget: MemoryBudget
    intake: Intake
    prompts: PromptReader
    scheduler: SchedulerLink
    eligible: Eligible
    outcomes: Outcomes
    watchdog: Watchdog
    tracer: Tracer | None
    numbers: Iterator[int]
    """For requests and for legs. No two front ends have one in common."""
    in_flight: int = 0
    draining: bool = False

    async def serve(self, route: Route, exchange: Exchange) -> None:
        """Takes one request from its headers to its last byte."""
        context, intake = self._begin(route, exchange), self.intake
        try:
            context.caller = self.authenticator.authenticate(exchange.headers)
            await self.admission.admit(context)
            exchange.accept()
            with self.watchdog.watch() as watch:
                await intake.read(context, exchange, watch)
                await self.admission.wait_for_cpu()
                await (self._decide_with_pods if self.settings.wait_for_pods else self._decide)(context, exchange)
            leg = await self._send(context, exchange)
            await exchange.relay(context, leg)
        except (ApiError, Stalled) as error:
            refusal = error if isinstance(error, ApiError) else stalled_client(error)
            context.status, context.refusal = refusal.status, refusal.code
            exchange.refuse(context, refusal)
            _free_frames(error)
        except Exception:
            context.status = 500
            raise
        finally:
            self.in_flight -= 1
            context.memory.resize(0)
            self.outcomes.learn(context)

    def can_retry(self, context: RequestContext) -> bool:
        return len(context.legs) < _MOST_LEGS and bool(self.eligible(_retry_of(context.legs[-1])))

    def _begin(self, route: Route, exchange: Exchange) -> RequestContext:
        header = exchange.headers.get
        trace = header("traceparent"), header("tracestate")
        span = self.tracer.start(f"{route.method} {route.name}", *trace) if self.tracer else None
        self.in_flight += 1
        name = request_id(header(REQUEST_ID_HEADER))
        context = RequestContext(name, next(self.numbers), route, span, Reservation(self.budget))
        context.cors_headers = cors.answer_headers(self.settings.cors_origin, exchange.headers)
        return context

    async def _decide(self, context: RequestContext, exchange: Exchange) -> None:
        """From a whole body to its first leg."""
        with self.outcomes.deciding(context):
            async with self.intake.room_to_parse(context):
                await self.prompts.tokenize(context, await self.intake.parse(context, exchange.headers))
            await self.prompts.key(context)
            await self._schedule(context, context.request, exchange)

    async def _decide_with_pods(self, context: RequestContext, exchange: Exchange) -> None:
        """A request that finds no pod waits for one, and starts again: how it is read depends on its pods."""
        body, body_hash, request = context.body, context.body_hash, replace(context.request)
        try:
            return await self._decide(context, exchange)
        except ApiError as error:
            if error.code != NO_POD:
                raise
            _free_frames(error)
        context.body, context.body_hash, context.scored_at = body, body_hash, None
        context.memory.resize(len(body))
        started, alias = time.monotonic(), self.intake.aliases.by_name.get(context.alias or "")
        models = tuple(model for model, weight in alias.weights if weight) if alias else ()
        try:
            await self.scheduler.await_model(
                AwaitModel(context.number, context.request.model, is_held=True, alternatives=models)
            )
        finally:
            context.held_seconds += time.monotonic() - started
        context.request = request
        return await self._decide(context, exchange)

    async def _schedule(self, context: RequestContext, request: Submit, exchange: Exchange) -> None:
        """Adds a leg, which ends the one before it, or raises `ApiError`."""
        subset, reachable = context.request.subset, exchange.reachable()
        if reachable is not None:
            subset = reachable if subset is None else subset & reachable
        # Where the first token is not seen, the scheduler learns of the prefill's end from the index.
        stream = request.stream and exchange.sees_tokens(context)
        request = replace(request, leg=next(self.numbers), subset=subset, stream=stream)
        has_prompt, span = context.route.body is BodyKind.PROMPT, context.span and current_span()
        question = Schedule(
            context.number,
            request,
            context.body_hash,
            context.prompts,
            has_prompt,
            context.guessed_tokens,
            span.traceparent if span else None,
        )
        started, context.prompts = time.monotonic(), []
        try:
            # The scheduler bounds a hold only without tenants.
            async with asyncio.timeout(self.settings.first_byte_timeout) if request.tenant else nullcontext():
                scheduled = await self.scheduler.schedule(question)
            started = max(started, scheduled.scored_at)
        except TimeoutError:
            raise held_too_long(self.settings.first_byte_timeout) from None
        finally:
            context.scored_at = context.scored_at or started
            context.held_seconds += time.monotonic() - started
        pod = self.scheduler.pod(scheduled.assignment.pod)
        leg = Leg(request, scheduled.assignment, pod, scheduled.reports_hits)
        if prefill := scheduled.assignment.prefill:
            asked = replace(request, leg=prefill.leg, stream=False)
            leg.prefill = Leg(asked, prefill, self.scheduler.pod(prefill.pod), scheduled.reports_hits)
        self.outcomes.begin_leg(context, leg)

    async def _send(self, context: RequestContext, exchange: Exchange) -> Leg:
        """Returns the leg whose answer the client gets. Until then the client has seen nothing, so legs may fail."""
        await next_stage()
        while True:
            if (leg := context.legs[-1]).prefill:
                await SplitSender(self.outcomes, self.watchdog).send(context, leg, leg.prefill, exchange)
            else:
                await write_body(context, leg, self.intake.fleet)
                await exchange.send(context, leg)
            leg.body = b""
            leg.judge()
            if leg.failure is None or not await self._is_worth_a_retry(context, leg):
                break
            try:
                await self._schedule(context, _retry_of(leg), exchange)
            except ApiError:
                break
        if leg.status is None and leg.failure is not None:
            raise leg.failure.error
        self.outcomes.begin_answer(context, leg)
        context.drop_request()
        return leg

    async def _is_worth_a_retry(self, context: RequestContext, leg: Leg) -> bool:
        if leg.verdict is Verdict.REFUSAL:
            # One refusal is the client's mistake. A pod that refuses twice in a row is checked against another.
            return len(context.legs) == 1 and (await self.scheduler.pod_record(AskPodRecord(leg.pod.id))).is_failing
        return leg.verdict in (Verdict.FAULT, Verdict.BUSY) and len(context.legs) < _MOST_LEGS


def _retry_of(leg: Leg) -> Submit:
    if leg.prefill and (retry := retry_after_split(leg, leg.prefill)):
        return retry
    request = leg.request
    if request.retry:  # The last try depends on one pod only.
        request = replace(request, may_split=False)
    if leg.failure and leg.failure.reason == "broken" and not request.retry:
        # A kept-alive connection can break on a good pod, so a lone pod is tried again.
        return replace(request, avoided=request.avoided | {leg.pod.id}, retry=True)
    return replace(request, excluded=request.excluded | {leg.pod.id}, retry=True)


def _free_frames(error: BaseException | None) -> None:
    """A traceback holds the body in its frames, and in a cycle it would stay until the next full collection."""
    while error is not None:
        error.__traceback__, error = None, error.__context__
