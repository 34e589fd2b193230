"""What is kept of a request that has ended. It holds no prompt text."""

import msgspec

from warmpod_router.scheduling.messages import Assignment, Usage

CLIENT_LEFT = 499


class RequestRecord(msgspec.Struct, kw_only=True, gc=False):
    """Where a request went, and how it ended."""

    request_id: str
    tenant: str | None = None
    alias: str | None = None
    model: str | None
    pod: str | None = None
    rank: int = 0
    prefill_pod: str | None = None
    """Set if the request was split. The hit is then this pod's."""
    status: int
    error: str | None = None
    """The error code, if the router answered in place of a pod."""
    prompt_tokens: int = 0
    predicted_tokens: int = 0
    cached_tokens: int | None = None
    """What the engine reported, if it did."""
    output_tokens: int | None = None
    is_estimate: bool | None = None
    """Whether the engine reported no token counts, so that they are the router's own."""
    held_seconds: float = 0.0
    first_byte_seconds: float | None = None
    seconds: float
    ended_at: float | None = None
    """In Unix seconds."""

    @property
    def hit_tokens(self) -> int:
        """The engine's own number where there is one, or else the prediction."""
        return min(self.prompt_tokens, self.predicted_tokens if self.cached_tokens is None else self.cached_tokens)


class PastLeg(msgspec.Struct, array_like=True, gc=False):
    assignment: Assignment
    sent_at: float
    first_output_at: float | None
    ended_at: float | None
    status: int | None
    failure: str | None
    is_blamed: bool
    usage: Usage | None
    prefill: "PastLeg | None" = None


class PastRequest(msgspec.Struct, array_like=True, gc=False):
    """References to what the request had anyway. Times are on the monotonic clock, which all processes share."""

    record: RequestRecord
    route: str
    arrived_at: float
    read_at: float | None
    parsing_at: float | None
    scored_at: float | None
    legs: list[PastLeg]
