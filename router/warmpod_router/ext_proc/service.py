"""The gRPC service that a gateway calls, with one stream for each request."""

import re
from collections.abc import Callable

import grpc

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.rpc import Context, Health, new_server
from warmpod_proto.stubs.ext_proc_pb2_grpc import ExternalProcessorServicer, add_ExternalProcessorServicer_to_server
from warmpod_router.ext_proc import replies
from warmpod_router.ext_proc.endpoints import Endpoints
from warmpod_router.ext_proc.exchange import GatewayExchange, GatewayLeft, Messages
from warmpod_router.lifecycle.pipeline import Pipeline
from warmpod_router.protocol.routes import HEALTH, MODELS, ROUTES, no_such_route

_SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
_MESSAGE_OVERHEAD_BYTES = 2**20
# Engines answer every path that starts with /metrics, so no prefix may hold that.
_PREFIXED_PATH = re.compile(r"(?!.*/metrics)(?:/\w[\w.-]*){1,8}(/v1/[a-z_/]+)", re.ASCII)


class EndpointPicker(ExternalProcessorServicer):
    def __init__(self, pipeline: Pipeline, endpoints: Endpoints) -> None:
        self._pipeline = pipeline
        self._endpoints = endpoints

    def server(self, ready: Callable[[], bool]) -> grpc.aio.Server:
        # A gateway may send a whole body as one message.
        server = new_server(self._pipeline.settings.max_body_bytes + _MESSAGE_OVERHEAD_BYTES)
        add_ExternalProcessorServicer_to_server(self, server)
        Health([_SERVICE], ready).add_to(server)
        return server

    async def Process(self, messages: Messages, context: Context) -> None:  # type: ignore[override]
        if (first := await anext(messages, None)) is None:
            return
        if not first.HasField("request_headers"):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "set request_header_mode to SEND")
        exchange = GatewayExchange(first, messages, context, self._endpoints)
        exchange.fallbacks = self._pipeline.settings.ext_proc_fallbacks
        try:
            route = _route(exchange.headers.get(":method", "POST"), exchange.headers.get(":path", "").partition("?")[0])
            await self._pipeline.serve(route, exchange)
            await exchange.flush()
        except ApiError as error:
            await context.write(replies.refusal(error, {}))
        except GatewayLeft:
            pass


def _route(method: str, path: str) -> str:
    """The gateway forwards the client's own spelling of a path, so only the exact one is let through.

    But Envoy rewrites a path after its filters, so a route's prefix is still there, as in /team-a/v1/completions.
    """
    route = prefixed[1] if (prefixed := _PREFIXED_PATH.fullmatch(path)) else path
    if route in ROUTES if method == "POST" else method in ("GET", "HEAD") and route in (MODELS, HEALTH):
        return route
    raise no_such_route(method, path)
