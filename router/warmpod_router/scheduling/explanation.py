"""Why a request goes where it goes. It holds no prompt text."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Self

import msgspec

from warmpod_indexer.scores import PodState
from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.policies.base import Terms

_cached = attrgetter("cached")


class PodExplanation(msgspec.Struct, kw_only=True):
    pod: str
    rank: int
    state: PodState
    cached_tokens: int
    """The hit that the policy counts on: the index's score, or more if a prefix was just routed there."""
    in_flight: int
    queued_tokens: int
    cost: float
    """The lowest wins."""
    terms: dict[str, float]
    """What adds up to the cost. With `fastest`, seconds."""
    chosen: bool
    prefill_pod: str | None = None
    """Set if the request would be split. The cost is then that of both legs."""


class Divergence(msgspec.Struct):
    """Where the prompt leaves the longest cached prefix."""

    pod: str
    rank: int
    token: int
    block: int
    block_size: int

    @classmethod
    def of(cls, longest: tuple[str, int, int, int] | None) -> Self | None:
        if longest is None:
            return None
        pod, rank, token, size = longest
        return cls(pod, rank, token, token // size, size)


class Explanation(msgspec.Struct, kw_only=True):
    policy: str
    prompt_tokens: int
    pods: list[PodExplanation]
    """Cheapest first."""
    divergence: Divergence | None
    """None for a prompt that cannot be scored."""
    salts_by_key: bool = False
    """Whether real requests are salted by their caller's key. The explained one must then carry that salt."""


def cheapest_few(priced: Sequence[tuple[Terms, Candidate]]) -> list[tuple[str, int, int, int, Terms]]:
    """Plain tuples, since every leg keeps them and few are ever asked about."""
    return [(each.target.pod, each.target.rank, each.cached, each.target.running, terms) for terms, each in priced[:3]]


def longest_prefix(match: PrefixMatch, candidates: Sequence[Candidate]) -> tuple[str, int, int, int] | None:
    if not (candidates and match.request.prompt):
        return None
    target = (longest := max(candidates, key=_cached)).target
    return target.pod, target.rank, longest.cached, target.block_size or match.block_size


def explanation(
    policy: str, names: Sequence[str], match: PrefixMatch, priced: Sequence[tuple[Terms, Candidate]]
) -> Explanation:
    pods = [
        PodExplanation(
            pod=candidate.target.pod,
            rank=candidate.target.rank,
            state=candidate.state,
            cached_tokens=candidate.cached,
            in_flight=candidate.target.running,
            queued_tokens=candidate.target.queued_tokens + candidate.target.peers.queued_tokens,
            cost=sum(terms),
            terms=dict(zip(names, terms, strict=False)),
            chosen=position == 0,
            prefill_pod=candidate.prefill.target.pod if candidate.prefill else None,
        )
        for position, (terms, candidate) in enumerate(priced)
    ]
    divergence = Divergence.of(longest_prefix(match, [candidate for _, candidate in priced]))
    return Explanation(policy=policy, prompt_tokens=match.tokens, pods=pods, divergence=divergence)
