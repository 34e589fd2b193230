"""Requests that wait in the router, because the pod that is best for them could not start on them yet.

An engine serves first come, first served, and cannot hand a request on. Here, a cheap request can pass a costly one,
and a request can still go to another pod that comes free.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from warmpod_router.decision.offers import Offer, Survey
from warmpod_router.decision.speeds import Typical
from warmpod_router.decision.target import Target
from warmpod_router.decision.ticket import Ticket

_AGEING = 0.2
"""A request that is one second costlier than another is passed by it only if it came under five seconds earlier."""
_UNHELD_WORK = 0.16  # A shorter prefill delays others too little to be worth an idle moment of the pod.
_LEAD_STEPS = 0.8
_LONGEST_DELAY = 0.25
_RESERVE_AFTER_SECONDS = 5.0


@dataclass(slots=True)
class Claim:
    """What the held requests that come first will put on one target."""

    requests: int = 0
    seconds: float = 0.0
    context_tokens: int = 0
    cache_tokens: int = 0
    reserved_tokens: int = 0
    """The part of `cache_tokens` that has waited so long that no later request may take its room."""


NO_CLAIM = Claim()


@dataclass(slots=True, eq=False)
class Waiter:
    ticket: Ticket
    survey: Survey
    offer: Offer
    """The best one, when it was last priced."""
    since: float
    priced_at: float
    place: float


class Claims(defaultdict[Target, Claim]):
    def __init__(self, now: float) -> None:
        super().__init__(Claim)
        self._now = now

    def add(self, waiter: Waiter) -> None:
        offer, tokens = waiter.offer, waiter.survey.tokens
        claim = self[offer.target]
        claim.requests += 1
        claim.seconds += offer.work * offer.target.speeds.prefill
        claim.context_tokens += tokens
        claim.cache_tokens += tokens - offer.shared
        if self._now - waiter.since > _RESERVE_AFTER_SECONDS:
            claim.reserved_tokens += tokens - offer.shared


def expected_output(survey: Survey, typical: Typical) -> float:
    return min(typical.output_tokens.value, survey.request.max_tokens or math.inf)


def seats_taken(target: Target, adapter: str) -> int:
    """How many adapters the target can run at once, if others take all those seats. Else 0."""
    seats = target.engine.max_adapters if target.engine else None
    return seats if seats and len(target.adapters) >= seats and adapter not in target.adapters else 0


def delay(survey: Survey, offer: Offer, claims: Claims, typical: Typical, now: float) -> float:
    """The seconds until the request is worth another look. It goes at once if this is 0 or less.

    Nothing is held on a guess: a pod's speed must have been measured, and its memory borne out by its metrics.
    """
    target, adapter = offer.target, survey.request.adapter
    if target.memory_share(survey.tokens) > 1:
        return 0.0  # It can never fit, and the engine will say so.
    if adapter is not None and seats_taken(target, adapter):
        return _LONGEST_DELAY
    if offer.work < _UNHELD_WORK:
        return 0.0
    if target.in_flight and target.memory_scale:
        needed = survey.tokens - offer.shared + expected_output(survey, typical) / 2
        if target.memory_use + target.memory_share(claims.get(target, NO_CLAIM).reserved_tokens + needed) > 1:
            return _LONGEST_DELAY
    if not typical.measured:
        return 0.0
    until = max(target.free_at, target.peers.free_at) - _LEAD_STEPS * target.step_seconds
    # Less than a timer can resolve is no reason to wait.
    return 0.0 if until - now < 1e-3 else min(until - now, _LONGEST_DELAY)


class HoldQueue:
    """Cheapest first, with ageing."""

    def __init__(self) -> None:
        self._line: list[Waiter] = []
        self._waiters: dict[Ticket, Waiter] = {}

    def __len__(self) -> int:
        return len(self._line)

    def __iter__(self) -> Iterator[Waiter]:
        return iter(self._line.copy())

    @staticmethod
    def place_for(seconds: float, now: float) -> float:
        return seconds + _AGEING * now

    def claims_before(self, place: float, now: float) -> Claims:
        claims = Claims(now)
        for waiter in self._line:
            if waiter.place > place:
                break
            claims.add(waiter)
        return claims

    def add(self, waiter: Waiter) -> None:
        bisect.insort(self._line, waiter, key=attrgetter("place"))
        self._waiters[waiter.ticket] = waiter
        waiter.ticket.held = True

    def remove(self, ticket: Ticket, now: float) -> None:
        waiter = self._waiters.pop(ticket)
        self._line.remove(waiter)
        ticket.held, ticket.held_seconds = False, now - waiter.since

    def retry_after(self, now: float) -> int:
        """Whole seconds for a refused client to stay away: half the mean wait so far."""
        waited = sum(now - waiter.since for waiter in self._line) / max(1, len(self._line))
        return min(60, max(1, math.ceil(waited / 2)))
