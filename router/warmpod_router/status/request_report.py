"""The answer of `GET /v1/requests/ID`. It holds no prompt text."""

import msgspec

from warmpod_indexer.scores import PodState
from warmpod_router.live.records import RequestRecord
from warmpod_router.scheduling.explanation import Divergence


class TimeSpent(msgspec.Struct):
    """In seconds, which add up to the request's."""

    reading: float
    waiting_for_cpu: float
    tokenizing: float
    """With parsing and scoring."""
    held: float = 0.0
    failed_legs: float = 0.0
    prefill: float = 0.0
    """From sending to the first token, so with the engine's own queue."""
    transfer: float = 0.0
    """For a split request: from the prefill pod's answer to the first token."""
    decoding: float = 0.0
    on_pod: float = 0.0
    """In place of prefill and decoding, where no first token was seen."""


class CandidateReport(msgspec.Struct):
    pod: str
    rank: int
    cached_tokens: int
    in_flight: int
    cost: float
    terms: dict[str, float]


class LegReport(msgspec.Struct, kw_only=True):
    pod: str
    rank: int
    state: PodState
    status: int | None
    failure: str | None
    sent_seconds: float
    """After the request's arrival."""
    held_for: dict[str, float]
    """Seconds by cause: `turn`, `prefill` or `room`."""
    expected_first_token_seconds: float
    first_token_seconds: float | None
    seconds: float
    predicted_tokens: int
    cached_tokens: int | None
    candidates: list[CandidateReport]
    """The cheapest few. The first was chosen."""
    divergence: Divergence | None
    prefill: "LegReport | None" = None
    """The prefill leg, if the request was split."""


class RequestReport(RequestRecord, kw_only=True, gc=True):
    route: str
    policy: str
    time: TimeSpent
    legs: list[LegReport]
