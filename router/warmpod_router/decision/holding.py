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
from warmpod_router.decision.target import Target
from warmpod_router.decision.ticket import Ticket

_AGEING = 0.1
"""A request that is one second costlier than another is passed by it only if it came under ten seconds earlier."""


@dataclass(slots=True)
class Claim:
    """What the held requests that come first will put on one target."""

    requests: int = 0
    seconds: float = 0.0
    context_tokens: int = 0
    cache_tokens: int = 0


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
    def __init__(self) -> None:
        super().__init__(Claim)

    def add(self, waiter: Waiter) -> None:
        offer, tokens = waiter.offer, waiter.survey.tokens
        claim = self[offer.target]
        claim.requests += 1
        claim.seconds += offer.work * offer.target.speeds.prefill
        claim.context_tokens += tokens
        claim.cache_tokens += tokens - offer.shared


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

    def claims_before(self, place: float) -> Claims:
        claims = Claims()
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
