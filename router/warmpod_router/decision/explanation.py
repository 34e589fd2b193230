"""Why a request goes where it goes. It holds no prompt text."""

import msgspec

from warmpod_indexer.scores import PodState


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


class Divergence(msgspec.Struct, kw_only=True):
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
    """If so, a real request has its caller's salt, which the explained one must bring itself."""
