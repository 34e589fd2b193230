"""Turns the times at which answers begin and end into samples of a pod's speed."""

from typing import NamedTuple

from warmpod_router.scheduling.state.speeds import STEP_TOKENS
from warmpod_router.scheduling.state.target import Booking, Target

_LONGEST_SPAN_WORK = 2.0
_FEWEST_DECODE_STEPS = 4
# An unstreamed prefill may take this many times its estimate, and would then pass for part of the next one.
_UNSEEN_MARGIN = 4


class Reading(NamedTuple):
    """A speed meter's running totals at one moment."""

    at: float
    prefill_work: float
    own_context_seconds: float
    context_seconds: float


class SpeedMeter:
    """Prefills that share a step end together, so they are timed by the span for which the queue was not empty.

    A decode is timed without the prefills that interrupted it, against the context that the pod held meanwhile.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._totals = Reading(0.0, 0.0, 0.0, 0.0)
        self._unseen = self._unseen_until = 0.0
        self._span_start: float | None = None
        """None if something that was not seen may have taken part of the span."""
        self._span_work = self._span_tokens = self._span_steps = 0.0

    def read(self, now: float, prefilled: float = 0.0) -> Reading:
        """To be called before every change to the target's load."""
        at, work, own, total = self._totals
        target, elapsed = self._target, now - at
        work, self._unseen = work + target.unseen_prefill_work - self._unseen, target.unseen_prefill_work
        self._totals = Reading(
            now, work + prefilled, own + elapsed * target.context_tokens, total + elapsed * target.total_context
        )
        return self._totals

    def sending(self, booking: Booking, now: float) -> None:
        self.read(now)
        if not booking.stream:
            seconds = booking.work * self._target.speeds.prefill
            self._unseen_until = max(self._unseen_until, max(self._target.free_at, now) + _UNSEEN_MARGIN * seconds)
        if now < self._unseen_until or not booking.stream or self._disturbed(now):
            self._span_start = None
        elif not self._target.queue:
            self._span_start, self._span_work, self._span_tokens, self._span_steps = now, 0.0, 0, 1.5

    def abandoned(self) -> None:
        self._span_start = None

    def first_token(self, booking: Booking, now: float) -> Reading:
        """`booking` has left the queue."""
        self._span_work += booking.work
        self._span_tokens += booking.new_tokens
        if self._span_start is not None and (not self._target.queue or self._span_work > _LONGEST_SPAN_WORK):
            if not self._disturbed(now):
                self.prefill_took(now - self._span_start, self._span_work, self._span_tokens, self._span_steps, now)
            self._span_start, self._span_work, self._span_tokens, self._span_steps = now, 0.0, 0, 0.0
        return self.read(now, booking.work)

    def prefill_took(self, seconds: float, work: float, tokens: float, more_steps: float, now: float) -> None:
        speeds, overhead = self._target.speeds, (tokens / STEP_TOKENS + more_steps) * self._target.step_seconds
        # A short prefill is lost in the steps around it, unless it took far longer than they can have.
        if work * speeds.prefill > overhead or seconds > 8 * overhead:
            # If the steps seem to explain most of the time, they are faster than was thought too.
            speeds.prefill_pace.observe(max(seconds - overhead, seconds / 2), work, tokens, now)
            speeds.refresh(now)

    def decoded(self, start: Reading, steps: int, now: float) -> None:
        if steps >= _FEWEST_DECODE_STEPS and now > start.at:
            work, interrupted = self._decode_work(start, steps, now)
            speeds, seconds = self._target.speeds, now - start.at
            # Unstreamed prefills are only estimated. If they take most of the time, an error would pass for decoding.
            explained = interrupted + work * speeds.decode if start.at < self._unseen_until else seconds
            if interrupted < 0.7 * min(seconds, explained):
                speeds.decode_pace.observe(seconds - interrupted, work, steps, now)
                speeds.refresh(now)

    def answered_whole(self, booking: Booking, start: Reading, steps: int, now: float) -> None:
        """An answer that was not streamed gives one time for both phases. The longer phase takes the correction."""
        speeds = self._target.speeds
        work, interrupted = self._decode_work(start, steps, now)
        prefill = max(booking.due - booking.sent_at, interrupted + booking.seconds * booking.queued)
        decode = work * speeds.decode
        ratio = (now - booking.sent_at) / (prefill + decode)
        if decode > prefill:
            speeds.decode_pace.observe(work * speeds.decode * ratio, work, steps, now)
        else:
            speeds.prefill_pace.observe(booking.work * speeds.prefill * ratio, booking.work, booking.new_tokens, now)
        speeds.refresh(now)

    def decode_seconds(self, start: Reading, steps: int, now: float) -> float:
        """What `steps` decode steps since `start` should have taken."""
        work, interrupted = self._decode_work(start, steps, now)
        return interrupted + work * self._target.speeds.decode

    def _decode_work(self, start: Reading, steps: int, now: float) -> tuple[float, float]:
        """The work of `steps` decode steps since `start`, and the seconds that went to prefills meanwhile."""
        end = self.read(now)
        own, total = end.own_context_seconds - start.own_context_seconds, end.context_seconds - start.context_seconds
        context = total / (now - start.at) if now > start.at else self._target.total_context
        # Other routers' prefills are not seen. They are taken to be in proportion to their share of the context.
        prefills = (end.prefill_work - start.prefill_work) * (total / own if own > 0 else 1)
        return steps * self._target.pool.step_work(context), prefills * self._target.speeds.prefill

    def _disturbed(self, now: float) -> bool:
        target, engine = self._target, self._target.engine
        crowded = engine is not None and (engine.kv_usage > 0.9 or engine.running == target.max_running)
        return crowded or max(target.peers.free_at, target.outside.free_at) > now
