"""Reads an answer as it passes the gateway: its status, its first byte and its usage."""

from warmpod_router.failures import Failure
from warmpod_router.flight import Flight
from warmpod_router.usage import EventStream, read_usage

_LONGEST_READ_BYTES = 4 * 2**20


class AnswerReader:
    def __init__(self, flight: Flight, sees_body: bool) -> None:
        self._flight = flight
        self._events: EventStream | None = None
        self._document = bytearray()
        self.complete = not sees_body

    def start(self, headers: dict[str, str]) -> None:
        text = headers.get(":status", "")
        status = self._flight.status = int(text) if len(text) == 3 and text.isdecimal() else 200
        if status >= 500:
            self._flight.fail(Failure.answered(status))
        if headers.get("content-type", "").lower().startswith("text/event-stream"):
            self._events = EventStream()

    def feed(self, data: bytes) -> None:
        if self._events is not None:
            if self._flight.first_byte_at is None and data:
                self._flight.first_byte()
            self._events.feed(data)
        elif self._flight.prompt is not None and len(self._document) < _LONGEST_READ_BYTES:
            self._document += data

    def close(self) -> None:
        events = self._events
        self._flight.usage = read_usage(bytes(self._document)) if events is None else events.usage()
        if self._flight.status == 200 and not (self.complete or (events is not None and events.concluded())):
            self._flight.abandon()
