"""Reads token counts from an engine's answer, whole or streamed, in the shapes of all prompt routes."""

import msgspec

from warmpod_router.scheduling.messages import Count, Usage


class _TokenDetails(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None


class _Counts(msgspec.Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _TokenDetails | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: _TokenDetails | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cached_tokens: Count | None = None


class _Timings(msgspec.Struct, gc=False):
    """llama.cpp sends these with a stream's last chunk, whether or not usage was asked for."""

    cache_n: Count | None = None
    prompt_n: Count = 0
    predicted_n: Count | None = None


class _UsageHolder(msgspec.Struct, gc=False):
    usage: _Counts | None = None
    meta_info: _Counts | None = None
    """The counts of `/generate`."""
    timings: _Timings | None = None
    # The events of /v1/responses and /v1/messages wrap the answer.
    response: "_UsageHolder | None" = None
    message: "_UsageHolder | None" = None


_decode_answer = msgspec.json.Decoder(_UsageHolder).decode


def read_usage(document: bytes) -> Usage | None:
    try:
        answer = _decode_answer(document)
    except (ValueError, RecursionError):
        return None
    if (timings := answer.timings) and timings.cache_n is not None:
        return Usage(timings.cache_n + timings.prompt_n, timings.predicted_n, timings.cache_n)
    counts = (answer.response or answer.message or answer).usage or answer.meta_info
    if counts is None:
        return None
    if counts.prompt_tokens is not None:
        cached = (counts.prompt_tokens_details or counts).cached_tokens
        return Usage(counts.prompt_tokens, counts.completion_tokens, cached)
    if counts.input_tokens_details is not None:
        return Usage(counts.input_tokens, counts.output_tokens, counts.input_tokens_details.cached_tokens)
    tokens, read, written = counts.input_tokens, counts.cache_read_input_tokens, counts.cache_creation_input_tokens
    if tokens is not None and written is not None:
        tokens += written + (read or 0)
    # Without a count of written tokens, engines disagree on whether `input_tokens` includes the cached ones.
    return Usage(None if read and written is None else tokens, counts.output_tokens, read)


class ResponseState(msgspec.Struct, gc=False):
    """What an answer or an event of `/v1/responses` says of its response."""

    id: str | None = None
    status: str | None = None
    response: "ResponseState | None" = None

    @property
    def is_running(self) -> bool:
        return self.status in ("queued", "in_progress")


def read_response(document: bytes) -> ResponseState:
    try:
        state = msgspec.json.decode(document, type=ResponseState)
    except (ValueError, RecursionError):
        return ResponseState()
    return state.response or state
