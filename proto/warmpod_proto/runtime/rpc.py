"""The gRPC plumbing that every component's listeners share."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.http import cannot_listen
from warmpod_proto.runtime.security import BearerTokens

Context = grpc.aio.ServicerContext[Any, Any]
Metadata = tuple[tuple[str, str], ...]

_WATCH_SECONDS = 0.2
_LIVENESS = "liveness"


def bearer(token: str | None) -> Metadata:
    return (("authorization", f"Bearer {token}"),) if token else ()


def channel_options() -> list[tuple[str, int]]:
    options = {
        "grpc.max_receive_message_length": 256 * 2**20,
        # By default a client waits up to two minutes before it tries a restarted server again.
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 500,
        "grpc.use_local_subchannel_pool": 1,
        # Finds a connection whose peer vanished without closing it.
        "grpc.keepalive_time_ms": 10_000,
        "grpc.keepalive_timeout_ms": 10_000,
        "grpc.enable_http_proxy": 0,
    }
    return list(options.items())


def new_server(
    max_message_bytes: int,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    *,
    grows_windows: bool = True,
    shares_port: bool = False,
) -> grpc.aio.Server:
    options = {
        # By default a second server would silently share a taken port, and get half of its calls.
        "grpc.so_reuseport": int(shares_port),
        "grpc.max_receive_message_length": min(max_message_bytes, 2**31 - 1),
        "grpc.http2.bdp_probe": int(grows_windows),
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 5000,
    }
    return grpc.aio.server(interceptors=interceptors, options=list(options.items()))


@asynccontextmanager
async def grpc_listening(
    server: grpc.aio.Server,
    address: Address,
    flag: str,
    credentials: grpc.ServerCredentials | None = None,
    drain_seconds: float = 1.0,
    shares_port: bool = False,
) -> AsyncIterator[None]:
    """Serves `server`. On exit, running calls get `drain_seconds`."""
    try:
        # gRPC does not say why it cannot bind, and prints a page of its own log.
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        socket.create_server((address.host, address.port), family=family, reuse_port=shares_port).close()
        if credentials:
            server.add_secure_port(str(address), credentials)
        else:
            server.add_insecure_port(str(address))
    except (OSError, RuntimeError) as error:
        raise cannot_listen(address, flag, getattr(error, "errno", None), str(error)) from None
    await server.start()
    try:
        yield
    finally:
        await server.stop(drain_seconds)


class Health(health_pb2_grpc.HealthServicer):
    """`liveness` always serves. The empty name, `readiness` and each of `names` follow `ready`."""

    NAME = "grpc.health.v1.Health"

    def __init__(self, names: Collection[str], ready: Callable[[], bool]) -> None:
        self._names = {"", _LIVENESS, "readiness", *names}
        self._ready = ready

    def add_to(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self, server)

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in self._names:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return self._status(request.service)

    async def Watch(self, request: HealthCheckRequest, context: Context) -> AsyncIterator[HealthCheckResponse]:
        last = None
        while True:
            if (current := self._status(request.service)) != last:
                yield (last := current)
            await asyncio.sleep(_WATCH_SECONDS)

    def _status(self, name: str) -> HealthCheckResponse:
        if name not in self._names:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        serving = name == _LIVENESS or self._ready()
        return HealthCheckResponse(status=HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING)


class TokenInterceptor(grpc.aio.ServerInterceptor):
    """Refuses every call without one of the tokens, but those for health."""

    def __init__(self, tokens: BearerTokens, name: str, on_refusal: Callable[[], object]) -> None:
        self._tokens, self._name, self._on_refusal = tokens, name, on_refusal

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        offered = (str(value) for key, value in details.invocation_metadata if key == "authorization")
        if details.method.startswith(f"/{Health.NAME}/") or self._tokens.match(next(offered, None)):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, _: object, context: Context) -> None:
        self._on_refusal()
        message = f"This port needs {self._name}, as `authorization: Bearer TOKEN`."
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)
