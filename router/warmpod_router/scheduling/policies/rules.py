"""The policies that follow a fixed rule. The last four are the published rules of other routers, for comparison."""

from collections.abc import Collection, Sequence
from operator import attrgetter

from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.policies.base import Policy, Terms
from warmpod_router.scheduling.state.target import Target


class RoundRobin(Policy):
    def shortlist(self, match: PrefixMatch, eligible: Collection[str]) -> list[Target]:
        return sorted(match.targets(eligible), key=attrgetter("last_chosen"))[: 1 + match.request.fallbacks]

    def price(self, match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> list[Terms]:
        return [()] * len(candidates)


class LeastLoad(Policy):
    terms: tuple[str, ...] = ("requests",)
    samples_large_fleets = True

    def price(self, match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> list[Terms]:
        return [(_running(each),) for each in candidates]


class LongestPrefix(LeastLoad):
    """Load stays below one token, so it only breaks ties."""

    terms = ("new_tokens", "load")

    def price(self, match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> list[Terms]:
        return [(match.tokens - each.cached, 1 - 1 / (1 + _running(each))) for each in candidates]


class Threshold(Policy):
    """SGLang's `cache_aware`: the best match, unless it is poor or the fleet is out of balance."""

    terms = ("new_tokens", "load")

    def price(self, match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> list[Terms]:
        loads = list(map(_in_flight, candidates))
        unbalanced = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
        if unbalanced or max(each.cached for each in candidates) < 0.3 * match.tokens:
            return [(0, load) for load in loads]
        return [(match.tokens - each.cached, 1 - 1 / (1 + _in_flight(each))) for each in candidates]


class Weighted(Policy):
    """llm-d's default scorers. Its highest score wins, so each term is what that scorer falls short of its weight."""

    terms = ("prefix", "queue", "cache_use")

    def splits(self, match: PrefixMatch, decode: Candidate, whole: Terms, split: Terms) -> bool:
        """With the `nonCachedTokens` of its sample deployments."""
        return match.tokens - decode.cached >= 16

    def price(self, match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> list[Terms]:
        waiting = [each.target.engine.waiting if each.target.engine else 0 for each in candidates]
        shortest, spread = min(waiting), max(waiting) - min(waiting)
        return [
            (
                3 * (1 - each.cached / max(1, match.tokens)),
                2 * (queue - shortest) / spread if spread else 0,
                2 * each.target.engine.kv_usage if each.target.engine else 0,
            )
            for each, queue in zip(candidates, waiting, strict=True)
        ]


class Additive(Policy):
    """Dynamo's: the blocks left to prefill, plus the distinct blocks that the pod's requests would hold."""

    terms = ("prefill_blocks", "held_blocks")

    def splits(self, match: PrefixMatch, decode: Candidate, whole: Terms, split: Terms) -> bool:
        """Its `--router-conditional-disagg`, with the default limits."""
        return match.tokens - decode.cached >= min(2048, 0.7 * match.tokens)

    def price(self, match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> list[Terms]:
        terms: list[Terms] = []
        for each in candidates:
            tiers = each.score.tiers if each.score else {}
            discount = sum(tokens * {"gpu": 0, "cpu": 0.25}.get(tier, 0.75) for tier, tokens in tiers.items())
            held = each.target.distinct_tokens + each.target.peers.distinct_tokens + match.tokens - each.shared
            terms.append(((_to_prefill(match, each) + discount) / match.block_size, held / match.block_size))
        return terms


class Product(Policy):
    """LMetric's: the tokens left to prefill, times the requests in flight."""

    terms = ("tokens_by_requests",)

    def price(self, match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> list[Terms]:
        return [(_to_prefill(match, each) * (_in_flight(each) + 1),) for each in candidates]


def _running(candidate: Candidate) -> int:
    return candidate.target.running + candidate.ahead.requests


def _in_flight(candidate: Candidate) -> int:
    return candidate.target.in_flight + candidate.target.peers.in_flight + candidate.ahead.requests


def _to_prefill(match: PrefixMatch, candidate: Candidate) -> int:
    return candidate.target.queued_tokens + candidate.target.peers.queued_tokens + match.tokens - candidate.cached
