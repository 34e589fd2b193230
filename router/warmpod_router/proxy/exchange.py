"""Moves one request's bytes: from the client to a pod, and the answer back."""

import asyncio
import math
import time
from collections.abc import Mapping

import aiohttp
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import error_response, stream_response
from warmpod_router.lifecycle.context import CLIENT_LEFT, Leg, RequestContext
from warmpod_router.lifecycle.verdict import Failure, judge_error
from warmpod_router.lifecycle.watchdog import Stalled, Watch, Watchdog
from warmpod_router.protocol.errors import error_event
from warmpod_router.proxy import headers
from warmpod_router.proxy.shortcut import take_shortcut
from warmpod_router.proxy.upstream import Upstream
from warmpod_router.settings import RouterSettings

# An answer up to this size is read whole, so that another pod can step in if it breaks.
_WHOLE_ANSWER_BYTES = 4 * 2**20
_POD_FAULTS = (aiohttp.ClientError, HttpProcessingError, OSError, RuntimeError, Stalled)


class ProxyExchange:
    fallbacks = 0
    answer: web.StreamResponse

    def __init__(self, request: web.Request, settings: RouterSettings, upstream: Upstream, watchdog: Watchdog) -> None:
        self.headers: Mapping[str, str] = request.headers
        self._request, self._settings, self._upstream, self._watchdog = request, settings, upstream, watchdog
        self._response: aiohttp.ClientResponse | None = None
        self._opening = b""

    async def read(self) -> bytes:
        try:
            return await self._request.content.readany()
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "The body does not match its Content-Encoding or Transfer-Encoding.") from None

    def reachable(self) -> None:
        return None

    def refuse(self, context: RequestContext, error: ApiError) -> None:
        self.answer = error_response(error)
        self.answer.headers.update(context.answer_headers())

    def release(self) -> None:
        """Frees the connection to the pod. That cancels the pod's work, if it is unfinished."""
        if self._response is not None:
            self._response.release()

    async def send(self, context: RequestContext, leg: Leg) -> None:
        self.release()
        # The pod gets the listed spelling of the route, never the client's.
        url, query = leg.pod.spec.url + context.route, self._request.rel_url.raw_query_string
        sent = headers.for_pod(self._request.headers, context.caller.hidden_headers, context.request_headers())
        limit = self._settings.first_byte_timeout if leg.request.stream else math.inf
        try:
            with self._watchdog.watch(limit, leg.pod) as watch:
                self._response = await self._upstream.post(f"{url}?{query}" if query else url, sent, context.body)
                self._opening = await self._read_opening(self._response, leg, watch)
        except _POD_FAULTS as error:
            leg.status, leg.failure = None, judge_error(error)

    async def _read_opening(self, response: aiohttp.ClientResponse, leg: Leg, watch: Watch) -> bytes:
        """Reads as much of the answer as is held back from the client: a stream's first event, or a whole document."""
        kind = response.headers.get("content-type", "")
        leg.answered(response.status, kind)
        whole = response.status != 200 or "json" in kind.lower() or "content-length" in response.headers
        chunks, size = [], 0
        while data := await response.content.readany():
            watch.quiet, watch.limit = 0.0, self._settings.idle_timeout
            if leg.events is not None and not (data := leg.events.feed(data)):
                continue
            chunks.append(data)
            size += len(data)
            if leg.events is not None or not whole or size > _WHOLE_ANSWER_BYTES:
                leg.first_output_at = time.monotonic()
                return b"".join(chunks)
        if leg.events is not None and not leg.events.concluded():
            raise aiohttp.ClientPayloadError("the stream ended before its first event")
        leg.document = b"".join(chunks)
        return leg.document

    async def relay(self, context: RequestContext, leg: Leg) -> None:
        response = self._response
        assert response is not None
        sent = headers.for_client(response.headers, context.answer_headers())
        if leg.events is None and leg.first_output_at is None:
            self.answer = web.Response(status=response.status, headers=sent, body=leg.document)
            return
        self.answer = stream_response(self._request, sent, response.status)
        if leg.events is None:
            self.answer.content_length = response.content_length
        try:
            with self._watchdog.watch() as watch:
                await self.answer.prepare(self._request)
                await self._copy(response, leg, watch)
        except Stalled as stall:
            if watch.pod is None:
                context.status = CLIENT_LEFT
                self._hang_up()
            else:
                await self._break_off(context, leg, judge_error(stall))
        except Failure as failure:
            await self._break_off(context, leg, failure)
        except (ConnectionError, asyncio.CancelledError) as error:
            # Clients hang up as soon as they have read a stream's last event.
            if leg.events is None or not leg.events.concluded():
                context.status = CLIENT_LEFT
            if not isinstance(error, ConnectionError):
                raise

    async def _copy(self, response: aiohttp.ClientResponse, leg: Leg, watch: Watch) -> None:
        """Reads nothing from the pod while the client is behind."""
        content, answer, events, data, self._opening = response.content, self.answer, leg.events, self._opening, b""
        idle_limit, client_limit = self._settings.idle_timeout, self._settings.client_timeout
        client = self._request.transport if "transfer-encoding" in answer.headers else None
        while True:
            if data:
                watch.quiet, watch.limit, watch.pod = 0.0, client_limit, None
                await answer.write(data)
            watch.quiet, watch.limit, watch.pod = 0.0, idle_limit, leg.pod
            try:
                data = content.read_nowait()
                if not data and events is not None and client is not None and not content.is_eof():
                    await take_shortcut(response, client, events, watch)
                data = data or await content.readany()
            except _POD_FAULTS as error:
                raise judge_error(error) from None
            if not data:
                break
            if events is not None:
                data = events.feed(data)
        # With neither header, the answer ends when the connection does, and a crash looks the same.
        framed = "transfer-encoding" in response.headers or "content-length" in response.headers
        if events is not None and not (framed or events.concluded()):
            raise judge_error(aiohttp.ServerDisconnectedError())
        watch.quiet, watch.limit, watch.pod = 0.0, client_limit, None
        await answer.write_eof(b"" if events is None else events.unfinished)

    async def _break_off(self, context: RequestContext, leg: Leg, failure: Failure) -> None:
        """Ends an answer that has begun, in a way that no client can take for a complete one."""
        self.release()
        if leg.events is not None and leg.events.concluded():
            ending = leg.events.unfinished
        else:
            leg.failure, context.status = failure, failure.error.status
            if leg.events is None:
                self._hang_up()
                return
            ending = error_event(context.route, failure.error)
        try:
            with self._watchdog.watch(self._settings.client_timeout):
                await self.answer.write_eof(ending)
        except (Stalled, ConnectionError):
            self._hang_up()

    def _hang_up(self) -> None:
        if self._request.transport is not None:
            self._request.transport.abort()
