"""The inference port: who gets in, which routes exist, and how often a request is tried."""

import math
from urllib.parse import unquote

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from multidict import CIMultiDict

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import error_response, json_response
from warmpod_router.bodies import body_too_large
from warmpod_router.failures import Failure, stalled_client
from warmpod_router.flight import RANK_HEADER, Flight, next_stage
from warmpod_router.picker import Picker
from warmpod_router.proxy import headers
from warmpod_router.proxy.models import describe_model, list_models
from warmpod_router.proxy.relay import Opening, Relay
from warmpod_router.request_ids import REQUEST_ID_HEADER, request_id
from warmpod_router.routes import HEALTH, MODELS, ROUTES, no_such_route
from warmpod_router.settings import RouterSettings
from warmpod_router.tenants import KEY_HEADERS, Door
from warmpod_router.watchdog import Stalled, Watch, Watchdog

_MAX_RETRIES = 2
_RETRIED_STATUSES = frozenset({429, 500, 502, 503, 504})


class Proxy:
    def __init__(
        self, settings: RouterSettings, fleet: Fleet, door: Door, picker: Picker, relay: Relay, watchdog: Watchdog
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._door = door
        self._picker = picker
        self._relay = relay
        self._watchdog = watchdog

    def app(self) -> web.Application:
        app = web.Application()
        for path in ROUTES:
            app.router.add_post(path, self._infer)
        app.router.add_get(HEALTH, self._health)
        app.router.add_route("*", "/{path:(?s:.*)}", self._serve_other)
        return app

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._fleet.serving(None) and not self._picker.draining else 503)

    async def _serve_other(self, request: web.Request) -> web.Response:
        path = request.raw_path.partition("?")[0]
        try:
            self._door.admit(request.headers.get("authorization"), request.headers.get("x-api-key"))
            if request.method in ("GET", "HEAD") and path == MODELS:
                return json_response(list_models(self._fleet))
            if request.method in ("GET", "HEAD") and path.startswith(f"{MODELS}/"):
                return json_response(describe_model(self._fleet, unquote(path.removeprefix(f"{MODELS}/"))))
            raise no_such_route(request.method, path)
        except ApiError as error:
            return error_response(error)

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        given = request.headers
        # The path that goes on is the listed one, never the client's spelling of it.
        flight = self._picker.begin(
            request.path, request_id(given.get(REQUEST_ID_HEADER)), given.get("traceparent"), given.get("tracestate")
        )
        answer: web.StreamResponse
        try:
            await self._place(request, flight)
            await next_stage()
            opening = await self._ask(request, flight)
            flight.body = b""  # A stream can outlast its use by minutes.
            try:
                answer = await self._relay.deliver(request, flight, opening)
            finally:
                opening.response.release()
        except ApiError as error:
            flight.refuse(error)
            answer = error_response(error)
            answer.headers.update(flight.answer_headers())
        except Exception:
            flight.status = 500
            raise
        finally:
            self._picker.end(flight)
        if self._picker.draining:
            answer.force_close()
        return answer

    async def _place(self, request: web.Request, flight: Flight) -> None:
        key = self._door.admit(request.headers.get("authorization"), request.headers.get("x-api-key"))
        self._picker.check_room()
        try:
            with self._watchdog.watch(self._settings.client_timeout) as watch:
                flight.body = await self._read_body(request, watch)
                watch.limit = math.inf
                await self._picker.place(flight, key, request.headers.get(RANK_HEADER))
        except Stalled as stall:
            raise stalled_client(stall) from None

    async def _read_body(self, request: web.Request, watch: Watch) -> bytes:
        limit = self._settings.max_body_bytes
        if (request.content_length or 0) > limit:
            raise body_too_large(limit)
        content, chunks, size = request.content, [], 0
        try:
            while not content.at_eof():
                chunks.append(await content.readany())
                watch.quiet = 0.0
                size += len(chunks[-1])
                if size > limit:
                    raise body_too_large(limit)
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "The body does not match its Content-Encoding or Transfer-Encoding.") from None
        return b"".join(chunks)

    async def _ask(self, request: web.Request, flight: Flight) -> Opening:
        query = request.rel_url.raw_query_string
        target = f"{flight.path}?{query}" if query else flight.path
        retries = _MAX_RETRIES
        while True:
            try:
                opening = await self._relay.ask(flight, target, self._headers_for_pod(request, flight))
            except Failure as failure:
                flight.fail(failure)
                # A kept-alive connection can break with nothing wrong on the pod, so a lone pod gets another try.
                again = failure.reason == "broken" and retries == _MAX_RETRIES
                if failure.reason == "shutdown" or not (retries and self._picker.move(flight, or_stay=again)):
                    raise failure.error from None
            else:
                if not _is_the_pods_fault(opening.response.status, flight):
                    return opening
                flight.fail(Failure.answered(opening.response.status))
                if not (retries and self._picker.move(flight)):
                    return opening
                opening.response.release()
            retries -= 1

    def _headers_for_pod(self, request: web.Request, flight: Flight) -> CIMultiDict[str]:
        sent = headers.for_pod(request.headers)
        if self._door.checks_keys:
            for name in KEY_HEADERS:
                sent.popall(name, None)
            if self._fleet.api_key:
                sent["Authorization"] = f"Bearer {self._fleet.api_key}"
        sent.update(flight.request_headers())
        return sent


def _is_the_pods_fault(status: int, flight: Flight) -> bool:
    """If so, another pod may do better. The 404 is for an adapter that was unloaded a moment ago."""
    return status in _RETRIED_STATUSES or (
        status == 404 and flight.request is not None and bool(flight.request.adapter)
    )
