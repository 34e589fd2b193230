"""What the indexer answers."""

from collections.abc import Mapping
from enum import StrEnum

import msgspec


class PodState(StrEnum):
    """How far a publisher's scores can be trusted."""

    EXACT = "exact"
    """Every event since its cache was empty has been applied."""
    RECOVERING = "recovering"
    """Missed events are being fetched."""
    PARTIAL = "partial"
    """What is listed is there, and more may be."""
    ESTIMATED = "estimated"
    """A guess: from what was routed to it, or from events that do not show all that a hit needs."""


class PodScore(msgspec.Struct, gc=False):
    """How much of a prompt one data-parallel rank of one pod holds."""

    pod: str
    rank: int
    cached_tokens: int
    tiers: Mapping[str, int]
    state: PodState
    seq: int | None
    """The last event batch applied, or None before the first."""


class Scores(msgspec.Struct):
    prompt_tokens: int
    pods: list[PodScore]
    """Best first, known pods with no hit included."""
