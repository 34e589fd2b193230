"""Moves one request's bytes: from the client to a pod, and the answer back."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import error_response, stream_response
from warmpod_router.lifecycle.context import CLIENT_LEFT, LONGEST_DOCUMENT_BYTES, Leg, RequestContext
from warmpod_router.lifecycle.pipeline import Pipeline
from warmpod_router.lifecycle.split import can_do_without
from warmpod_router.lifecycle.verdict import CannotConnect, Failure, judge_error
from warmpod_router.lifecycle.watchdog import Stalled, Watch
from warmpod_router.protocol.cors import ALLOW_ORIGIN
from warmpod_router.protocol.errors import error_event, out_of_descriptors
from warmpod_router.protocol.events import EventStream, is_keep_alive
from warmpod_router.proxy import headers
from warmpod_router.proxy.connections import InferenceServer
from warmpod_router.proxy.pod_response import PodResponse
from warmpod_router.proxy.upstream import Upstream

_POD_FAULTS = (CannotConnect, OSError, RuntimeError, Stalled)
_FLUSH_POLL_SECONDS = 0.02


class ProxyExchange:
    fallbacks = 0
    may_read_whole_body = False
    sends_prefills = True
    answer: web.StreamResponse

    def __init__(
        self, request: web.BaseRequest, server: InferenceServer, pipeline: Pipeline, upstream: Upstream
    ) -> None:
        self.headers: Mapping[str, str] = request.headers
        self._request, self._server, self._pipeline, self._upstream = request, server, pipeline, upstream
        self._response: PodResponse | None = None
        self._opening = b""

    def accept(self) -> None:
        if not self._server.has_descriptors_for(self._pipeline.in_flight):
            raise out_of_descriptors()
        request = self._request
        expects = request.headers.get("expect", "").lower() == "100-continue" and request.version >= (1, 1)
        if expects and request.transport is not None:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def read(self) -> bytes:
        try:
            return await self._request.content.readany()
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "The body does not match its Transfer-Encoding.", code="invalid_encoding") from None

    def sees_tokens(self, context: RequestContext) -> bool:
        return True

    def reachable(self) -> None:
        return None

    def refuse(self, context: RequestContext, error: ApiError) -> None:
        self.answer = error_response(error, context.route.name)
        self.answer.headers.update(context.answer_headers())
        if self._pipeline.draining or error.code == "out_of_descriptors":
            self.answer.force_close()

    def release(self) -> None:
        """Frees the connection to the pod. That cancels the pod's work, if it is unfinished."""
        if self._response is not None:
            self._response.release()

    async def send(self, context: RequestContext, leg: Leg) -> None:
        self.release()
        settings, watchdog = self._pipeline.settings, self._pipeline.watchdog
        lag = watchdog.lag_seconds()
        try:
            with watchdog.watch(settings.first_byte_timeout if leg.request.stream else math.inf, leg.pod) as watch:
                watch.can_move = lambda: self._pipeline.can_retry(context)
                self._response = await self._request_of(context, leg)
                await self._read_opening(self._response, context, leg, watch)
        except _POD_FAULTS as error:
            lagged = watchdog.lag_seconds() - lag > settings.connect_timeout / 2
            leg.status, leg.failure = None, judge_error(error, router_lagged=lagged)

    async def send_prefill(self, context: RequestContext, leg: Leg) -> None:
        settings, watchdog = self._pipeline.settings, self._pipeline.watchdog
        lag = watchdog.lag_seconds()
        try:
            with watchdog.watch(settings.first_byte_timeout, leg.pod) as watch:
                watch.can_move = lambda: can_do_without(context.legs[-1], leg, self._pipeline.eligible)
                response = await self._request_of(context, leg)
                try:
                    while len(leg.document) < LONGEST_DOCUMENT_BYTES and (data := await response.read()):
                        leg.document += data
                finally:
                    response.release()
                leg.status = response.status
        except _POD_FAULTS as error:
            leg.failure = judge_error(error, router_lagged=watchdog.lag_seconds() - lag > settings.connect_timeout / 2)

    def _request_of(self, context: RequestContext, leg: Leg) -> Awaitable[PodResponse]:
        # The pod gets the listed spelling of the route, never the client's.
        route, query = context.route, self._request.rel_url.raw_query_string
        start = f"{route.method} {route.path}{query and '?'}{query} HTTP/1.1\r\nHost: {leg.pod.id}"
        added, size = context.request_headers(leg), len(leg.body) if route.method == "POST" else None
        head = headers.head_for_pod(start, self._request.headers, context.caller.hidden_headers, added, size)
        return self._upstream.send(leg.pod, head, leg.body if size else b"", leg.send_by)

    async def _read_opening(self, response: PodResponse, context: RequestContext, leg: Leg, watch: Watch) -> None:
        """Holds back a stream until its first output, and a document until its end, so that another pod can step in."""
        kind = response.headers.get("content-type", "")
        leg.answered(response.status, kind)
        events, chunks, size = leg.events, [], 0
        is_document = response.status != 200 or "json" in kind.lower() or "content-length" in response.headers
        while not response.at_end and (data := await response.read()):
            if events is None:
                watch.quiet, watch.limit, watch.can_move = 0.0, self._pipeline.settings.idle_timeout, None
            chunks.append(data if events is None else events.feed(data))
            size += len(data)
            has_room = context.memory.try_add(len(data)) and size <= LONGEST_DOCUMENT_BYTES
            waits = is_document if events is None else events.is_open and not (context.is_replayed and chunks[-1])
            if not (has_room and waits):
                break
        else:
            is_empty = not size and response.status == 200 and context.route.runs_model
            if not context.is_replayed and (is_empty if events is None else events.is_open):
                raise ConnectionError("the answer ended before its first output")
        self._opening = b"".join(chunks)
        if events is None and response.at_end:
            leg.document = self._opening
        elif events is None or events.has_output:
            leg.first_output_at = time.monotonic()

    async def relay(self, context: RequestContext, leg: Leg) -> None:
        response = self._response
        assert response is not None
        sent = headers.for_client(response.headers, context.answer_headers())
        if context.cors_headers and ALLOW_ORIGIN not in context.cors_headers:
            sent.popall(ALLOW_ORIGIN, None)  # Engines allow every origin by default.
        if is_whole := leg.events is None and leg.first_output_at is None:
            self.answer = web.Response(status=response.status, headers=sent, body=leg.document)
        else:
            self.answer = stream_response(self._request, sent, response.status)
            if leg.events is None:
                length = response.headers.get("content-length")
                self.answer.content_length = int(length) if length else None
        if self._pipeline.draining:
            self.answer.force_close()
        try:
            with self._pipeline.watchdog.watch() as watch:
                await self.answer.prepare(self._request)
                await self._finish(b"" if is_whole else await self._copy(response, leg, watch))
        except Stalled as stall:
            await self._break_off(context, leg, judge_error(stall))
        except Failure as failure:
            await self._break_off(context, leg, failure)
        except (ConnectionError, asyncio.CancelledError) as error:
            # Clients hang up as soon as they have read a stream's last event.
            if leg.events is None or not leg.events.concluded():
                context.status = CLIENT_LEFT
            if not isinstance(error, ConnectionError):
                raise

    async def _copy(self, response: PodResponse, leg: Leg, watch: Watch) -> bytes:
        """Reads nothing from the pod while the client is behind. Returns what is left to write at the end."""
        answer, events, data, self._opening = self.answer, leg.events, self._opening, b""
        client = self._request.transport if "transfer-encoding" in answer.headers else None
        pass_on = _passing_on(events, client, watch) if events is not None and client is not None else None
        while True:
            if data:
                quiet = watch.quiet if events is not None and is_keep_alive(data) else 0.0
                watch.limit, watch.pod = math.inf, None  # The connection has its own limit on a client that stalls.
                await answer.write(data)
                watch.quiet = quiet
            watch.limit, watch.pod = self._pipeline.settings.idle_timeout, leg.pod
            try:
                data = await response.read(pass_on)
            except _POD_FAULTS as error:
                raise judge_error(error) from None
            if not data:
                break
            if events is not None:
                data = events.feed(data)
        if events is not None and not (response.is_framed or events.concluded()):
            raise judge_error(ConnectionError())
        watch.limit, watch.pod = math.inf, None
        return b"" if events is None else events.unfinished

    async def _finish(self, ending: bytes) -> None:
        """An answer is in flight until its last byte is written."""
        await self.answer.write_eof(ending)
        if isinstance(self.answer, web.Response):
            self.answer.body = None  # aiohttp keeps an answer for as long as its connection rests.
        while (client := self._request.transport) is not None and client.get_write_buffer_size():  # noqa: ASYNC110
            await asyncio.sleep(_FLUSH_POLL_SECONDS)

    async def _break_off(self, context: RequestContext, leg: Leg, failure: Failure) -> None:
        """Ends an answer that has begun, in a way that no client can take for a complete one."""
        self.release()
        events, client = leg.events, self._request.transport
        if events is not None and events.concluded():
            ending = events.unfinished
        else:
            leg.failure, context.status = failure, failure.error.status
            ending = error_event(context.route.name, failure.error)
        if client is not None and events is None:
            client.abort()
        elif client is not None and not client.is_closing():
            await self.answer.write_eof(ending)


def _passing_on(events: EventStream, client: asyncio.Transport, watch: Watch) -> Callable[[bytes], bool]:
    """Writes tokens to a client that keeps up, without waking the request's task. That saves 30% of a chunk's CPU."""

    def pass_on(data: bytes) -> bool:
        if client.is_closing() or client.get_write_buffer_size():
            return False
        if data := events.feed(data):
            client.write(b"%x\r\n%b\r\n" % (len(data), data))
            if not is_keep_alive(data):
                watch.quiet = 0.0
        return True

    return pass_on
