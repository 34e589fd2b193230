"""The default policy: what a request would wait on each pod, plus the delay that it would put on the others.

Every term is in seconds. The weights are ratios between kinds of delay, so they hold at any speed of hardware. They
were chosen by simulation, for a low time to first token at no cost in end-to-end time: see `benchmarks/routing.py`.
"""

import math
from collections.abc import Collection, Sequence

from warmpod_router.scheduling.candidates import Candidate, HeldLoad, PrefixMatch
from warmpod_router.scheduling.policies.base import Policy, Terms
from warmpod_router.scheduling.state.speeds import STEP_TOKENS, Pool, context_work, prefill_work, step_work
from warmpod_router.scheduling.state.target import Target

_HELD = 0.3  # How much a held request counts on the pod that it waits for. It may yet go elsewhere.
_LONG_WAIT = 0.03
_CROWDED_WAIT = 0.75
_STALL = 1.0
_DELAY_WHEN_BUSY = 1.5
_LOST_HIT = 2.0
_LOST_HIT_WHEN_BUSY = 3.0
_LOST_HIT_STEPS = 4
_DECODE = 2.0
_LEAST_DECODE = 0.05
_SCARCE_MEMORY = 4.0
_FOLLOWERS = 500.0
_MEMORY_WAIT = 0.7
_ADAPTER_LOAD_WORK = 0.1

_HOT_REQUESTS = 1.5
_HOT_SHARE = 0.5
_HOT_COPY = 0.02  # The part of a hot prefix's prefill that is charged to the one request that copies it.
_BURST_REQUESTS = (3, 8)
_BURST_WORK = 0.05

_BALANCE_STEPS = 3
_UNFAIR_SHARE = (1.25, 1.55)

_UNHELD_WORK = 0.16  # A shorter prefill delays others too little to be worth an idle moment of the pod.
_LEAD_STEPS = 0.8
_LONGEST_DELAY = 0.25


