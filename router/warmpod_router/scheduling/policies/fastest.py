"""The default policy: what a request would wait on each pod, plus the delay that it would put on the others.

Every term is in seconds. The weights are ratios, so they hold at any speed of hardware. They were chosen by simulation,
and `benchmarks/routing.py --ablate` shows what each term is worth.
"""

import math
from collections.abc import Sequence

from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.policies import split_costs
from warmpod_router.scheduling.policies.base import Policy, Priced, Terms
from warmpod_router.scheduling.state.speeds import ADAPTER_LOAD_WORK, STEP_TOKENS, Pool
from warmpod_router.scheduling.state.target import Target

_MEMORY_WAIT = 4.0  # A cache that would be 1% over full costs a wait of this many percent of an answer's time.
_LOST_HIT = 1.2  # What a second of computing another pod's hit costs later requests, on a lightly loaded fleet.
_CROWDING = 0.6  # On a pod with the mean number of requests, a second of queue costs the others this many.
_DECODE = 0.055  # What a second of decoding is worth, against a second before the first token.
_FULL_CACHE = 20.0  # A prefix that starts on a full cache is evicted and computed again about this many times.
_LATER_TURNS = 0.35  # What a second of a later turn's decoding is worth, when a conversation could move.
_HOT_SHARE = 0.5  # A prefix is worth a copy once it makes up this part of a pod's requests.
_BURST_REQUESTS = 8  # So many requests wait for a prefix's first prefill before it is copied.
_ROOM_PER_NEW_TOKEN = 6.0  # A request leaves this many times its new tokens free, for conversations between turns.
_MOST_ROOM = 0.5  # It never has to leave more than this part of the cache.
_UNHELD_WORK = 0.11  # A prefill of fewer reference seconds delays others too little to be held.
_PATIENCE = 0.35  # A prefill of n reference seconds lets shorter ones pass for this many times n cubed.

_RECHECK_SECONDS = 0.25  # Bounds the CPU that a held leg takes.


