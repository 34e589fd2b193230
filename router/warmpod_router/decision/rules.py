"""The policies that follow a fixed rule. Each gives every offer the terms of a cost, and the lowest sum wins.

The last four are the published rules of other routers, kept for comparison.
"""

from collections.abc import Sequence

from warmpod_router.decision.offers import Offer, Survey

Terms = tuple[float, ...]


def round_robin(survey: Survey, offers: Sequence[Offer]) -> list[Terms]:
    """All cost the same, and a tie goes to the pod that was chosen longest ago."""
    return [()] * len(offers)


def least_load(survey: Survey, offers: Sequence[Offer]) -> list[Terms]:
    return [(offer.target.running,) for offer in offers]


def longest_prefix(survey: Survey, offers: Sequence[Offer]) -> list[Terms]:
    """Load stays below one token, so it only breaks ties."""
    return [(survey.tokens - offer.cached, 1 - 1 / (1 + offer.target.running)) for offer in offers]


def threshold(survey: Survey, offers: Sequence[Offer]) -> list[Terms]:
    """SGLang's `cache_aware`: the best match, unless it is poor or the fleet is out of balance."""
    loads = list(map(_in_flight, offers))
    unbalanced = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
    if unbalanced or max(offer.cached for offer in offers) < 0.3 * survey.tokens:
        return [(0, load) for load in loads]
    return [(survey.tokens - offer.cached, 1 - 1 / (1 + load)) for offer, load in zip(offers, loads, strict=True)]


def weighted(survey: Survey, offers: Sequence[Offer]) -> list[Terms]:
    """llm-d's default scorers. Its highest score wins, so each term is what that scorer falls short of its weight."""
    engines = [offer.target.engine for offer in offers]
    waiting = [engine.waiting if engine else 0 for engine in engines]
    shortest, spread = min(waiting), max(waiting) - min(waiting)
    return [
        (
            3 * (1 - offer.cached / max(1, survey.tokens)),
            2 * (queue - shortest) / spread if spread else 0,
            2 * engine.kv_usage if engine else 0,
        )
        for offer, engine, queue in zip(offers, engines, waiting, strict=True)
    ]


def additive(survey: Survey, offers: Sequence[Offer]) -> list[Terms]:
    """Dynamo's: the blocks left to prefill, plus the distinct blocks that the pod's requests would hold."""
    terms: list[Terms] = []
    for offer in offers:
        target = offer.target
        tiers = offer.score.tiers if offer.score else {}
        discount = sum(tokens * {"gpu": 0, "cpu": 0.25}.get(tier, 0.75) for tier, tokens in tiers.items())
        held = target.distinct_tokens + target.peers.distinct_tokens + survey.tokens - offer.shared
        terms.append(((_to_prefill(survey, offer) + discount) / survey.block_size, held / survey.block_size))
    return terms


def product(survey: Survey, offers: Sequence[Offer]) -> list[Terms]:
    """LMetric's: the tokens left to prefill, times the requests in flight."""
    return [(_to_prefill(survey, offer) * (_in_flight(offer) + 1),) for offer in offers]


def _in_flight(offer: Offer) -> int:
    return offer.target.in_flight + offer.target.peers.in_flight


def _to_prefill(survey: Survey, offer: Offer) -> int:
    return offer.target.queued_tokens + offer.target.peers.queued_tokens + survey.tokens - offer.cached
