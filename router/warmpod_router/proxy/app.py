"""The inference port's routes."""

from dataclasses import dataclass
from typing import cast
from urllib.parse import unquote

from aiohttp import web

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import error_response, json_response
from warmpod_router.lifecycle.pipeline import Pipeline
from warmpod_router.protocol.models import describe_model, list_models
from warmpod_router.protocol.routes import HEALTH, MODELS, ROUTES, no_such_route
from warmpod_router.proxy.connections import ClientConnection
from warmpod_router.proxy.exchange import ProxyExchange
from warmpod_router.proxy.upstream import Upstream


@dataclass
class Proxy:
    fleet: Fleet
    pipeline: Pipeline
    upstream: Upstream

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(ClientConnection, request.protocol)
        connection.begin(request)
        try:
            if request.method == "POST" and request.path in ROUTES:
                return await self._infer(request, connection)
            return self._answer_here(request)
        except ApiError as error:
            return error_response(error)
        finally:
            connection.is_serving = False

    async def _infer(self, request: web.BaseRequest, connection: ClientConnection) -> web.StreamResponse:
        exchange = ProxyExchange(request, connection.server, self.pipeline, self.upstream)
        try:
            await self.pipeline.serve(request.path, exchange)
        finally:
            exchange.release()
        return exchange.answer

    def _answer_here(self, request: web.BaseRequest) -> web.Response:
        path, reads = request.raw_path.partition("?")[0], request.method in ("GET", "HEAD")
        if reads and path == HEALTH:
            return web.Response(status=200 if self.fleet.serving(None) and not self.pipeline.draining else 503)
        self.pipeline.authenticator.authenticate(request.headers)
        if reads and path == MODELS:
            return json_response(list_models(self.fleet))
        if reads and path.startswith(f"{MODELS}/"):
            return json_response(describe_model(self.fleet, unquote(path.removeprefix(f"{MODELS}/"))))
        raise no_such_route(request.method, path)
