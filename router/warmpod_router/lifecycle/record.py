from typing import Self

import msgspec

from warmpod_router.lifecycle.context import RequestContext


class RequestRecord(msgspec.Struct, kw_only=True, gc=False):
    """Where a request went, and how it ended. It holds no prompt text."""

    request_id: str
    model: str | None
    pod: str | None = None
    rank: int = 0
    status: int
    error: str | None = None
    """The error code, if the router answered in place of a pod."""
    prompt_tokens: int = 0
    predicted_tokens: int = 0
    cached_tokens: int | None = None
    """What the engine reported, if it did."""
    first_byte_seconds: float | None = None
    seconds: float
    ended_at: float | None = None
    """In Unix seconds. The status board sets it."""

    @classmethod
    def of(cls, context: RequestContext, now: float) -> Self:
        seconds = now - context.arrived_at
        record = cls(
            request_id=context.id, model=context.model, status=context.status, error=context.refusal, seconds=seconds
        )
        for leg in context.legs[-1:]:
            record.pod, record.rank = leg.pod.id, leg.assignment.rank
            record.prompt_tokens = leg.assignment.prompt_tokens if context.prompt else 0
            record.predicted_tokens = leg.assignment.predicted_tokens
            record.cached_tokens = leg.usage.cached_tokens if leg.usage else None
            record.first_byte_seconds = leg.first_output_at and leg.first_output_at - context.arrived_at
        return record

    @property
    def hit_tokens(self) -> int:
        """The engine's own number where there is one, or else the prediction."""
        return min(self.prompt_tokens, self.predicted_tokens if self.cached_tokens is None else self.cached_tokens)
