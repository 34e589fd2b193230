"""Keeps the engines' own queues shallow when tenants share a fleet, whatever the policy.

An engine serves first come, first served, so priorities and shares count only for the requests that wait in the router.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from warmpod_indexer.pods import EngineLoad
from warmpod_router.scheduling.candidates import Candidate
from warmpod_router.scheduling.fair_shares import Charge
from warmpod_router.scheduling.state.speeds import STEP_TOKENS, Pool
from warmpod_router.scheduling.state.target import Target

# Prefills may queue on a pod for as long as this many empty steps take. With fewer, the steps' fixed cost adds up.
_BACKLOG_STEPS = 22
# The share of seats and cache that is kept free while a higher priority is active.
_HEADROOM = 0.06
_ACTIVE_SECONDS = 300.0
# How much of its expected answer a running request is counted with. Requests end at different times.
_GROWTH = 0.85
_RECHECK_SECONDS = 0.25
_SEAT_PROBE_SECONDS, _SEAT_PROBE_FACTOR = 120.0, 1.25


@dataclass(slots=True)
class _Capacity:
    in_flight: Counter[int] = field(default_factory=Counter)
    """By priority."""
    growth_tokens: float = 0.0
    sent_tokens: float = 0.0
    """Of the legs that were sent since the last reading of the metrics."""
    seats: int | None = None
    """The engine's limit on its batch, which no metric states."""
    seats_seen_at: float = 0.0
    most_running: int = 0
    kv_usage: float = 0.0
    drained_at: float = 0.0
    """When the requests that waited at the last reading, beyond those that the speeds explain, should be prefilled."""
    stuck_at: int | None = None
    """How many it ran at the last reading, if more waited than its prefills explain."""


class FlowControl:
    def __init__(self) -> None:
        self._capacities: WeakKeyDictionary[Target, _Capacity] = WeakKeyDictionary()
        self._seen_at: WeakKeyDictionary[Pool, dict[int, float]] = WeakKeyDictionary()

    def arrived(self, pool: Pool, priority: int, now: float) -> None:
        self._seen_at.setdefault(pool, {})[priority] = now

    def active_priorities(self, pool: Pool, now: float) -> list[int]:
        return [priority for priority, at in self._seen_at.get(pool, {}).items() if now - at < _ACTIVE_SECONDS]

    def book(self, target: Target, charge: Charge, sign: int) -> None:
        capacity = self._capacity(target)
        capacity.in_flight[charge.tenant.priority] += sign
        capacity.growth_tokens += sign * _GROWTH * charge.output_tokens * (not target.prefills_only)
        capacity.sent_tokens += max(0, sign) * charge.tokens

    def hold(self, charge: Charge, best: Candidate, is_behind_others: bool, now: float) -> float:
        """The seconds until the target may have room for the leg. At 0 it has."""
        target = best.target
        # Short legs that passed long ones would undo priorities and shares.
        if is_behind_others and charge.tokens:
            return _RECHECK_SECONDS
        if not (target.in_flight and charge.tokens) or charge.tokens > (target.cache_tokens or math.inf):
            return 0.0
        priority, active = charge.tenant.priority, self.active_priorities(target.pool, now) or [charge.tenant.priority]
        capacity = self._capacity(target)
        # The estimates may be wrong. The highest priority must not pay for that while the load is mostly others'.
        if priority == max(active) and 2 * capacity.in_flight[priority] < capacity.in_flight.total():
            return 0.0
        step = target.pool.step_work(0) * min(target.speeds.decode, target.speeds.prefill)
        allowance = _BACKLOG_STEPS * step
        # A long prompt goes just before the queue is empty, or it would join the step of those ahead and delay them.
        early = max(step, allowance - best.work * target.speeds.prefill)
        free_at = max(target.free_at, target.peers.free_at, capacity.drained_at)
        if (excess := free_at - early - now) >= 1e-3:
            return min(excess, _RECHECK_SECONDS)
        # The speeds may be wrong, or the engine out of seats, so first tokens that have not come count too.
        if target.queue and (now > target.queue[0].due + 2 * allowance or target.queued_tokens > 2 * STEP_TOKENS):
            return _RECHECK_SECONDS
        headroom = _HEADROOM if priority < max(active) else 0.0
        return 0.0 if self._has_room(charge, best, headroom) else _RECHECK_SECONDS

    def measured(self, target: Target, load: EngineLoad) -> None:
        """An engine is out of seats if it twice runs the same number and lets others wait, with memory to spare."""
        if (capacity := self._capacities.get(target)) is None:
            return
        now, capacity.sent_tokens = load.measured_at, 0.0
        prefilling = sum(booking.due > now for booking in target.queue) + (target.peers.free_at > now) * load.waiting
        capacity.drained_at = now + (load.waiting - prefilling) * target.pool.prefill_seconds.value
        stuck = load.running and load.waiting > prefilling and load.kv_usage < 0.9
        # Within one long step, two readings are alike whatever the seats.
        has_stepped, capacity.kv_usage = load.kv_usage != capacity.kv_usage, load.kv_usage
        capacity.most_running = max(capacity.most_running, load.running)
        if stuck and has_stepped and capacity.stuck_at == load.running == capacity.most_running:
            capacity.seats, capacity.seats_seen_at = load.running, now
        elif capacity.seats and load.running > capacity.seats:
            capacity.seats = None
        elif capacity.seats and now - capacity.seats_seen_at > _SEAT_PROBE_SECONDS:
            # A limit that was learned wrongly would otherwise stay for ever.
            capacity.seats, capacity.seats_seen_at = math.ceil(capacity.seats * _SEAT_PROBE_FACTOR), now
        capacity.stuck_at = load.running if stuck else None

    def _has_room(self, charge: Charge, best: Candidate, headroom: float) -> bool:
        target, capacity = best.target, self._capacity(best.target)
        if seats := capacity.seats:
            # The highest priority may queue one request in the engine, which then never waits for the router.
            if target.running >= (max(1, seats - math.ceil(headroom * seats)) if headroom else seats + 1):
                return False
        elif capacity.stuck_at and headroom and target.running > capacity.stuck_at:
            return False
        if not target.cache_tokens:
            return True
        tokens = target.pinned_tokens
        tokens += capacity.growth_tokens * target.running / target.in_flight
        tokens *= min(1.0, target.memory_scale or 1.0)  # A sliding window takes less cache than its tokens.
        if headroom and target.engine:
            tokens = max(tokens, target.engine.kv_usage * target.cache_tokens + capacity.sent_tokens)
        tokens += best.ahead.cache_tokens + charge.tokens - best.shared + _GROWTH * charge.output_tokens
        return tokens <= (1 - headroom) * target.cache_tokens

    def _capacity(self, target: Target) -> _Capacity:
        return self._capacities.get(target) or self._capacities.setdefault(target, _Capacity())
