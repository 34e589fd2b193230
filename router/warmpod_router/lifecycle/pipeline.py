"""The stages of a request. The proxy and the endpoint picker both run them."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.tracing import Tracer
from warmpod_router.lifecycle.authenticator import Authenticator
from warmpod_router.lifecycle.budget import MemoryBudget, Reservation
from warmpod_router.lifecycle.context import REQUEST_ID_HEADER, Exchange, Leg, RequestContext, request_id
from warmpod_router.lifecycle.intake import Intake
from warmpod_router.lifecycle.leg_body import write_body
from warmpod_router.lifecycle.outcomes import Outcomes
from warmpod_router.lifecycle.prompts import PromptScorer, next_stage
from warmpod_router.lifecycle.verdict import Verdict, stalled_client
from warmpod_router.lifecycle.watchdog import Stalled, Watchdog
from warmpod_router.live.driver import Driver
from warmpod_router.protocol import cors
from warmpod_router.protocol.errors import out_of_cpu, try_later
from warmpod_router.protocol.routes import Route
from warmpod_router.scheduling.messages import Rejection, Submit
from warmpod_router.settings import RouterSettings

_MOST_LEGS = 3
# Only so many requests start in one pass of the event loop, so that health checks and events keep up in a burst.
_STARTS_AT_ONCE = 16
_LONGEST_BACKLOG_SECONDS = 5.0


@dataclass(kw_only=True)
class Pipeline:
    settings: RouterSettings
    authenticator: Authenticator
    budget: MemoryBudget
    intake: Intake
    prompts: PromptScorer
    driver: Driver
    outcomes: Outcomes
    watchdog: Watchdog
    tracer: Tracer | None
    in_flight: int = 0
    draining: bool = False
    _leg_ids: "itertools.count[int]" = field(default_factory=itertools.count)
    _starts: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_STARTS_AT_ONCE))

    async def serve(self, route: Route, exchange: Exchange) -> None:
        """Takes one request from its headers to its last byte."""
        context, intake = self._begin(route, exchange), self.intake
        try:
            context.caller = self.authenticator.authenticate(exchange.headers)
            self._admit(exchange)
            with self.watchdog.watch() as watch:
                await intake.read(context, exchange, watch)
                await self._wait_for_cpu()
                with self.outcomes.deciding(context):
                    async with intake.room_to_parse(context):
                        await self.prompts.tokenize(context, await intake.parse(context))
                    await self.prompts.score(context)
                await self._schedule(context, context.request, exchange)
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
        return len(context.legs) < _MOST_LEGS and bool(self.driver.scheduler.eligible(_retry_of(context.legs[-1])))

    def _begin(self, route: Route, exchange: Exchange) -> RequestContext:
        header = exchange.headers.get
        trace = header("traceparent"), header("tracestate")
        span = self.tracer.start(f"{route.method} {route.name}", *trace) if self.tracer else None
        self.in_flight += 1
        context = RequestContext(request_id(header(REQUEST_ID_HEADER)), route, span, Reservation(self.budget))
        context.cors_headers = cors.answer_headers(self.settings.cors_origin, exchange.headers)
        return context

    def _admit(self, exchange: Exchange) -> None:
        if self.in_flight + self.outcomes.in_background > (limit := self.settings.max_in_flight):
            message = f"The router is at its limit of {limit} requests in progress (--max-in-flight)."
            raise try_later(429, "too_many_requests", message)
        exchange.accept()

    async def _wait_for_cpu(self) -> None:
        since = time.monotonic()
        async with self._starts:
            if time.monotonic() - since > _LONGEST_BACKLOG_SECONDS:
                raise out_of_cpu()
            await next_stage()

    async def _schedule(self, context: RequestContext, request: Submit, exchange: Exchange) -> None:
        """Adds a leg, which ends the one before it, or raises `ApiError`."""
        subset, reachable = context.request.subset, exchange.reachable()
        if reachable is not None:
            subset = reachable if subset is None else subset & reachable
        avoided = request.avoided | self.outcomes.outliers.pods_that_failed(context.body_hash)
        request = replace(request, leg=next(self._leg_ids), subset=subset, avoided=avoided)
        match await self.driver.schedule(request, context.prompt_for):
            case Rejection(retry_after=None):
                raise self.intake.models.ineligible(request)
            case Rejection(retry_after=int(seconds)):
                message = f"The pods are busy, and {self.settings.max_held} requests wait in the router (--max-held)."
                raise try_later(429, "overloaded", message, seconds)
            case assignment, pod:
                self.outcomes.begin_leg(context, Leg(request, assignment, pod))

    async def _send(self, context: RequestContext, exchange: Exchange) -> Leg:
        """Returns the leg whose answer the client gets. Until then the client has seen nothing, so legs may fail."""
        await next_stage()
        while True:
            await write_body(context, leg := context.legs[-1], self.intake.fleet)
            await exchange.send(context, leg)
            leg.body = b""
            leg.judge()
            if not self._is_worth_a_retry(context, leg):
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

    def _is_worth_a_retry(self, context: RequestContext, leg: Leg) -> bool:
        if leg.verdict is Verdict.REFUSAL:
            # One refusal is the client's mistake. A pod that refuses twice in a row is checked against another.
            return len(context.legs) == 1 and leg.pod.id in self.outcomes.outliers.failing
        return leg.verdict in (Verdict.FAULT, Verdict.BUSY) and len(context.legs) < _MOST_LEGS


def _retry_of(leg: Leg) -> Submit:
    request = leg.request
    if leg.failure and leg.failure.reason == "broken" and not request.retry:
        # A kept-alive connection can break on a good pod, so a lone pod is tried again.
        return replace(request, avoided=request.avoided | {leg.pod.id}, retry=True)
    return replace(request, excluded=request.excluded | {leg.pod.id}, retry=True)


def _free_frames(error: BaseException | None) -> None:
    """A traceback holds the body in its frames, and in a cycle it would stay until the next full collection."""
    while error is not None:
        error.__traceback__, error = None, error.__context__