class Fastest(Policy):
    moves_held_legs = True
    terms = ("wait", "prefill", "adapter", "lost_hit", "stall", "decode", "memory", "balance")

    def shortlist(self, match: PrefixMatch, eligible: Collection[str]) -> list[Target]:
        return match.promising(eligible)

    def price(self, match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> list[Terms]:
        return list(map(_Pricing(match, candidates, candidates[0].target.pool, now).terms, candidates))

    def hold(self, match: PrefixMatch, best: Candidate, now: float) -> float:
        """Nothing is held on a guess: speeds must have been measured, and memory confirmed by the pod's metrics."""
        target, adapter = best.target, match.request.adapter
        if target.memory_share(match.tokens) > 1:
            return 0.0  # The prompt can never fit, and the engine will say so.
        if adapter is not None and _seats_taken(target, adapter):
            return _LONGEST_DELAY
        if best.work < _UNHELD_WORK:
            return 0.0
        if target.in_flight and target.memory_scale:
            needed = match.tokens - best.shared + _expected_output(match, target.pool) / 2
            if target.memory_use + target.memory_share(best.reserved_tokens + needed) > 1:
                return _LONGEST_DELAY
        wait = max(target.free_at, target.peers.free_at) - _LEAD_STEPS * target.step_seconds - now
        # A timer cannot resolve less than a millisecond.
        return min(wait, _LONGEST_DELAY) if wait >= 1e-3 and target.pool.measured else 0.0


class _Pricing:
    """How loaded one leg's candidates are as a whole, and so what each kind of delay is worth."""

    def __init__(self, match: PrefixMatch, candidates: Sequence[Candidate], pool: Pool, now: float) -> None:
        self._now = now
        self._tokens, self._adapter = match.tokens, match.request.adapter
        self._output = _expected_output(match, pool)
        self._step = pool.decode_pace * step_work(0)
        self._first_token = pool.prefill_seconds.value + 2.5 * self._step
        self._life = pool.decode_seconds.value

        running = own = prefilling = memory = speed = 0.0
        self._recent: dict[Target, float] = {}
        for candidate in candidates:
            target = candidate.target
            running += target.running
            own += target.in_flight
            prefilling += target.prefill_share
            memory += min(1.0, target.memory_use)
            speed += 1 / target.speeds.prefill
            self._recent[target] = target.recent_choices()
        count = len(candidates)
        self._crowd = running / count + 1
        # When every cache is nearly full, a second copy of a prefix pushes other requests to other pods, where they
        # make more copies. A steep price stops that cycle.
        self._fleet_memory = _SCARCE_MEMORY * (memory / count) ** 3 / (1 - 0.97 * memory / count)
        self._fair_share = (sum(self._recent.values()) + 2) / speed
        # The busier the fleet, the more requests each second of extra work delays.
        busy = min(1.0, prefilling / count * (running + 1) / (own + 1)) ** 2
        self._lost_hit = _LOST_HIT * (1 + _LOST_HIT_WHEN_BUSY * busy)
        self._stall = _STALL * (1 + _DELAY_WHEN_BUSY * busy)
        # A second of decoding matters less than a second before the first token, by as much as answers are longer.
        decode = _LEAST_DECODE + _DECODE * self._first_token / (self._life + self._first_token)
        self._decode = decode * (1 + _DELAY_WHEN_BUSY * busy) * self._output

        self._hot = _hot_tokens(match, own / count)
        self._least_work = min([candidate.work for candidate in candidates])
        self._followers = _followers(candidates, self._least_work, pool) * memory / count
        hits = [candidate.cached for candidate in candidates]
        self._longest_hit = max(hits)
        self._one_holder = self._longest_hit > self._hot and hits.count(self._longest_hit) == 1

    def terms(self, candidate: Candidate) -> Terms:
        target, ahead, tokens = candidate.target, candidate.ahead, self._tokens
        pace, decode_pace = target.speeds.prefill, target.speeds.decode
        running = target.running + _HELD * ahead.requests
        crowding = running / self._crowd
        step = decode_pace * step_work(target.total_context + _HELD * ahead.context_tokens)

        cached, work = candidate.cached, candidate.work
        if cached < self._hot:
            cached = self._hot
            work -= (1 - _HOT_COPY) * max(0.0, work - prefill_work(cached, tokens))
        lost_hit = self._lost_hit * max(0.0, work - self._least_work) * pace
        if cached < self._longest_hit:
            lost_hit += _LOST_HIT_STEPS * self._step

        needed = target.memory_share(tokens - candidate.shared + self._output / 2)
        used = target.memory_use + target.memory_share(_HELD * ahead.cache_tokens) if needed else 0.0
        wait = self._wait(target, ahead, running, used, needed)
        adapter = self._adapter
        loaded = adapter is None or adapter in target.adapters or adapter in target.loaded_adapters
        load = 0.0 if loaded else _ADAPTER_LOAD_WORK * pace
        return (
            wait * (1 + _CROWDED_WAIT * crowding + _LONG_WAIT * wait / self._first_token),
            work * pace + step * (0.5 + (tokens - cached) / STEP_TOKENS),
            load,
            lost_hit,
            self._stall * crowding * (work * pace + load),
            self._decode * (step + decode_pace * context_work(tokens) * (running + 1)),
            self._life * needed * (min(used, 2.0) ** 3 + self._fleet_memory) + self._followers * used,
            self._balance(candidate),
        )

    def _wait(self, target: Target, ahead: HeldLoad, running: float, used: float, needed: float) -> float:
        """For the prefills ahead, or for running requests to end and make room, whichever takes longer."""
        wait = max(target.busy_until - self._now, 0.0) + _HELD * ahead.seconds
        if target.queue:
            wait = max(wait, target.overdue(self._now))
        if used + needed > 1 and running:
            wait = max(wait, _MEMORY_WAIT * self._life * (used + needed - 1) / max(used, 0.5))
        if target.max_running and running >= target.max_running:
            wait = max(wait, self._life * (running + 1 - target.max_running) / target.max_running)
        if self._adapter is not None and (seats := _seats_taken(target, self._adapter)):
            wait += self._life * (len(target.adapters) + 1 - seats) / seats
        return wait

    def _balance(self, candidate: Candidate) -> float:
        """Costs a few decode steps on a pod that got over its share, so that near ties do not all go to one pod."""
        share = self._recent[candidate.target] * candidate.target.speeds.prefill / self._fair_share
        unfair, worst = _UNFAIR_SHARE
        if share <= unfair or (self._one_holder and candidate.cached == self._longest_hit):
            return 0.0
        return _BALANCE_STEPS * self._step * min(1.0, (share - unfair) / (worst - unfair))


def _followers(candidates: Sequence[Candidate], least_work: float, pool: Pool) -> float:
    """The price of starting a prefix on a full cache rather than on an empty one, while the fleet first fills.

    Most prefixes get their pod before any answer has shown how long they pin memory. Later requests follow the prefix,
    and moving it takes a second copy, for which a full fleet has no room.
    """
    if pool.decode_seconds.count > len(candidates):
        return 0.0
    context = sum(candidate.target.context_tokens for candidate in candidates)
    if not (context and least_work):
        return 0.0
    sharing = max(0.0, 1 - sum(candidate.target.distinct_tokens for candidate in candidates) / context)
    # A prompt that has a hit somewhere has its pod already.
    newness = (least_work / max(candidate.work for candidate in candidates)) ** 2
    return _FOLLOWERS * sharing * newness * least_work * pool.prefill_pace


def _hot_tokens(match: PrefixMatch, mean_in_flight: float) -> int:
    """The longest prefix that makes up much of the load of the pods that run it, and so is worth a copy."""
    enough = max(_HOT_REQUESTS, _HOT_SHARE * mean_in_flight)
    for blocks, node in reversed(match.in_flight):
        tokens, holders = blocks * match.block_size, node.holders
        if node.chains < enough * len(holders):
            continue
        # A copy of a prefix that is still being computed would be ready no sooner, so a burst stays together.
        burst = len(holders) == 1 and len(next(iter(holders)).queue) >= node.chains
        fewest, most = _BURST_REQUESTS
        if not burst or node.chains >= min(most, fewest + prefill_work(0, tokens) / _BURST_WORK):
            return tokens
    return 0


def _expected_output(match: PrefixMatch, pool: Pool) -> float:
    return min(pool.output_tokens.value, match.request.max_tokens or math.inf)


def _seats_taken(target: Target, adapter: str) -> int:
    """How many adapters the target can run at once, if others take all those seats. Else 0."""
    seats = target.engine.max_adapters if target.engine else None
    return seats if seats and len(target.adapters) >= seats and adapter not in target.adapters else 0
