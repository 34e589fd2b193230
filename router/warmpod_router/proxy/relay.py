"""One attempt to have a pod answer, and the passage of that answer to the client."""

import asyncio
import math
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from multidict import CIMultiDict

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import stream_response
from warmpod_router.failures import Failure
from warmpod_router.flight import Flight
from warmpod_router.proxy import headers
from warmpod_router.proxy.shortcut import take_shortcut
from warmpod_router.proxy.upstream import Upstream
from warmpod_router.usage import EventStream, read_usage
from warmpod_router.watchdog import Stalled, Watch, Watchdog

# An answer up to this size is read whole, so that another pod can step in if it breaks.
_WHOLE_ANSWER_BYTES = 4 * 2**20
_POD_FAULTS = (aiohttp.ClientError, HttpProcessingError, OSError, RuntimeError, Stalled)


@dataclass(frozen=True, slots=True)
class Timeouts:
    first_byte: float
    idle: float
    client: float


@dataclass(slots=True)
class Opening:
    """As much of a pod's answer as is held before the client hears anything."""

    response: aiohttp.ClientResponse
    data: bytes
    events: EventStream | None
    """Set for server-sent events."""


class Relay:
    def __init__(self, upstream: Upstream, watchdog: Watchdog, timeouts: Timeouts) -> None:
        self._upstream = upstream
        self._watchdog = watchdog
        self._timeouts = timeouts

    async def ask(self, flight: Flight, target: str, sent: CIMultiDict[str]) -> Opening:
        """Raises `Failure`. The caller must release the response, which cancels the pod's work if it is unfinished."""
        pod, response = flight.placed.pod, None
        try:
            with self._watchdog.watch(self._timeouts.first_byte if flight.stream else math.inf, pod) as watch:
                response = await self._upstream.post(f"{pod.spec.scheme}://{pod.id}{target}", sent, flight.body)
                return await self._open(response, watch)
        except BaseException as error:
            if response is not None:
                response.close()
            if isinstance(error, _POD_FAULTS):
                raise Failure.of(error) from None
            raise

    async def _open(self, response: aiohttp.ClientResponse, watch: Watch) -> Opening:
        # Engines send a stream's headers before they have computed anything, so only the body counts as a first byte.
        kind = response.headers.get("content-type", "").lower()
        events = EventStream() if response.status == 200 and kind.startswith("text/event-stream") else None
        whole = response.status != 200 or "json" in kind or "content-length" in response.headers
        chunks, size = [], 0
        while data := await response.content.readany():
            watch.quiet, watch.limit = 0.0, self._timeouts.idle
            if events is not None:
                if data := events.feed(data):
                    return Opening(response, data, events)
                continue
            chunks.append(data)
            size += len(data)
            if not whole or size > _WHOLE_ANSWER_BYTES or response.content.at_eof():
                break
        if events is not None and not events.concluded():
            raise aiohttp.ClientPayloadError("the stream ended before its first event")
        return Opening(response, b"".join(chunks), events)

    async def deliver(self, request: web.Request, flight: Flight, opening: Opening) -> web.StreamResponse:
        response = opening.response
        flight.status = response.status
        answer_headers = headers.for_client(response.headers)
        answer_headers.update(flight.answer_headers())
        if opening.events is None and response.content.at_eof():
            flight.usage = read_usage(opening.data) if flight.prompt else None
            return web.Response(status=response.status, headers=answer_headers, body=opening.data)
        flight.first_byte()
        answer = stream_response(request, answer_headers, response.status)
        if opening.events is None:
            answer.content_length = response.content_length
        try:
            with self._watchdog.watch() as watch:
                await answer.prepare(request)
                await self._copy(request, flight, opening, answer, watch)
        except Stalled as stall:
            if watch.pod is None:
                flight.abandon()
                _hang_up(request)
            else:
                await self._break_off(request, flight, opening, answer, Failure.of(stall))
        except Failure as failure:
            await self._break_off(request, flight, opening, answer, failure)
        except (ConnectionError, asyncio.CancelledError) as error:
            # Clients hang up as soon as they have read a stream's last event.
            if opening.events is None or not opening.events.concluded():
                flight.abandon()
            if not isinstance(error, ConnectionError):
                raise
        finally:
            if opening.events is not None:
                flight.usage = opening.events.usage()
        return answer

    async def _copy(
        self, request: web.Request, flight: Flight, opening: Opening, answer: web.StreamResponse, watch: Watch
    ) -> None:
        """Nothing is read while the client is behind."""
        content, data, events, pod = opening.response.content, opening.data, opening.events, flight.placed.pod
        idle_limit, client_limit = self._timeouts.idle, self._timeouts.client
        client = request.transport if "transfer-encoding" in answer.headers else None
        while True:
            if data:
                watch.quiet, watch.limit, watch.pod = 0.0, client_limit, None
                await answer.write(data)
            watch.quiet, watch.limit, watch.pod = 0.0, idle_limit, pod
            try:
                data = content.read_nowait()
                if not data and events is not None and client is not None and not content.is_eof():
                    await take_shortcut(opening.response, client, events, watch)
                data = data or await content.readany()
            except _POD_FAULTS as error:
                raise Failure.of(error) from None
            if not data:
                break
            if events is not None:
                data = events.feed(data)
        if events is not None and not (_states_its_end(opening.response) or events.concluded()):
            raise Failure.of(aiohttp.ServerDisconnectedError())
        watch.quiet, watch.limit, watch.pod = 0.0, client_limit, None
        await answer.write_eof(b"" if events is None else events.unfinished)

    async def _break_off(
        self, request: web.Request, flight: Flight, opening: Opening, answer: web.StreamResponse, failure: Failure
    ) -> None:
        """Ends an answer that has begun, in a way that no client can take for a complete one."""
        events = opening.events
        if events is not None and events.concluded():
            ending = events.unfinished
        else:
            flight.fail(failure)
            flight.status = failure.error.status
            if events is None:
                _hang_up(request)
                return
            ending = _error_event(flight.path, failure.error)
        opening.response.close()
        try:
            with self._watchdog.watch(self._timeouts.client):
                await answer.write_eof(ending)
        except (Stalled, ConnectionError):
            _hang_up(request)


def _states_its_end(response: aiohttp.ClientResponse) -> bool:
    """If not, the answer ends when the connection does, and a crash looks the same."""
    return "transfer-encoding" in response.headers or "content-length" in response.headers


def _hang_up(request: web.Request) -> None:
    if request.transport is not None:
        request.transport.abort()


def _error_event(path: str, error: ApiError) -> bytes:
    if path in ("/v1/responses", "/v1/messages"):
        body = {"type": "error", "code": error.code, "message": error.message} | error.body()
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(body)
    return b"data: %b\n\n" % msgspec.json.encode(error.body())
