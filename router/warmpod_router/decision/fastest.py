"""The default policy: what a request would wait on each pod, plus the delay that it would put on the others.

Every term is in seconds. The weights are ratios between kinds of delay, so they hold at any speed of hardware.
"""

from collections.abc import Sequence

from warmpod_router.decision.holding import Claim, Claims
from warmpod_router.decision.offers import Offer, Survey
from warmpod_router.decision.rules import Terms
from warmpod_router.decision.speeds import STEP_TOKENS, Typical, context_work, prefill_work, step_work
from warmpod_router.decision.target import Target

TERMS = ("wait", "prefill", "adapter", "lost_hit", "stall", "decode", "memory")

_LONG_WAIT = 0.06
_CROWDED_WAIT = 0.025
_CLAIMED = 0.5
_LOST_HIT = 1.4
_LOST_HIT_STEPS = 4
_STALL = 0.11
_DECODE_FLOOR = 0.015
_DECODE = 3.0
_MEMORY = 0.35
_ROOM_WAIT = 2.0
_ADAPTER_LOAD_WORK = 0.1
_HOT_DISCOUNT = 0.93
_HOT_REQUESTS = 2
_HOT_SHARE = 0.4
_BURST_REQUESTS = 3
_BURST_WORK = 0.05
_UNHELD_WORK = 0.16
_LEAD_STEPS = 0.5
_FULL_RETRY_SECONDS = 0.25

_NO_CLAIM = Claim()


class Fastest:
    def __init__(self, typical: Typical) -> None:
        self._typical = typical

    def terms(self, survey: Survey, offers: Sequence[Offer], claims: Claims, now: float) -> list[Terms]:
        typical, tokens, adapter = self._typical, survey.tokens, survey.request.adapter
        output = min(typical.output_tokens.value, survey.request.max_tokens or typical.output_tokens.value)
        life = typical.decode_seconds.value
        usual_step = typical.decode_pace * step_work(0)
        first_token = typical.prefill_seconds.value + 2.5 * usual_step
        decode_weight = (_DECODE_FLOOR + _DECODE * first_token / (life + first_token)) * output
        hot = self._hot_tokens(survey)
        hot_work = prefill_work(hot, tokens)
        least_work = min([offer.work for offer in offers])
        longest_hit = max([offer.cached for offer in offers])
        terms: list[Terms] = []
        for offer in offers:
            target, claim = offer.target, claims.get(offer.target, _NO_CLAIM)
            pace, decode_pace = target.speeds.prefill, target.speeds.decode
            running = target.running + _CLAIMED * claim.requests
            step = decode_pace * step_work(target.total_context + _CLAIMED * claim.context_tokens)
            work = offer.work
            if hot > offer.cached and work > hot_work:
                work -= _HOT_DISCOUNT * (work - hot_work)

            wait = max(target.busy_until - now, 0.0) + _CLAIMED * claim.seconds
            if target.queue:
                wait = max(wait, target.overdue(now))
            memory = 0.0
            if target.cache_tokens:
                scale = (target.memory_scale or 1.0) / target.cache_tokens
                used = (target.counted_tokens + _CLAIMED * claim.cache_tokens) * scale
                needed = (tokens - offer.shared + output / 2) * scale
                memory = _MEMORY * life * needed * min(used, 2.0) ** 3
                if used + needed > 1 and running:
                    wait = max(wait, _ROOM_WAIT * life * (used + needed - 1) / max(used, 0.5))
            if target.max_running and running >= target.max_running:
                wait = max(wait, _ROOM_WAIT * life * (running + 1 - target.max_running) / target.max_running)
            load = 0.0
            if adapter is not None and adapter not in target.adapters:
                load = 0.0 if adapter in target.loaded_adapters else _ADAPTER_LOAD_WORK * pace
                if seats := _seats_all_taken(target, adapter):
                    wait += life * (len(target.adapters) + 1 - seats) / seats

            lost_hit = _LOST_HIT * max(0.0, work - least_work) * pace
            if max(offer.cached, hot) < longest_hit:
                lost_hit += _LOST_HIT_STEPS * usual_step
            terms.append(
                (
                    wait * (1 + _CROWDED_WAIT * running + _LONG_WAIT * wait / first_token),
                    work * pace + step * (1.2 + (tokens - max(offer.cached, hot)) / STEP_TOKENS),
                    load,
                    lost_hit,
                    _STALL * running * (work * pace + load),
                    decode_weight * (step + decode_pace * context_work(tokens) * (running + 1)),
                    memory,
                )
            )
        return terms

    def delay(self, survey: Survey, offer: Offer, claims: Claims, now: float) -> float:
        """How long the request had better stay in the router. It goes at once if this is 0 or less."""
        target, adapter = offer.target, survey.request.adapter
        if target.in_flight:
            if adapter is not None and _seats_all_taken(target, adapter):
                return _FULL_RETRY_SECONDS
            if target.cache_tokens and target.memory_scale:
                needed = survey.tokens - offer.shared + self._typical.output_tokens.value / 2
                claimed = claims.get(target, _NO_CLAIM).cache_tokens
                if (target.counted_tokens + claimed + needed) * target.memory_scale > target.cache_tokens:
                    return _FULL_RETRY_SECONDS
        if offer.work < _UNHELD_WORK or not self._typical.measured:
            return 0.0
        until = max(target.free_at, target.peers.free_at) - _LEAD_STEPS * target.step_seconds
        return min(until - now - 1e-9, _FULL_RETRY_SECONDS)

    def _hot_tokens(self, survey: Survey) -> int:
        """The longest prefix of the prompt that makes up much of the load of the pods that run it."""
        typical = self._typical
        enough = max(_HOT_REQUESTS, _HOT_SHARE * typical.in_flight / typical.targets)
        for blocks, node in reversed(survey.in_flight):
            tokens, each = blocks * survey.block_size, node.chains / len(node.holders)
            if each < enough:
                continue
            # A copy of a prefix that is still being computed would be ready no sooner, so a burst stays together.
            burst = all(len(target.queue) >= requests for target, requests in node.holders.items())
            if not burst or each >= _BURST_REQUESTS + prefill_work(0, tokens) / _BURST_WORK:
                return tokens
        return 0


def _seats_all_taken(target: Target, adapter: str) -> int:
    """How many adapters the target can run at once, if others take all those seats. Else 0."""
    seats = target.engine.max_adapters if target.engine else None
    return seats if seats and len(target.adapters) >= seats and adapter not in target.adapters else 0
