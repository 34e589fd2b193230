"""The inference port's routes."""

from dataclasses import dataclass
from urllib.parse import unquote

from aiohttp import web

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import error_response, json_response
from warmpod_router.lifecycle.pipeline import Pipeline
from warmpod_router.protocol.models import describe_model, list_models
from warmpod_router.protocol.routes import HEALTH, MODELS, ROUTES, no_such_route
from warmpod_router.proxy.exchange import ProxyExchange
from warmpod_router.proxy.upstream import Upstream


@dataclass
class Proxy:
    fleet: Fleet
    pipeline: Pipeline
    upstream: Upstream

    def app(self) -> web.Application:
        app = web.Application()
        for path in ROUTES:
            app.router.add_post(path, self._infer)
        app.router.add_get(HEALTH, self._health)
        app.router.add_route("*", "/{path:(?s:.*)}", self._serve_other)
        return app

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        exchange = ProxyExchange(request, self.pipeline.settings, self.upstream, self.pipeline.watchdog)
        try:
            await self.pipeline.serve(request.path, exchange)
        finally:
            exchange.release()
        if self.pipeline.draining:
            exchange.answer.force_close()
        return exchange.answer

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self.fleet.serving(None) and not self.pipeline.draining else 503)

    async def _serve_other(self, request: web.Request) -> web.Response:
        path = request.raw_path.partition("?")[0]
        try:
            self.pipeline.authenticator.authenticate(request.headers)
            if request.method in ("GET", "HEAD") and path == MODELS:
                return json_response(list_models(self.fleet))
            if request.method in ("GET", "HEAD") and path.startswith(f"{MODELS}/"):
                return json_response(describe_model(self.fleet, unquote(path.removeprefix(f"{MODELS}/"))))
            raise no_such_route(request.method, path)
        except ApiError as error:
            return error_response(error)
