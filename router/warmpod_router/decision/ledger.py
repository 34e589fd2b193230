"""Keeps the books of every placed request: its load, its prefix, and what its timing teaches."""

import math
from collections.abc import Callable, Sequence

from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.decision.memory import PrefixMemory
from warmpod_router.decision.offers import Offer, Survey
from warmpod_router.decision.prefix_tree import Node
from warmpod_router.decision.request import Usage
from warmpod_router.decision.speeds import STEP_TOKENS, Typical
from warmpod_router.decision.target import Booking, Target
from warmpod_router.decision.timing import Timer

_CHECKED_PREFILL_SECONDS = 0.2
_CHECKS_PER_PREFILL = 5
_MOST_CHECKS = 15


class Entry:
    """A request on its target, from the moment of choice until it ends."""

    def __init__(
        self,
        survey: Survey,
        offer: Offer,
        timer: Timer,
        memory: PrefixMemory,
        typical: Typical,
        on_prefilled: Callable[[], None],
        now: float,
    ) -> None:
        request, target = survey.request, offer.target
        self._target, self._timer, self._memory, self._typical = target, timer, memory, typical
        self._on_prefilled = on_prefilled
        self._keys = survey.keys
        self._scored = request.prompt is not None
        text_only = request.prompt is not None and request.prompt.estimated
        self._needs_estimate = text_only or offer.state is not PodState.EXACT
        self._indexed = offer.score.cached_tokens if offer.score else math.inf
        self._booking = booking = Booking(
            tokens=survey.tokens,
            new_tokens=survey.tokens - offer.cached,
            work=offer.work,
            stream=request.stream,
            adapter=request.adapter,
            sent_at=now,
        )
        self._alone = target.busy_until <= now
        timer.sending(booking, now)
        target.book(booking, now)
        self._decode_start = timer.read(now)
        self._streaming = False
        self._pinned = memory.in_flight.add(survey.keys, target)
        self._unannounced: Node[Target] | None = memory.unannounced.add(survey.keys, target)
        self._unkeyed_tokens = 0 if self._scored else survey.tokens
        self._count_distinct(self._unkeyed_tokens)

        self.check_after: float | None = None
        self._checks, self._checked_at = 0, now
        has_events = offer.score is not None and offer.score.seq is not None and not text_only
        if has_events and not request.stream and booking.seconds > _CHECKED_PREFILL_SECONDS:
            self.check_after = (booking.due - now) / _CHECKS_PER_PREFILL

    def first_byte(self, now: float) -> None:
        if self._booking.stream and not self._streaming:
            self._streaming = True
            self._target.dequeue(self._booking, now, observed=True)
            self._decode_start = self._timer.first_byte(self._booking, now)
            self._prefilled(now)

    def scored(self, scores: Sequence[PodScore], now: float) -> None:
        """The prompt is prefilled when the index lists all of it."""
        target, booking = self._target, self._booking
        cached = max((s.cached_tokens for s in scores if s.pod == target.pod and s.rank == target.rank), default=0)
        self._checks += 1
        if cached + (target.block_size or self._memory.block_size) >= booking.tokens:
            self.check_after = None
            target.dequeue(booking, now, observed=True)
            self._prefilled(now)
            if self._alone:
                seconds = (self._checked_at + now) / 2 - booking.sent_at
                self._timer.prefill_took(seconds, booking.work, 1.5 + booking.new_tokens / STEP_TOKENS, now)
        elif self._checks >= _MOST_CHECKS:
            self.check_after = None
        self._checked_at = now

    def close(self, now: float, usage: Usage | None, failed: bool) -> None:
        target, memory = self._target, self._memory
        self._timer.read(now)
        if self._booking.queued:
            self._timer.abandoned()
        if not failed:
            self._learn(now, usage)
        target.close(self._booking, now)
        memory.in_flight.remove(self._pinned, target)
        self._count_distinct(-self._unkeyed_tokens)
        if failed and self._unannounced is not None:
            memory.unannounced.remove(self._unannounced, target)
            target.refund(self._booking)
        else:
            self._prefilled(now)
        if self._needs_estimate and not failed and not target.removed:
            reported = usage.cached_tokens if usage else None
            memory.estimate(self._keys, target, unlisted=None if reported is None else reported > self._indexed)

    def _prefilled(self, now: float) -> None:
        if self._unannounced is not None:
            self._memory.fade(self._unannounced, self._target, now)
            self._unannounced = None
            # Only now, since a prompt that the engine refuses may be of any length.
            self._typical.prompt_tokens.add(self._booking.tokens)
            self._typical.prefill_seconds.add(self._booking.seconds)
            self._on_prefilled()

    def _count_distinct(self, unkeyed_tokens: int) -> None:
        target, memory = self._target, self._memory
        target.unkeyed_tokens += unkeyed_tokens
        target.distinct_tokens = target.unkeyed_tokens + memory.in_flight.blocks.get(target, 0) * memory.block_size

    def _learn(self, now: float, usage: Usage | None) -> None:
        booking, output = self._booking, usage.output_tokens if usage else None
        if self._streaming:
            self._typical.decode_seconds.add(now - self._decode_start.at)
        elif output is not None:
            self._typical.decode_seconds.add(max(0.0, now - booking.due))
        if output is None:
            return
        self._typical.output_tokens.add(output)
        if self._streaming:
            self._timer.decoded(self._decode_start, output - 1, now)
        elif self._scored and not booking.stream:
            self._timer.answered_whole(booking, self._decode_start, output, now)
