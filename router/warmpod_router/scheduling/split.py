"""Chooses, for each pod that could answer a request, between serving it whole and having a prefill pod compute it.

A split request is one `Submit` and two legs, which are priced, held and booked together. So nothing waits in the
router between the legs, where the prefill pod's lease on its blocks would run out.
"""

from collections.abc import Sequence
from typing import Literal

from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.policies.base import Policy, Priced

SplitMode = Literal["auto", "always", "never"]


def price_with_roles(
    policy: Policy, mode: SplitMode, match: PrefixMatch, candidates: Sequence[Candidate], now: float
) -> list[Priced]:
    """One entry for each answering candidate that can serve the request. A split one has its `prefill`."""
    answering = [each for each in candidates if not each.target.prefills_only]
    prefilling = [each for each in candidates if each.target.prefills_only and _can_take_leg(match, each, mode, now)]
    if not answering:
        return []
    # Apart from the transfer, a prefill's price is the same with any decode pod, so the cheapest serves them all.
    cheapest: dict[object, Priced] = {}
    if prefilling:
        priced = zip(policy.price(match, prefilling, now), prefilling, strict=True)
        for entry in sorted(priced, key=cost):
            kind = _kind(match, entry[1])
            for connector in (_connector(entry[1]), None):
                cheapest.setdefault((kind, connector), entry)
    partners = [
        cheapest.get((_kind(match, each), _connector(each))) if _can_take_leg(match, each, mode, now) else None
        for each in answering
    ]
    chosen: list[Priced] = []
    prices = policy.price_splits(match, answering, partners, now)
    for each, partner, (whole, split) in zip(answering, partners, prices, strict=True):
        is_required = _must_split(match, each)
        if partner and (is_required or mode == "always" or policy.splits(match, each, whole, split)):
            each.work, each.prefill = 0.0, partner[1]
            chosen.append((split, each))
        elif not is_required:
            chosen.append((whole, each))
    return chosen


def cost(priced: Priced) -> tuple[float, int]:
    return sum(priced[0]), priced[1].target.last_chosen


def _can_take_leg(match: PrefixMatch, candidate: Candidate, mode: SplitMode, now: float) -> bool:
    target, request = candidate.target, match.request
    if (rules := target.transfer) is None or request.route not in rules.routes:
        return False
    return rules.is_required or (request.may_split and mode != "never" and now >= target.transfers.paused_until)


def _must_split(match: PrefixMatch, candidate: Candidate) -> bool:
    rules = candidate.target.transfer
    return rules is not None and rules.is_required and match.request.route in rules.routes


def _connector(candidate: Candidate) -> str | None:
    rules = candidate.target.transfer
    return rules.connector if rules else None


def _kind(match: PrefixMatch, candidate: Candidate) -> object:
    """A decode pod trusts the blocks that it is sent, so both pods must make the same tokens of the prompt."""
    target = candidate.target
    return target.transfer and target.transfer.engine, target.pool.model, match.seen_by(target.pod)
