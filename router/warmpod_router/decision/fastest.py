"""The default policy: what a request would wait on each pod, plus the delay that it would put on the others.

Every term is in seconds. The weights are ratios between kinds of delay, so they hold at any speed of hardware. They
were chosen by simulation, for a low time to first token at no cost in end-to-end time: see `benchmarks/routing.py`.
"""

from collections.abc import Sequence

from warmpod_router.decision.holding import NO_CLAIM, Claim, Claims, expected_output, seats_taken
from warmpod_router.decision.offers import Offer, Survey
from warmpod_router.decision.rules import Terms
from warmpod_router.decision.speeds import STEP_TOKENS, Typical, context_work, prefill_work, step_work
from warmpod_router.decision.target import Target

TERMS = ("wait", "prefill", "adapter", "lost_hit", "stall", "decode", "memory", "balance")

_CLAIMED = 0.3  # How much a held request counts on the pod that it waits for. It may yet go elsewhere.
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


def terms(survey: Survey, offers: Sequence[Offer], claims: Claims, typical: Typical, now: float) -> list[Terms]:
    pricing = _Pricing(survey, offers, typical, now)
    return [pricing.terms(offer, claims.get(offer.target, NO_CLAIM)) for offer in offers]


class _Pricing:
    """What one request's offers have in common: how loaded the fleet is, and so what each kind of delay is worth."""

    def __init__(self, survey: Survey, offers: Sequence[Offer], typical: Typical, now: float) -> None:
        self._now = now
        self._tokens, self._adapter = survey.tokens, survey.request.adapter
        self._output = expected_output(survey, typical)
        self._step = typical.decode_pace * step_work(0)
        self._first_token = typical.prefill_seconds.value + 2.5 * self._step
        self._life = typical.decode_seconds.value

        running = own = prefilling = memory = speed = 0.0
        self._recent: dict[Target, float] = {}
        for offer in offers:
            target = offer.target
            running += target.running
            own += target.in_flight
            prefilling += target.prefill_share
            memory += min(1.0, target.memory_use)
            speed += 1 / target.speeds.prefill
            self._recent[target] = target.recent_choices()
        count = len(offers)
        self._crowd = running / count + 1
        # Where every cache is nearly full, a second copy of a prefix shuts out other requests, whose own flight to
        # other pods makes more copies. Only a steep price keeps that from feeding on itself.
        self._fleet_memory = _SCARCE_MEMORY * (memory / count) ** 3 / (1 - 0.97 * memory / count)
        self._fair_share = (sum(self._recent.values()) + 2) / speed
        # The busier the fleet, the more requests each second of extra work delays.
        busy = min(1.0, prefilling / count * (running + 1) / (own + 1)) ** 2
        self._lost_hit = _LOST_HIT * (1 + _LOST_HIT_WHEN_BUSY * busy)
        self._stall = _STALL * (1 + _DELAY_WHEN_BUSY * busy)
        # A second of decoding matters less than a second before the first token, by as much as answers are longer.
        decode = _LEAST_DECODE + _DECODE * self._first_token / (self._life + self._first_token)
        self._decode = decode * (1 + _DELAY_WHEN_BUSY * busy) * self._output

        self._hot = _hot_tokens(survey, own / count)
        self._least_work = min([offer.work for offer in offers])
        self._followers = _followers(offers, self._least_work, typical) * memory / count
        hits = [offer.cached for offer in offers]
        self._longest_hit = max(hits)
        self._one_holder = self._longest_hit > self._hot and hits.count(self._longest_hit) == 1

    def terms(self, offer: Offer, claim: Claim) -> Terms:
        target, tokens = offer.target, self._tokens
        pace, decode_pace = target.speeds.prefill, target.speeds.decode
        running = target.running + _CLAIMED * claim.requests
        crowding = running / self._crowd
        step = decode_pace * step_work(target.total_context + _CLAIMED * claim.context_tokens)

        cached, work = offer.cached, offer.work
        if cached < self._hot:
            cached = self._hot
            work -= (1 - _HOT_COPY) * max(0.0, work - prefill_work(cached, tokens))
        lost_hit = self._lost_hit * max(0.0, work - self._least_work) * pace
        if cached < self._longest_hit:
            lost_hit += _LOST_HIT_STEPS * self._step

        needed = target.memory_share(tokens - offer.shared + self._output / 2)
        used = target.memory_use + target.memory_share(_CLAIMED * claim.cache_tokens) if needed else 0.0
        wait = self._wait(target, claim, running, used, needed)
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
            self._balance(offer),
        )

    def _wait(self, target: Target, claim: Claim, running: float, used: float, needed: float) -> float:
        """For the prefills ahead, or for running requests to end and make room, whichever takes longer."""
        wait = max(target.busy_until - self._now, 0.0) + _CLAIMED * claim.seconds
        if target.queue:
            wait = max(wait, target.overdue(self._now))
        if used + needed > 1 and running:
            wait = max(wait, _MEMORY_WAIT * self._life * (used + needed - 1) / max(used, 0.5))
        if target.max_running and running >= target.max_running:
            wait = max(wait, self._life * (running + 1 - target.max_running) / target.max_running)
        if self._adapter is not None and (seats := seats_taken(target, self._adapter)):
            wait += self._life * (len(target.adapters) + 1 - seats) / seats
        return wait

    def _balance(self, offer: Offer) -> float:
        """A few steps' worth, so that near ties do not all fall one way and leave other pods' caches unused."""
        share = self._recent[offer.target] * offer.target.speeds.prefill / self._fair_share
        unfair, worst = _UNFAIR_SHARE
        if share <= unfair or (self._one_holder and offer.cached == self._longest_hit):
            return 0.0
        return _BALANCE_STEPS * self._step * min(1.0, (share - unfair) / (worst - unfair))


def _followers(offers: Sequence[Offer], least_work: float, typical: Typical) -> float:
    """The price of starting a prefix on a full cache rather than on an empty one, while the fleet first fills.

    Most prefixes get their pod then, before any answer has shown for how long they pin memory. Each draws the requests
    that share it, and moving it later takes a second copy, for which a full fleet has no room.
    """
    if typical.decode_seconds.count > len(offers):
        return 0.0
    context = sum(offer.target.context_tokens for offer in offers)
    if not (context and least_work):
        return 0.0
    sharing = max(0.0, 1 - sum(offer.target.distinct_tokens for offer in offers) / context)
    # A prompt that has a hit somewhere has its pod already.
    newness = (least_work / max(offer.work for offer in offers)) ** 2
    return _FOLLOWERS * sharing * newness * least_work * typical.prefill_pace


def _hot_tokens(survey: Survey, mean_in_flight: float) -> int:
    """The longest prefix that makes up much of the load of the pods that run it, and so is worth a copy."""
    enough = max(_HOT_REQUESTS, _HOT_SHARE * mean_in_flight)
    for blocks, node in reversed(survey.in_flight):
        tokens, holders = blocks * survey.block_size, node.holders
        if node.chains < enough * len(holders):
            continue
        # A copy of a prefix that is still being computed would be ready no sooner, so a burst stays together.
        burst = len(holders) == 1 and len(next(iter(holders)).queue) >= node.chains
        fewest, most = _BURST_REQUESTS
        if not burst or node.chains >= min(most, fewest + prefill_work(0, tokens) / _BURST_WORK):
            return tokens
    return 0
