"""Why a request goes where it goes. It holds no prompt text."""

from collections.abc import Sequence

import msgspec

from warmpod_indexer.scores import PodState
from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.policies.base import Terms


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


class Divergence(msgspec.Struct):
    """Where the prompt leaves the longest cached prefix."""

    pod: str
    rank: int
    token: int
    block: int
    block_size: int


class Explanation(msgspec.Struct, kw_only=True):
    policy: str
    prompt_tokens: int
    pods: list[PodExplanation]
    """Cheapest first."""
    divergence: Divergence | None
    """None for a prompt that cannot be scored."""
    salts_by_key: bool = False
    """Whether real requests are salted by their caller's key. The explained one must then carry that salt."""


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
            terms=dict(zip(names, terms, strict=True)) if names else {},
            chosen=position == 0,
        )
        for position, (terms, candidate) in enumerate(priced)
    ]
    divergence = None
    if priced and match.request.prompt:
        longest = max([candidate for _, candidate in priced], key=lambda candidate: candidate.cached)
        target, size = longest.target, longest.target.block_size or match.block_size
        divergence = Divergence(target.pod, target.rank, longest.cached, longest.cached // size, size)
    return Explanation(policy=policy, prompt_tokens=match.tokens, pods=pods, divergence=divergence)
