"""The load ledger of one target: one data-parallel rank of one pod."""

from dataclasses import dataclass

import msgspec

from warmpod_indexer.pods import EngineLoad
from warmpod_router.decision.speeds import Pace, step_work


class SharedLoad(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What one router has in flight on one target, as it tells the other routers."""

    pod: str
    rank: int
    in_flight: int
    queued_tokens: int
    backlog_seconds: float
    context_tokens: int


@dataclass(slots=True, eq=False)
class Booking:
    tokens: int
    new_tokens: int
    work: float
    stream: bool
    due: float = 0.0


class Target:
    def __init__(self, pod: str, rank: int) -> None:
        self.pod = pod
        self.rank = rank
        self.block_size: int | None = None
        self.engine: EngineLoad | None = None
        self.in_flight = 0
        """This router's requests."""
        self.queued_tokens = 0
        self.context_tokens = 0
        self.free_at = 0.0
        self.queue: list[Booking] = []
        self.prefill = Pace()
        self.last_chosen = 0

    def book(self, booking: Booking, now: float) -> None:
        self.in_flight += 1
        self.context_tokens += booking.tokens
        self.queued_tokens += booking.new_tokens
        self.free_at = booking.due = max(self.free_at, now) + booking.work + step_work(self.context_tokens)
        self.queue.append(booking)

    def prefilled(self, booking: Booking, now: float) -> None:
        if booking in self.queue:
            self.queue.remove(booking)
            self.queued_tokens -= booking.new_tokens
            self.free_at = min(self.free_at, now + sum(each.work for each in self.queue))

    def close(self, booking: Booking, now: float) -> None:
        self.prefilled(booking, now)
        self.in_flight -= 1
        self.context_tokens -= booking.tokens
