"""A line of `--capture`: a row of Mooncake's trace format, with more fields. `warmpod simulate` reads it."""

from typing import Annotated

import msgspec

_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
_Cost = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class MeasuredFleet(msgspec.Struct, omit_defaults=True):
    """The pods of one model, under the names of `simulate`'s options. What was not measured is left out."""

    pods: _Positive | None = None
    cache_tokens: _Positive | None = None
    block_size: _Positive | None = None
    max_sequences: _Positive | None = None
    step_ms: _Cost | None = None
    decode_context_ns: _Cost | None = None
    prefill_token_us: _Cost | None = None
    prefill_context_ns: _Cost | None = None


class CapturedRequest(msgspec.Struct, omit_defaults=True, gc=False):
    timestamp: int
    """Of its arrival, in Unix milliseconds."""
    duration_ms: int
    input_length: int
    output_length: int
    cached_tokens: int | None
    model: str | None
    adapter: str | None = None
    tenant: str | None = None
    conversation: int | None = None
    fleet: MeasuredFleet | None = None
    hash_tokens: int | None = None
    hash_ids: list[int] | None = None
