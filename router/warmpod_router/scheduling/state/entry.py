"""One leg on its target: its load, its prefix, and what its timing teaches."""

import math
from collections.abc import Iterator, Sequence

from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.messages import Rescore, Usage
from warmpod_router.scheduling.state.account import SeenPrefixes, TokenAccount
from warmpod_router.scheduling.state.memory import PrefixMemory
from warmpod_router.scheduling.state.prefix_tree import Node
from warmpod_router.scheduling.state.target import Booking, Target
from warmpod_router.scheduling.state.timing import SpeedMeter

_CHECKED_PREFILL_SECONDS = 0.2
_CHECKS_PER_PREFILL = 5
_MOST_CHECKS = 15


class LedgerEntry:
    def __init__(
        self, match: PrefixMatch, chosen: Candidate, best_hit: int, meter: SpeedMeter, memory: PrefixMemory, now: float
    ) -> None:
        request, target = match.request, chosen.target
        self.target, self._meter, self._memory = target, meter, memory
        self._request, self.predicted, self._best_hit = request, chosen.predicted, best_hit
        self._keys = match.keys
        self._scored = request.prompt is not None
        text_only = request.prompt is not None and request.prompt.estimated
        self._needs_estimate = text_only or chosen.state is not PodState.EXACT
        self._indexed = chosen.score.cached_tokens if chosen.score else math.inf
        self._booking = booking = Booking(
            tokens=match.tokens,
            new_tokens=match.tokens - chosen.cached,
            work=chosen.work,
            stream=request.stream or target.prefills_only,  # A prefill leg's answer is its first token.
            adapter=request.adapter,
            sent_at=now,
        )
        self._alone = target.busy_until <= now
        self._streaming = False
        self._pinned: Node[Target] | None = None
        self._unannounced: Node[Target] | None = None
        self._start(now)
        self._count_distinct(self._unkeyed_tokens)

        self._check_after: float | None = None
        self._checks, self._checked_at = 0, now
        has_events = chosen.score is not None and chosen.score.seq is not None and not text_only
        if has_events and not booking.stream and booking.seconds > _CHECKED_PREFILL_SECONDS:
            self._check_after = (booking.due - now) / _CHECKS_PER_PREFILL

    def _start(self, now: float) -> None:
        request, target, memory = self._request, self.target, self._memory
        self._meter.sending(self._booking, now)
        target.book(self._booking, now)
        self._decode_start = self._meter.read(now)
        self._pinned = memory.in_flight.add(self._keys, target)
        self._unannounced = memory.unannounced.add(self._keys, target)
        if slots := memory.slots.get(target):
            slots.start(request.leg, request.prompt.token_ids if request.prompt else b"")
        self._unkeyed_tokens = 0 if self._scored else self._booking.tokens

    @property
    def due(self) -> float:
        """When its first token should come."""
        return self._booking.due

    def next_check(self) -> Iterator[Rescore]:
        if self._check_after is not None:
            yield Rescore(self._request.leg, self.target.pod, self._check_after)

    def first_token(self, now: float) -> None:
        if self._booking.stream and not self._streaming:
            self._streaming = True
            self.target.dequeue(self._booking, now, observed=True)
            self._decode_start = self._meter.first_token(self._booking, now)
            self._prefilled(now)

    def rescored(self, scores: Sequence[PodScore], now: float) -> None:
        """The prompt is prefilled when the index lists all of it."""
        target, booking = self.target, self._booking
        cached = max((s.cached_tokens for s in scores if s.pod == target.pod and s.rank == target.rank), default=0)
        self._checks += 1
        if cached + (target.block_size or self._memory.block_size) >= booking.tokens:
            self._check_after = None
            target.dequeue(booking, now, observed=True)
            self._prefilled(now)
            if self._alone:
                seconds = (self._checked_at + now) / 2 - booking.sent_at
                self._meter.prefill_took(seconds, booking.work, booking.new_tokens, 1.5, now)
        elif self._checks >= _MOST_CHECKS:
            self._check_after = None
        self._checked_at = now

    def close(self, now: float, usage: Usage | None, served: bool) -> None:
        target, memory = self.target, self._memory
        self._meter.read(now)
        if self._booking.queued:
            self._meter.abandoned()
        if served:
            self._learn(now, usage)
        target.close(self._booking, now)
        if self._pinned is not None:
            memory.in_flight.remove(self._pinned, target)
        if slots := memory.slots.get(target):
            slots.finish(self._request.leg, ((usage and usage.output_tokens) or 1) if served else None)
        self._count_distinct(-self._unkeyed_tokens)
        if not served and self._unannounced is not None:
            memory.unannounced.remove(self._unannounced, target)
        else:
            self._prefilled(now)
        if self._needs_estimate and served and not target.removed:
            reported = usage.cached_tokens if usage else None
            memory.estimate(self._keys, target, unlisted=None if reported is None else reported > self._indexed)

    def count_tokens(self, account: TokenAccount, seen_prefixes: SeenPrefixes, usage: Usage | None) -> None:
        prompt, size, tokens = self._request.prompt, self._memory.block_size, self._booking.tokens
        reported = usage.cached_tokens if usage else None
        if prompt is None or prompt.estimated or self._request.scores is None:
            account.cached += reported or 0
            account.not_scorable += max(0, ((usage and usage.prompt_tokens) or tokens) - (reported or 0))
            return
        account.record(
            tokens,
            self.target.block_size or size,
            cached=self.predicted if reported is None else min(reported, tokens),
            predicted=self.predicted,
            best=self._best_hit,
            seen=seen_prefixes.visit(self._keys, self._best_hit // size) * size * prompt.reads_cache,
        )

    def _prefilled(self, now: float) -> None:
        if self._unannounced is not None:
            self._memory.fade(self._unannounced, self.target, now)
            self._unannounced = None
            # The means wait for the prefill, since a prompt that the engine refuses may be of any length.
            if self._booking.tokens:
                self.target.pool.prompt_tokens.add(self._booking.tokens)
                self.target.pool.new_tokens.add(self._booking.new_tokens)
                self.target.pool.prefill_seconds.add(self._booking.seconds)

    def _count_distinct(self, unkeyed_tokens: int) -> None:
        target, memory = self.target, self._memory
        target.unkeyed_tokens += unkeyed_tokens
        target.distinct_tokens = target.unkeyed_tokens + memory.in_flight.blocks.get(target, 0) * memory.block_size

    def _learn(self, now: float, usage: Usage | None) -> None:
        booking, output = self._booking, usage.output_tokens if usage else None
        if self._streaming:
            self.target.pool.decode_seconds.add(now - self._decode_start.at)
        elif output is not None:
            self.target.pool.decode_seconds.add(max(0.0, now - booking.due))
        if output is None:
            return
        self.target.pool.output_tokens.add(output)
        if self._streaming:
            self._meter.decoded(self._decode_start, output - 1, now)
        elif self._scored and not booking.stream:
            self._learn_of_whole_answer(output, now)

    def _learn_of_whole_answer(self, output: int, now: float) -> None:
        self._meter.answered_whole(self._booking, self._decode_start, output, now)
