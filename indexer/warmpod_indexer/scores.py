"""What the indexer answers."""

import random
from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import NamedTuple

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


class PodFilter(NamedTuple):
    """Which pods an answer lists. See `Scorer.score`."""

    pods: Collection[str] | None = None
    limit: int | None = None
    also: Collection[str] = ()


def best_pods(
    scores: list[PodScore], limit: int, also: Collection[str] = (), dice: random.Random | None = None
) -> list[PodScore]:
    """Of sorted scores, every rank of the `limit` best pods and of those in `also`.

    Lots are drawn among pods that tie, or all callers would pile their load on the first few.
    """
    best = {score.pod: score.cached_tokens for score in reversed(scores)}
    if len(best) <= limit:
        return scores
    draw = (dice or random).random
    drawn = sorted([(tokens + draw(), pod) for pod, tokens in best.items()], reverse=True)
    kept = {pod for _, pod in drawn[:limit]}.union(also)
    return [score for score in scores if score.pod in kept]
