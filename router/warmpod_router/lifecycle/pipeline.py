"""The stages of a request. The proxy and the endpoint picker both run them."""

import contextlib
import itertools
import math
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.tracing import Tracer
from warmpod_router.lifecycle.authenticator import Authenticator
from warmpod_router.lifecycle.context import REQUEST_ID_HEADER, Exchange, Leg, RequestContext, request_id
from warmpod_router.lifecycle.intake import Intake, next_stage
from warmpod_router.lifecycle.outcomes import Outcomes
from warmpod_router.lifecycle.verdict import Verdict, stalled_client
from warmpod_router.lifecycle.watchdog import Stalled, Watchdog
from warmpod_router.live.driver import Driver
from warmpod_router.protocol.errors import no_pod, try_later
from warmpod_router.scheduling.messages import Rejection, Submit
from warmpod_router.settings import RouterSettings

_MOST_LEGS = 3


@dataclass(kw_only=True)
class Pipeline:
    settings: RouterSettings
    authenticator: Authenticator
    intake: Intake
    driver: Driver
    outcomes: Outcomes
    watchdog: Watchdog
    tracer: Tracer | None
    in_flight: int = 0
    draining: bool = False
    _leg_ids: "itertools.count[int]" = field(default_factory=itertools.count)

    async def serve(self, route: str, exchange: Exchange) -> None:
        """Takes one request from its headers to its last byte."""
        context, intake = self._begin(route, exchange), self.intake
        try:
            context.caller = self.authenticator.authenticate(exchange.headers)
            self._admit()
            with self.watchdog.watch(self.settings.client_timeout) as watch:
                await intake.read(context, exchange, watch)
                watch.limit, started = math.inf, time.monotonic()
                with context.span.child("score") if context.span else contextlib.nullcontext():
                    parsed = await intake.parse(context)
                    await intake.tokenize(context, parsed)
                    request = await intake.score(context, parsed, exchange.headers)
                self.outcomes.metrics.decision.observe(time.monotonic() - started)
                await self._schedule(context, replace(request, fallbacks=exchange.fallbacks), exchange)
            leg = await self._send(context, exchange)
            await exchange.relay(context, leg)
        except (ApiError, Stalled) as error:
            refusal = error if isinstance(error, ApiError) else stalled_client(error)
            context.status, context.refusal = refusal.status, refusal.code
            exchange.refuse(context, refusal)
        except Exception:
            context.status = 500
            raise
        finally:
            self.in_flight -= 1
            self.outcomes.learn(context)

    def _begin(self, route: str, exchange: Exchange) -> RequestContext:
        header = exchange.headers.get
        span = self.tracer.start(f"POST {route}", header("traceparent"), header("tracestate")) if self.tracer else None
        self.in_flight += 1
        return RequestContext(request_id(header(REQUEST_ID_HEADER)), route, span)

    def _admit(self) -> None:
        if self.in_flight > (limit := self.settings.max_in_flight):
            message = f"The router is at its limit of {limit} requests in progress (--max-in-flight)."
            raise try_later(429, "too_many_requests", message)

    async def _schedule(self, context: RequestContext, request: Submit, exchange: Exchange) -> None:
        """Adds a leg, which ends the one before it, or raises `ApiError`."""
        request.leg, request.subset = next(self._leg_ids), exchange.reachable()
        match await self.driver.schedule(request, context.prompt):
            case Rejection(retry_after=None):
                raise no_pod(context.model)
            case Rejection(retry_after=int(seconds)):
                message = f"The pods are busy, and {self.settings.max_held} requests wait in the router (--max-held)."
                raise try_later(429, "overloaded", message, seconds)
            case assignment, pod:
                self.outcomes.begin_leg(context, Leg(request, assignment, pod))

    async def _send(self, context: RequestContext, exchange: Exchange) -> Leg:
        """Returns the leg whose answer the client gets. Until then the client has seen nothing, so legs may fail."""
        await next_stage()
        while True:
            await exchange.send(context, leg := context.legs[-1])
            if leg.failure is None or not await self._retry(context, leg, exchange):
                break
        if leg.status is None:
            assert leg.failure is not None
            raise leg.failure.error
        context.status, context.body = leg.status, b""  # A stream can last for minutes after its body was sent.
        self.outcomes.begin_answer(leg)
        return leg

    async def _retry(self, context: RequestContext, leg: Leg, exchange: Exchange) -> bool:
        if leg.verdict not in (Verdict.FAULT, Verdict.BUSY) or len(context.legs) == _MOST_LEGS:
            return False
        exclusions = [leg.request.excluded | {leg.pod.id}]
        if leg.failure and leg.failure.reason == "broken" and len(context.legs) == 1:
            # A kept-alive connection can break on a good pod, so a lone pod is tried again.
            exclusions.append(frozenset())
        for excluded in exclusions:
            with contextlib.suppress(ApiError):
                await self._schedule(context, replace(leg.request, excluded=excluded, retry=True), exchange)
                return True
        return False
