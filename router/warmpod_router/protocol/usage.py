"""Reads token counts from an engine's answer, whole or streamed, in the shapes of all four prompt routes."""

import msgspec

from warmpod_router.scheduling.messages import Count, Usage

_LONGEST_EVENT = 1 << 20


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


class _UsageHolder(msgspec.Struct, gc=False):
    usage: _Counts | None = None
    # The events of /v1/responses and /v1/messages wrap the answer.
    response: "_UsageHolder | None" = None
    message: "_UsageHolder | None" = None


_decode_answer = msgspec.json.Decoder(_UsageHolder).decode


def read_usage(document: bytes) -> Usage | None:
    try:
        answer = _decode_answer(document)
    except (ValueError, RecursionError):
        return None
    counts = (answer.response or answer.message or answer).usage
    if counts is None:
        return None
    if counts.prompt_tokens is not None:
        cached = (counts.prompt_tokens_details or _TokenDetails()).cached_tokens
        return Usage(counts.prompt_tokens, counts.completion_tokens, cached)
    if counts.input_tokens_details is not None:
        return Usage(counts.input_tokens, counts.output_tokens, counts.input_tokens_details.cached_tokens)
    # Engines disagree on whether this shape's input_tokens includes the cached ones.
    return Usage(None, counts.output_tokens, counts.cache_read_input_tokens)


class EventStream:
    """Cuts a stream of server-sent events at event boundaries, and keeps the events that may hold its usage."""

    __slots__ = ("_first_usage", "_last", "_last_usage", "unfinished")

    def __init__(self) -> None:
        self.unfinished = b""
        self._last = self._first_usage = self._last_usage = b""

    def feed(self, data: bytes) -> bytes:
        """The events that `data` completes. The rest waits in `unfinished`, so an error event can always follow."""
        if self.unfinished or not data.endswith(b"\n\n"):
            data = self._cut(self.unfinished + data)
            if not data:
                return data
        if b'"usage"' in data:
            self._first_usage = self._first_usage or data
            self._last_usage = data
        self._last = data
        return data

    def _cut(self, data: bytes) -> bytes:
        end = max(
            (at + len(mark) for mark in (b"\n\n", b"\n\r\n", b"\r\r") if (at := data.rfind(mark)) >= 0), default=0
        )
        if len(data) - end > _LONGEST_EVENT:
            end = len(data)
        self.unfinished = data[end:]
        return data[:end]

    def concluded(self) -> bool:
        """Whether the latest event is one with which an engine ends its answer."""
        event = (self._last + self.unfinished).replace(b"\r\n", b"\n").rstrip().rpartition(b"\n\n")[2]
        return event.startswith(_LAST_EVENTS)

    def usage(self) -> Usage | None:
        last = _last_usage(self._last_usage)
        if last is not None and last.cached_tokens is None and self._first_usage.startswith(b"event: message_start"):
            opening = self._first_usage.partition(b"\n\n")[0]
            return last._replace(cached_tokens=(_last_usage(opening) or last).cached_tokens)
        return last


_LAST_EVENTS = (
    b"data: [DONE]",
    b"data:[DONE]",
    b"event: message_stop",
    b"event: response.completed",
    b"event: response.incomplete",
    b"event: response.failed",
)


def _last_usage(events: bytes) -> Usage | None:
    for line in reversed(events.splitlines()):
        if line.startswith(b"data:") and b'"usage"' in line and (usage := read_usage(line[5:])):
            return usage
    return None
