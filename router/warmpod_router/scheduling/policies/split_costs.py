"""What `fastest` adds to its price on a fleet with roles."""

from collections.abc import Sequence

from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.policies.base import Priced, Terms
from warmpod_router.scheduling.state.decode_entry import STEPS_AROUND_TRANSFER

TERMS = ("stall", "transfer")

_NOTICED_STEPS = 6.0  # A stream's reader notices a pause of this many empty steps.
_STALL_STEPS = 100.0  # A noticed pause is as bad as waiting this many empty steps longer for the first token.


def both_ways(
    match: PrefixMatch,
    candidates: Sequence[Candidate],
    prices: Sequence[Terms],
    partners: Sequence[Priced | None],
    now: float,
) -> list[tuple[Terms, Terms]]:
    """`prices` are those of serving the request whole, on a fleet without roles."""
    priced: list[tuple[Terms, Terms]] = []
    for each, terms, partner in zip(candidates, prices, partners, strict=True):
        target = each.target
        step, pause = target.speeds.decode * target.pool.step_work(0), each.work * target.speeds.prefill
        harm = _STALL_STEPS * step * pause**2 / (pause**2 + (_NOTICED_STEPS * step) ** 2)
        whole = split = (*terms, harm * (target.running + each.ahead.requests), 0.0)
        if partner:
            wait, _, adapter, _, _, decode, eviction, later_turns = terms
            (its_wait, prefill, its_adapter, lost_hit, crowding, _, its_eviction, _), source = partner
            transfer = source.target.transfer_seconds(match.tokens - each.cached, now)
            split = (
                *(max(its_wait, wait - prefill), prefill, adapter + its_adapter, lost_hit, crowding),
                *(decode, eviction + its_eviction, later_turns),
                *(0.0, transfer + STEPS_AROUND_TRANSFER * target.step_seconds),
            )
        priced.append((whole, split))
    return priced
