"""The inference port's routes."""

from dataclasses import dataclass
from typing import cast

from aiohttp import web

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import error_response, json_response
from warmpod_router.lifecycle.pipeline import Pipeline
from warmpod_router.protocol import cors
from warmpod_router.protocol.models import describe_model, list_models
from warmpod_router.protocol.routes import HEALTH, MODELS, find_route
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
        try:
            connection.begin(request)
            if (answer := self._answer_here(request)) is None:
                return await self._forward(request, connection)
        except ApiError as error:
            answer = error_response(error, request.path)
        finally:
            connection.is_serving = False
        answer.headers.update(cors.answer_headers(self.pipeline.settings.cors_origin, request.headers))
        return answer

    async def _forward(self, request: web.BaseRequest, connection: ClientConnection) -> web.StreamResponse:
        try:
            route = find_route(request.method, request.path)
        except ApiError:
            self.pipeline.authenticator.authenticate(request.headers)  # A stranger learns nothing of the routes.
            raise
        exchange = ProxyExchange(request, connection.server, self.pipeline, self.upstream)
        try:
            await self.pipeline.serve(route, exchange)
        finally:
            exchange.release()
        return exchange.answer

    def _answer_here(self, request: web.BaseRequest) -> web.Response | None:
        path = request.path
        if cors.is_preflight(request.method, request.headers):
            allowed = cors.preflight_headers(self.pipeline.settings.cors_origin, request.headers)
            return web.Response(status=204, headers=allowed)
        if request.method not in ("GET", "HEAD"):
            return None
        if path == HEALTH:
            has_pods = bool(self.pipeline.intake.models.open_pods(None))
            return web.Response(status=200 if has_pods and not self.pipeline.draining else 503)
        if path != MODELS and not path.startswith(f"{MODELS}/"):
            return None
        may_use = self.pipeline.authenticator.authenticate(request.headers).may_use
        catalog, aliases = self.pipeline.intake.models.listing(), self.pipeline.intake.aliases.by_name
        if path == MODELS:
            return json_response(list_models(catalog, aliases, may_use))
        return json_response(describe_model(catalog, aliases, path.removeprefix(f"{MODELS}/"), may_use))
