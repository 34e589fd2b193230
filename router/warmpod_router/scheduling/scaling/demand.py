"""How many pods a pool needs for the load that is offered to it.

The load is priced by what the requests ask for, and not by how the fleet is coping. A fleet that is too small misses
its caches and so looks busier than it need be, and a signal that followed that would overshoot.
"""

import itertools
import math
from collections import deque
from collections.abc import Sequence

from warmpod_router.scheduling.scaling.survey import RETENTIONS
from warmpod_router.scheduling.state.speeds import Pool
from warmpod_router.scheduling.state.target import Target

_BUSY = 0.6  # The share of a pod's time for prefills and for reading contexts. Steps take 2.5 times their least.
_FULL = 0.85  # The share of a cache or of a batch's seats to plan for.
_BACKLOG_SECONDS = 120.0  # The time in which waiting requests should be worked off.
_SLOW_SECONDS = 240.0
_QUICK_SECONDS = (5.0, 20.0, 60.0)
_SURE = 2.0  # A quick mean counts by as much as it is this many standard errors above the slow one.
_FALL_SECONDS = 120.0
_FALL_MARGIN = 1.05
IDLE_SECONDS = 300.0
"""A pool that has had no request for this long needs no pod."""
_MOST_ROUTERS = 64
_FEW_REQUESTS = 0.1  # A mean of fewer requests in flight is mostly chance.
_LEAST_RATE = 1e-12  # Rates fade in a standby router, until dividing by them overflows.


class Rates:
    """Sums per second, in which the past fades."""

    def __init__(self, seconds: float, columns: int) -> None:
        self._seconds, self._span = seconds, 0.0
        self._sums, self._squares = [0.0] * columns, 0.0

    def advance(self, elapsed: float, sums: Sequence[float], squares: float = 0.0) -> None:
        kept = math.exp(-elapsed / self._seconds)
        self._sums = [old * kept + new for old, new in zip(self._sums, sums, strict=True)]
        self._span, self._squares = self._span * kept + elapsed, self._squares * kept**2 + squares

    @property
    def means(self) -> list[float]:
        return [each / (self._span or 1.0) for each in self._sums]

    @property
    def error(self) -> float:
        """The standard error of the column whose squares are given."""
        return math.sqrt(self._squares) / (self._span or 1.0)


class Share:
    """How much of a model's load comes through this router. The rest shows in other routers' reports, or in metrics."""

    def __init__(self) -> None:
        self._requests = Rates(_SLOW_SECONDS, 3), Rates(_QUICK_SECONDS[-1], 3)
        self.routers = self.routers_lately = 1.0
        """How many routers like this one would bring all of the load.

        A mean of the load is multiplied by the share over the same time, so that their chance errors cancel.
        """

    def measure(self, targets: Sequence[Target], elapsed: float) -> None:
        own, peers = sum([each.in_flight for each in targets]), sum([each.peers.in_flight for each in targets])
        engines = sum([each.engine.running + each.engine.waiting for each in targets if each.engine])
        for rates in self._requests:
            rates.advance(elapsed, [own * elapsed, (own + peers) * elapsed, engines * elapsed])
        self.routers, self.routers_lately = (
            min((max(reported, measured) + _FEW_REQUESTS) / (mine + _FEW_REQUESTS), _MOST_ROUTERS)
            for mine, reported, measured in [rates.means for rates in self._requests]
        )


