"""Follows a stream of server-sent events: where its output starts, whether it reports an error, and how it ends."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from warmpod_router.protocol.usage import read_usage
from warmpod_router.scheduling.messages import Usage

_LONGEST_EVENT = 1 << 20
_LAST_EVENTS = (
    b"data: [DONE]",
    b"data:[DONE]",
    b"event: message_stop",
    b"event: response.completed",
    b"event: response.incomplete",
    b"event: response.failed",
)
# The events of Messages and Responses that an engine can send before it has computed anything.
_OPENING_TYPES = ("ping", "message_start", "content_block_start", "created", "queued", "in_progress", "added")
_ERROR_STATUSES = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "rate_limit_error": 429,
    "overloaded_error": 429,
}


class EventStream:
    __slots__ = (
        "_last",
        "_last_usage",
        "_opening_usage",
        "error_status",
        "has_output",
        "output_events",
        "response_id",
        "unfinished",
    )

    def __init__(self) -> None:
        self.unfinished = b""
        self.has_output = False
        self.output_events = 0
        """The events since the first output. Engines send about one for each token."""
        self.response_id: str | None = None
        self.error_status: int | None = None
        """The status that an error event stands for. Engines send 200 before they know how a request will go."""
        self._last = self._last_usage = b""
        self._opening_usage: Usage | None = None

    def feed(self, data: bytes) -> bytes:
        """The events that `data` completes. The rest waits in `unfinished`, so an error event can always follow."""
        if self.unfinished or not data.endswith(b"\n\n"):
            data = self._cut(self.unfinished + data)
            if not data:
                return data
        if not self.has_output or b'"error"' in data:
            self._inspect(data)
        if b'_tokens"' in data or b'"cache_n"' in data:
            self._last_usage = data
        self.output_events += self.has_output and data.count(b"data:")
        self._last = data
        return data

    @property
    def is_open(self) -> bool:
        """Whether the stream has shown nothing yet of how the request goes."""
        return not (self.has_output or self.error_status or self.concluded())

    def concluded(self) -> bool:
        """Whether the latest event is one with which an engine ends its answer."""
        event = (self._last + self.unfinished).replace(b"\r\n", b"\n").rstrip().rpartition(b"\n\n")[2]
        return event.startswith(_LAST_EVENTS)

    def estimated_output_tokens(self) -> int:
        return max(int(self.has_output), self.output_events - self.concluded())

    def usage(self) -> Usage | None:
        lines = [line for line in _data_lines(self._last_usage) if b'_tokens"' in line or b'"cache_n"' in line]
        last, first = next(filter(None, map(read_usage, reversed(lines))), None), self._opening_usage
        if last and first and last.cached_tokens is None:
            return last._replace(
                prompt_tokens=first.prompt_tokens or last.prompt_tokens, cached_tokens=first.cached_tokens
            )
        return last

    def _cut(self, data: bytes) -> bytes:
        end = max(
            (at + len(mark) for mark in (b"\n\n", b"\n\r\n", b"\r\r") if (at := data.rfind(mark)) >= 0), default=0
        )
        if len(data) - end > _LONGEST_EVENT:
            end = len(data)
        self.unfinished = data[end:]
        return data[:end]

    def _inspect(self, data: bytes) -> None:
        for line in _data_lines(data):
            if self.has_output and b'"error"' not in line:
                continue
            event = _decode(line)
            match event:
                case {"type": "message_start"}:
                    self._opening_usage = read_usage(line)
                case {"response": {"id": str(response_id)}}:
                    self.response_id = response_id
            self.error_status = self.error_status or error_status(event)
            if not (self.has_output or self.error_status) and _ends_without_output(event):
                self.error_status = 502
            self.has_output = self.has_output or (not self.error_status and _is_output(event))


def is_keep_alive(events: bytes) -> bool:
    """Whether whole events are only comments and pings, which show no progress."""
    if not events.startswith((b":", b"event: ping")):
        return False
    return all(b'"ping"' in line or line == b"{}" for line in _data_lines(events))


def error_status(answer: object) -> int | None:
    """The status that an event or a document stands for, if it is an error."""
    if not isinstance(answer, dict):
        return None
    error = answer.get("error")
    if answer.get("type") == "response.failed" and isinstance(answer.get("response"), dict):
        error = answer["response"].get("error") or "failed"
    if not error and "error" not in (answer.get("type"), answer.get("object")):
        return None
    details = error if isinstance(error, dict) else answer
    code = details.get("code")
    return code if type(code) is int and 400 <= code < 600 else _ERROR_STATUSES.get(str(details.get("type")), 500)


def document_error_status(document: bytes) -> int | None:
    return error_status(_decode(document)) if b'"error"' in document[:32] and len(document) < _LONGEST_EVENT else None


def document_error_message(document: bytes) -> str | None:
    match _decode(document):
        case {"error": {"message": str(message)}} | {"message": str(message)}:
            return message[:2000]
    return None


def _ends_without_output(event: Any) -> bool:
    """Even an empty answer has a finish reason before `[DONE]`. An engine that is shutting down gives "abort"."""
    match event:
        case {"choices": [{"finish_reason": "abort" | "error"} as choice]}:
            return not (choice.get("text") or _has_content(choice.get("delta"), ("role",)))
    return isinstance(event, bytes) and event == b"[DONE]"


def _is_output(event: Any) -> bool:
    if not isinstance(event, dict):
        return bool(event)  # Of an unknown format, anything counts.
    if isinstance(choices := event.get("choices"), list):
        return any(_has_content(choice, ("index", "role")) for choice in choices)
    if "delta" in event:
        return _has_content(event["delta"], ("type",))
    return bool(event) and str(event.get("type")).rpartition(".")[2] not in _OPENING_TYPES


def _has_content(part: Any, ignored: tuple[str, ...]) -> bool:
    if not isinstance(part, dict):
        return bool(part)
    values = [value for name, value in part.items() if name not in ignored and name != "delta"]
    return any(values) or ("delta" in part and _has_content(part["delta"], ignored))


def _data_lines(events: bytes) -> Iterator[bytes]:
    return (line[5:].strip() for line in events.splitlines() if line.startswith(b"data:"))


def _decode(text: bytes) -> Any:
    """The JSON value, or else the text itself."""
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)
    return text
