"""The gRPC service that a gateway calls, with one stream for each request."""

import re
from collections.abc import Callable, Mapping, Sequence

import grpc

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.rpc import Context, Health, new_server
from warmpod_proto.stubs.ext_proc_pb2_grpc import ExternalProcessorServicer, add_ExternalProcessorServicer_to_server
from warmpod_router.ext_proc import replies
from warmpod_router.ext_proc.endpoints import Endpoints
from warmpod_router.ext_proc.exchange import GatewayExchange, GatewayLeft, Messages
from warmpod_router.ext_proc.sampling import StreamSample, allows_overrides
from warmpod_router.lifecycle.pipeline import Pipeline
from warmpod_router.protocol import cors
from warmpod_router.protocol.models import list_models
from warmpod_router.protocol.routes import MODELS, find_route

_SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
_MESSAGE_OVERHEAD_BYTES = 2**20
# Engines answer every path that starts with /metrics, so no prefix may hold that.
_PREFIXED_PATH = re.compile(r"(?!.*/metrics)(?:/\w[\w.-]*){1,8}(/v1/[\w/-]+)", re.ASCII)


class EndpointPicker(ExternalProcessorServicer):
    def __init__(self, pipeline: Pipeline, endpoints: Endpoints) -> None:
        self._pipeline = pipeline
        self._endpoints = endpoints
        self._sample = StreamSample()

    def server(self, ready: Callable[[], bool], guards: Sequence[grpc.aio.ServerInterceptor]) -> grpc.aio.Server:
        # A gateway may send a whole body as one message. A grown window would buffer bodies outside the memory budget.
        server = new_server(
            self._pipeline.settings.max_body_bytes + _MESSAGE_OVERHEAD_BYTES,
            guards,
            grows_windows=False,
            shares_port=self._pipeline.settings.processes > 1,
        )
        add_ExternalProcessorServicer_to_server(self, server)
        Health([_SERVICE], ready).add_to(server)
        return server

    async def Process(self, messages: Messages, context: Context) -> None:  # type: ignore[override]
        if (first := await anext(messages, None)) is None:
            return
        if not first.HasField("request_headers"):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "set request_header_mode to SEND")
        sample = self._sample if allows_overrides(context) else None
        exchange = GatewayExchange(first, messages, context, self._endpoints, sample)
        exchange.fallbacks = self._pipeline.settings.ext_proc_fallbacks
        headers, origins = exchange.headers, self._pipeline.settings.cors_origin
        method, path = headers.get(":method", "POST"), _without_prefix(headers.get(":path", "").partition("?")[0])
        try:
            if cors.is_preflight(method, headers):
                await context.write(replies.immediate(204, None, cors.preflight_headers(origins, headers)))
            elif (listing := self._own_models(method, path, headers)) is not None:
                await context.write(replies.immediate(200, listing, cors.answer_headers(origins, headers)))
            else:
                await self._pipeline.serve(find_route(method, path), exchange)
                await exchange.flush()
        except ApiError as error:
            await context.write(replies.refusal(error, path, cors.answer_headers(origins, headers)))
        except GatewayLeft:
            pass
        finally:
            self._sample.leave(exchange)

    def _own_models(self, method: str, path: str, headers: Mapping[str, str]) -> object | None:
        """A pod knows nothing of aliases, unloaded adapters or a tenant's models, so such a list comes from here."""
        if (method, path) != ("GET", MODELS):
            return None
        caller, intake = self._pipeline.authenticator.authenticate(headers), self._pipeline.intake
        if intake.aliases.by_name or intake.models.adapter_sources or (caller.tenant and caller.tenant.models):
            return list_models(intake.models.listing(), intake.aliases.by_name, caller.may_use)
        return None


def _without_prefix(path: str) -> str:
    """Envoy rewrites a path after its filters, so a route's prefix is still there, as in /team-a/v1/completions.

    The gateway forwards the client's own spelling of a path, so nothing else in it is decoded or resolved.
    """
    return prefixed[1] if (prefixed := _PREFIXED_PATH.fullmatch(path)) else path