class Demand:
    """One pool's load. Work is in reference seconds, as if this pool did all of its model's."""

    def __init__(self, pool: Pool, now: float) -> None:
        self.pool = pool
        self.wanted = self.first_pods = 0
        self.started_at = self.asked_at = self.coped_at = now
        self.need = 0.0
        """In pods, before it is rounded and smoothed."""
        self._new = [0.0] * (4 + len(RETENTIONS))
        self._squares = 0.0
        self._slow = Rates(_SLOW_SECONDS, len(self._new))
        self._quick = [Rates(seconds, 1) for seconds in _QUICK_SECONDS]
        self._usage = Rates(_SLOW_SECONDS, 2)
        self.placed = Rates(_SLOW_SECONDS, 2)
        """The prefill work and the contexts that its pods got, to compare with the model's other pools."""
        self.placed_work = 0.0
        self._needs: deque[tuple[float, float]] = deque()
        """The highest need since each of these times."""

    def offered(self, tokens: int, reusable: int, used: Sequence[tuple[int, float]], now: float) -> None:
        """`used` has the prompt's known prefixes, shortest first, each with the seconds since its last use."""
        pool, new, self.asked_at = self.pool, self._new, now
        output = pool.output_tokens.value
        prefill, decode = pool.prefill_work(reusable, tokens), output * pool.context_work(tokens + output / 2)
        new[0] += 1
        new[1] += prefill
        new[2] += decode
        new[3] += output
        self._squares += (prefill * pool.prefill_pace + decode * pool.decode_pace) ** 2
        start = 0
        for end, idle in used:
            missed, start = pool.prefill_work(start, end), end
            for column, retention in enumerate(RETENTIONS, 4):
                if idle <= retention:
                    break
                new[column] += missed

    @property
    def requests_per_second(self) -> float:
        return self._slow.means[0]

    def offered_typical(self, count: float) -> None:
        if rate := self.requests_per_second:
            self._new = [new + count * mean / rate for new, mean in zip(self._new, self._slow.means, strict=True)]

    def advance(self, targets: Sequence[Target], elapsed: float) -> None:
        pool, new = self.pool, self._new
        self._slow.advance(elapsed, new, self._squares)
        for quick in self._quick:
            quick.advance(elapsed, [new[1] * pool.prefill_pace + new[2] * pool.decode_pace], self._squares)
        context = sum([each.context_tokens for each in targets])
        self.placed.advance(elapsed, [self.placed_work, context * elapsed * (pool.role != "prefill")])
        measured = [each for each in targets if each.engine and each.cache_tokens]
        pinned = sum([each.engine.kv_usage * (each.cache_tokens or 0) for each in measured if each.engine])
        self._usage.advance(elapsed, [pinned * elapsed, sum([each.total_context for each in measured]) * elapsed])
        self._new, self._squares, self.placed_work = [0.0] * len(new), 0.0, 0.0

    def targets_needed(
        self,
        targets: Sequence[Target],
        shares: Sequence[float],
        share: Share,
        waiting: float,
        working_set: Sequence[float],
    ) -> float:
        """`shares` are this pool's parts of the model's prefills and decodes. `working_set` is from the survey."""
        pool, (requests, prefill, decode, output, *missed) = self.pool, self._slow.means
        if requests < _LEAST_RATE or not (whole := prefill * pool.prefill_pace + decode * pool.decode_pace):
            return 0.0
        surge = max([(quick.means[0] - _SURE * quick.error) / whole for quick in self._quick])
        times = max(share.routers, share.routers_lately * surge) + waiting / requests / _BACKLOG_SECONDS
        prefill_pace, decode_pace = shares[0] * pool.prefill_pace, shares[1] * pool.decode_pace
        busy = times * (prefill * prefill_pace + decode * decode_pace)
        # What is left of a pod's time goes to the steps' fixed part, and every running request sits through those.
        step, caches = times * decode_pace * pool.decode.fixed, [each.cache_tokens or 0 for each in targets]
        needs = [busy / _BUSY]
        if seats := max([each.max_running or 0 for each in targets]):
            needs.append((busy + step * output / seats) / _FULL)
        if all(caches):
            cache, (pinned, context) = _FULL * sum(caches) / len(caches), self._usage.means
            # Shared prefixes and sliding windows take less cache than their tokens.
            contexts = decode / pool.decode.per_context_token * min(1.0, pinned / context if context else 1.0)
            needs.append((busy + step * contexts / cache) / _FULL)
            cache /= min(1.0, *[each.memory_scale or 1.0 for each in targets])
            # Another router's turns make a conversation's pauses look longer, so misses need no scaling.
            compute = [(busy + work * prefill_pace) / _BUSY for work in missed]
            needs.append(_crossing(compute, [tokens / cache for tokens in itertools.accumulate(working_set)]))
        return max(needs)

    def settle(self, need: float, now: float) -> None:
        """Rises at once, and falls only to what has been enough for a while."""
        self.need, needs = need, self._needs
        while needs and needs[-1][1] <= need:
            needs.pop()
        needs.append((now + _FALL_SECONDS, need))
        while needs[0][0] < now:
            needs.popleft()
        self.wanted = max(math.ceil(need), min(self.wanted, math.ceil(_FALL_MARGIN * needs[0][1])))


def _crossing(compute: Sequence[float], memory: Sequence[float]) -> float:
    """More pods keep prefixes for longer, and so compute less. Finds the fewest that do both."""
    for (work, tokens), (less_work, more_tokens) in itertools.pairwise(zip(compute, memory, strict=True)):
        if more_tokens >= less_work:
            before, after = max(0.0, work - tokens), more_tokens - less_work
            return work + (less_work - work) * before / (before + after or 1.0)
    return compute[-1]
