"""Chooses a pod for each request, and counts the request as load until it ends. Proxy and ext_proc share it."""

import asyncio
import dataclasses
import time
from collections.abc import Container, Mapping

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import Scorer
from warmpod_indexer.scores import PodState
from warmpod_proto.runtime.errors import ApiError, model_not_found
from warmpod_proto.runtime.tracing import Tracer
from warmpod_router.decision.explanation import Explanation
from warmpod_router.decision.request import Request
from warmpod_router.decision.ticket import Ticket
from warmpod_router.dispatch import Dispatch, PodFilter
from warmpod_router.flight import Flight, Placement
from warmpod_router.intake import Intake, no_pod
from warmpod_router.metrics import RouterMetrics
from warmpod_router.outcomes import Outcomes
from warmpod_router.strikes import Strikes


@dataclasses.dataclass(kw_only=True)
class Picker:
    fleet: Fleet
    scorer: Scorer
    intake: Intake
    dispatch: Dispatch
    outcomes: Outcomes
    strikes: Strikes
    metrics: RouterMetrics
    tracer: Tracer | None
    max_in_flight: int
    in_flight: int = 0
    draining: bool = False

    def begin(self, path: str, request_id: str, traceparent: str | None, tracestate: str | None) -> Flight:
        """Each call must be followed by one of `end`."""
        self.in_flight += 1
        span = self.tracer.start(f"POST {path}", traceparent, tracestate) if self.tracer else None
        return Flight(request_id, path, time.monotonic(), span)

    def check_room(self) -> None:
        if self.in_flight > self.max_in_flight:
            message = f"The router is at its limit of {self.max_in_flight} requests in progress (--max-in-flight)."
            raise ApiError(429, message, code="too_many_requests", headers={"Retry-After": "1"})

    async def place(
        self, flight: Flight, salt_key: str | None, rank: str | None = None, allowed: PodFilter | None = None
    ) -> None:
        """Gives `flight` a placement, or raises `ApiError`. `rank` is the client's rank header."""
        started = time.monotonic()
        if flight.span is None:
            request = await self.intake.read(flight, salt_key)
        else:
            with flight.span.child("score"):
                request = await self.intake.read(flight, salt_key)
        await self.dispatch.notice(request.scores or ())
        self.metrics.decision.observe(time.monotonic() - started)
        request.candidates = self._candidates(flight.model, request, allowed)
        if not request.candidates:
            raise no_pod(flight.model)
        request.rank = self._pinned_rank(rank, request)
        flight.request = request
        ticket = await self.dispatch.choose(request)
        if ticket.held_seconds:
            self.metrics.held.observe(ticket.held_seconds)
        if self._settle(flight, ticket):
            return
        if not self._choose_again(flight, self._candidates(flight.model, request, allowed)):
            raise no_pod(flight.model)

    def move(self, flight: Flight, *, or_stay: bool = False) -> bool:
        """Sends a request that its pod failed to the next-best one. False if there is none."""
        assert flight.request is not None
        flight.failed_pods += (flight.placed.pod.id,)
        able = self.dispatch.candidates(flight.model, flight.request)
        others = _without(able, flight.failed_pods)
        # A request has few tries, so none is spent on a pod whose latest request failed.
        moved = self._choose_again(
            flight, _without(others, self.strikes.failing) or others or (able if or_stay else {})
        )
        self.metrics.retries.inc(moved)
        return moved

    def follow(self, flight: Flight, pod: Pod) -> None:
        """A gateway sent the request to another pod than the chosen one."""
        self._choose_again(flight, {pod.id: pod})

    def end(self, flight: Flight) -> None:
        self.in_flight -= 1
        if flight.placement is not None:
            self.outcomes.left_pod(flight, flight.placement)
        self.outcomes.ended(flight)

    async def explain(self, prompt: Prompt, allowed: PodFilter | None) -> Explanation:
        if not self.fleet.knows(prompt.model):
            raise model_not_found(prompt.model)
        request = await self.intake.describe(prompt.model, prompt)
        await self.dispatch.notice(request.scores or ())
        request.candidates = self._candidates(prompt.model, request, allowed)
        if not request.candidates:
            raise no_pod(prompt.model)
        return self.dispatch.dispatcher.explain(request, time.monotonic())

    def _candidates(self, model: str | None, request: Request, allowed: PodFilter | None) -> Mapping[str, Pod]:
        pods = self.dispatch.candidates(model, request, allowed)
        if self.strikes.failing:
            return _without(pods, self.strikes.set_aside(time.monotonic())) or pods
        return pods

    def _pinned_rank(self, header: str | None, request: Request) -> int | None:
        if header is None or not (header.isascii() and header.isdecimal() and len(header) < 6):
            return None
        return int(header) if any(int(header) < self.dispatch.ranks[pod] for pod in request.candidates) else None

    def _choose_again(self, flight: Flight, candidates: Mapping[str, Pod]) -> bool:
        assert flight.request is not None
        if not candidates:
            return False
        request = dataclasses.replace(flight.request, candidates=candidates, retry=True)
        try:
            ticket = self.dispatch.dispatcher.choose(request, time.monotonic())
        except ApiError:
            return False
        return self._settle(flight, ticket)

    def _settle(self, flight: Flight, ticket: Ticket) -> bool:
        pod = self.fleet.pods.get(ticket.pod) if ticket.placed else None
        if pod is None or not pod.healthy:  # It left while the request was held.
            ticket.finish(time.monotonic(), failed=True)
            return False
        if flight.placement is not None:
            self.outcomes.left_pod(flight, flight.placement)
        placement = flight.placement = Placement(pod, ticket, pins_rank=self.dispatch.ranks[pod.id] > 1)
        flight.attempts += 1
        if (prompt := flight.prompt) is not None and not prompt.estimated:
            if ticket.state is not PodState.EXACT:
                self.scorer.note_routed(pod.id, ticket.rank, prompt)
            if ticket.check_after is not None:
                placement.prefill_check = asyncio.create_task(self.dispatch.check_prefill(ticket, prompt))
        return True


def _without(pods: Mapping[str, Pod], left_out: Container[str]) -> Mapping[str, Pod]:
    return {name: pod for name, pod in pods.items() if name not in left_out} if left_out else pods
