"""What `fastest` adds to its price on a fleet with roles.

Together, these terms sort the decode pods when the prefill pods fall behind: long prompts go whole to the few whose
streams have already stalled, and new streams keep to the others. The weights were chosen with `benchmarks/split.py`.
"""

from collections.abc import Sequence

from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.policies.base import Priced, Terms
from warmpod_router.scheduling.state.decode_entry import STEPS_AROUND_TRANSFER

TERMS = ("stall", "transfer")

_STALL_STEPS = 100.0  # A stream's first noticed pause is as bad as waiting this many empty steps for its first token.
_EXPOSURE = 3.0  # A stream that joins a stalled pod costs this many stalls, as it keeps whole prefills from there.
_BACKLOG = 0.12  # For each empty step that a prefill pod is behind, a second more of work delays this many requests.
_LOST_HIT = 1.2  # What a second of computing a decode pod's hit on a prefill pod costs later requests.


def both_ways(
    match: PrefixMatch,
    candidates: Sequence[Candidate],
    prices: Sequence[Terms],
    partners: Sequence[Priced | None],
    now: float,
) -> list[tuple[Terms, Terms]]:
    """Each candidate's terms when whole and when split. `prices` are those on a fleet without roles."""
    priced: list[tuple[Terms, Terms]] = []
    least_work = min([each.work for each in candidates])
    for each, terms, partner in zip(candidates, prices, partners, strict=True):
        target = each.target
        step, (stalled, chance) = target.empty_step_seconds, target.stalls.read(now)
        smooth = max(0.0, target.running + each.ahead.requests - stalled)
        own_stall = _STALL_STEPS * step * _EXPOSURE * chance
        others_stall = _STALL_STEPS * step * smooth * target.stall_share(each.work)
        whole = split = (*terms, own_stall + others_stall, 0.0)
        if partner:
            wait, _, adapter, _, _, decode, eviction, later_turns = terms
            (its_wait, prefill, its_adapter, lost_hit, crowding, _, its_eviction, _), source = partner
            transfer = source.target.transfer_seconds(match.tokens - each.cached, now)
            split = (
                max(its_wait, wait - prefill),
                prefill,
                adapter + its_adapter,
                lost_hit + _LOST_HIT * max(0.0, source.work - least_work) * source.target.speeds.prefill,
                crowding + _BACKLOG * its_wait / step * prefill,
                decode,
                eviction + its_eviction,
                later_turns,
                own_stall,
                transfer + STEPS_AROUND_TRANSFER * target.step_seconds,
            )
        priced.append((whole, split))
    return priced