class Fastest(Policy):
    moves_held_legs = samples_large_fleets = True
    terms = (
        "wait",
        "prefill",
        "adapter",
        "lost_hit",
        "crowding",
        "decode",
        "eviction",
        "later_turns",
        *split_costs.TERMS,
    )

    def price(self, match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> list[Terms]:
        targets, tokens, adapter = [each.target for each in candidates], match.tokens, match.request.adapter
        pool, count = targets[0].pool, len(targets)
        output, hit_rate = _expected_output(match, pool), 1 - 1 / pool.reuse
        loads = [(target.running, target.pinned_tokens, target.recent_work()) for target in targets]
        mean_running, mean_pinned, mean_recent = [sum(column) / count for column in zip(*loads, strict=True)]
        crowd, fair_share = mean_running + 1, mean_recent or 1.0
        hot = _hot_tokens(match, sum([target.in_flight for target in targets]) / count)
        least_work = min([each.work for each in candidates])
        # Later turns follow this one only as far as no request in flight ties its prompt to a pod.
        untied = (1 - max([each.shared for each in candidates]) / (tokens or 1)) ** 2
        eviction = untied * hit_rate**2 * least_work
        # Small differences of load pass before the next turn, so all pods with half the mean or more count as equal.
        half_load = mean_pinned / 2
        lost_hit = _LOST_HIT * math.log(1 + crowd)
        later_decode = _LATER_TURNS * untied * (pool.reuse - 1) * output * pool.decode_pace * pool.context_work(1)
        own_context, empty_step = pool.context_work(tokens), pool.step_work(0)

        priced: list[Terms] = []
        for each, target, (running, pinned, recent_work) in zip(candidates, targets, loads, strict=True):
            ahead, pace, decode_pace = each.ahead, target.speeds.prefill, target.speeds.decode
            running += ahead.requests
            used = target.memory_share(target.counted_tokens + ahead.cache_tokens)
            # Many requests share the cost of copying a hot prefix, so the one that copies it pays nothing.
            cached, work = each.cached, each.work
            if cached < hot:
                cached, work = hot, min(work, pool.prefill_work(hot, tokens))
            step = decode_pace * pool.step_work(target.total_context + ahead.context_tokens)
            wait = _wait(each, adapter, running, used, _memory_needed(each, tokens, output, hit_rate), now)
            loaded = adapter is None or adapter in target.adapters or adapter in target.loaded_adapters
            load = 0.0 if loaded else ADAPTER_LOAD_WORK * pace
            # However short a hit is, losing it counts as one step more, so that a short conversation stays.
            lost = (work - least_work) * pace + empty_step * decode_pace if work > least_work else 0.0
            # The part of the queue that computes this prompt's own prefix is no sign of a crowd.
            others = 1 - (each.shared - hot) / tokens if each.shared > hot else 1.0
            priced.append(
                (
                    wait,
                    work * pace + step * (0.5 + (tokens - cached) / STEP_TOKENS),
                    load,
                    lost_hit * lost,
                    # Only the requests that have a hit here cannot go elsewhere while this one is prefilled.
                    _CROWDING * running / crowd * (wait * others + hit_rate * (work * pace + load)),
                    _DECODE * output * (step + decode_pace * own_context * (running + 1)),
                    eviction * pace * (_FULL_CACHE * used + recent_work / fair_share),
                    later_decode * min(pinned, half_load),
                )
            )
        return priced

    def price_splits(
        self, match: PrefixMatch, candidates: Sequence[Candidate], partners: Sequence[Priced | None], now: float
    ) -> list[tuple[Terms, Terms]]:
        return split_costs.both_ways(match, candidates, self.price(match, candidates, now), partners, now)

    def patience(self, cheapest: Candidate) -> float:
        """Seconds for a long prompt, which must not starve. Minutes for a whole conversation, which evicts others."""
        return _PATIENCE * cheapest.work**3 * cheapest.target.speeds.prefill

    def hold(self, match: PrefixMatch, best: Candidate, overdue: bool, now: float) -> float:
        """Nothing is held on a guess: speeds must have been measured, and memory confirmed by the pod's metrics."""
        target, adapter, tokens = best.target, match.request.adapter, match.tokens
        if target.memory_share(tokens) > 1:
            return 0.0  # The prompt can never fit, and the engine will say so.
        if adapter is not None and _seats_taken(target, adapter) and not overdue:
            return _RECHECK_SECONDS
        # Unless it is mostly cached, a short prompt keeps to the order, or a stream of them would starve long ones.
        work = target.pool.prefill_work(best.cached, tokens) if best.prefill else best.work
        if work < _UNHELD_WORK and (not best.ahead.requests or 2 * best.cached >= tokens):
            return 0.0
        if target.in_flight and target.memory_scale:
            needed = _memory_needed(best, tokens, _expected_output(match, target.pool), 1 - 1 / target.pool.reuse)
            if target.memory_share(target.counted_tokens + best.ahead.cache_tokens) + needed > 1:
                return _RECHECK_SECONDS
        if best.prefill:
            return 0.0  # A decode leg needs only room.
        # It goes one step early, so that it is there when the engine plans its next.
        wait = max(target.free_at, target.peers.free_at) - target.step_seconds - now
        # A timer cannot resolve less than a millisecond.
        return min(wait, _RECHECK_SECONDS) if wait >= 1e-3 and target.pool.measured and not overdue else 0.0


def _wait(candidate: Candidate, adapter: str | None, running: int, used: float, needed: float, now: float) -> float:
    """For the prefills ahead, or for running requests to end and make room, whichever takes longer."""
    target = candidate.target
    wait, answer = max(target.busy_until - now, 0.0) + candidate.ahead.seconds, target.pool.decode_seconds.value
    if target.queue:
        wait = max(wait, target.overdue(now))
    if used + needed > 1 and running:
        wait = max(wait, _MEMORY_WAIT * answer * (used + needed - 1) / max(used, 1 - _MOST_ROOM))
    if target.max_running and running >= target.max_running:
        wait = max(wait, answer * (running + 1 - target.max_running) / target.max_running)
    if adapter is not None and (seats := _seats_taken(target, adapter)):
        wait += answer * (len(target.adapters) + 1 - seats) / seats
    return wait


def _memory_needed(candidate: Candidate, tokens: int, output: float, hit_rate: float) -> float:
    """The part of the cache that must be free. New tokens evict the conversations that are between two turns."""
    per_token = candidate.target.memory_share(1)
    room = min(_MOST_ROOM, _ROOM_PER_NEW_TOKEN * (tokens - candidate.cached) * per_token)
    return (tokens - candidate.shared + output / 2) * per_token + hit_rate * room


def _hot_tokens(match: PrefixMatch, mean_in_flight: float) -> int:
    """The longest prefix from which many requests in flight branch off. One conversation's turns do not branch."""
    going_on = 0
    for blocks, node in reversed(match.in_flight):
        holders, branches, going_on = node.holders, node.chains - going_on, node.chains
        # A copy of a prefix that is still being computed would be ready no sooner, so a burst stays together.
        burst = len(holders) == 1 and node.chains <= min(len(next(iter(holders)).queue), _BURST_REQUESTS - 1)
        if branches >= (2 + _HOT_SHARE * mean_in_flight) * len(holders) and not burst:
            return blocks * match.block_size
    return 0


def _expected_output(match: PrefixMatch, pool: Pool) -> float:
    return min(pool.output_tokens.value, match.request.max_tokens or math.inf)


def _seats_taken(target: Target, adapter: str) -> int:
    """How many adapters the target can run at once, if others take all those seats. Else 0."""
    seats = target.engine.max_adapters if target.engine else None
    return seats if seats and len(target.adapters) >= seats and adapter not in target.adapters else 0
