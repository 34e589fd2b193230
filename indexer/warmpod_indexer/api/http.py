"""The indexer's HTTP port, which a router extends into its admin port."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from warmpod_indexer.api.metrics import ApiMetrics
from warmpod_indexer.api.scoring import Scoring
from warmpod_indexer.scorer import PodList
from warmpod_indexer.settings import IndexingSettings
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.content_encoding import body_too_large, decoded_body
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import error_response, json_response, listening
from warmpod_proto.runtime.port_security import PortSecurity
from warmpod_proto.runtime.tracing import Tracer

TOKENLESS_PATHS = web.AppKey("tokenless_paths", set[str])
"""Paths that hold no data, and need no token."""
BODIES_AS_SENT = web.AppKey("bodies_as_sent", bool)
"""Set on an app that turns aiohttp's `auto_decompress` off, so that `read_body` decompresses."""
_HEALTH_PATHS = frozenset({"/healthz", "/readyz"})


def admin_app(
    settings: IndexingSettings,
    security: PortSecurity,
    scoring: Scoring,
    registry: CollectorRegistry,
    ready: Callable[[], bool] = lambda: True,
    tracer: Tracer | None = None,
) -> web.Application:
    """Routes that are added later are guarded too. `ready` is a further condition for `/readyz`."""
    metrics = ApiMetrics("http", registry)

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if scoring.ready() and ready():
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    async def export_metrics(_: web.Request) -> web.Response:
        # Values are read on the loop, which owns them. Writing out those of 2,000 pods would stall it.
        page = await asyncio.to_thread(generate_latest, _Collected(registry.collect()))
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def score(request: web.Request) -> web.Response:
        body = await read_body(request)
        started = time.perf_counter()
        response = json_response(await scoring.score(*await scoring.read_prompts(body)))
        metrics.score_seconds.observe(time.perf_counter() - started)
        return response

    async def traced_score(request: web.Request) -> web.Response:
        assert tracer is not None
        with tracer.start("POST /v1/score", request.headers.get("traceparent"), request.headers.get("tracestate")):
            return await score(request)

    async def pods(_: web.Request) -> web.Response:
        return json_response(PodList(await scoring.pods()))

    tokenless = set(_HEALTH_PATHS)
    app = web.Application(
        middlewares=[_guard(security, tokenless, metrics)],
        client_max_size=settings.max_body_bytes,
        handler_args={"auto_decompress": False},
    )
    app[TOKENLESS_PATHS], app[BODIES_AS_SENT] = tokenless, True
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/readyz", readyz)
    app.router.add_get("/metrics", export_metrics)
    app.router.add_post("/v1/score", traced_score if tracer else score)
    app.router.add_get("/v1/pods", pods)
    return app


@asynccontextmanager
async def serve_admin(app: web.Application, address: Address, flag: str, security: PortSecurity) -> AsyncIterator[None]:
    async with listening(app, address, flag, tls=security.http_tls(admit_probes=True)):
        yield


async def read_body(request: web.Request) -> bytes:
    """Unlike aiohttp's own, it refuses a body by its stated length, and copies it once at most."""
    if (request.content_length or 0) > request.client_max_size:
        raise body_too_large(request.client_max_size)
    encoding = request.headers.get("Content-Encoding", "") if request.app.get(BODIES_AS_SENT) else ""
    try:
        return await decoded_body(request.content.readany, encoding, request.client_max_size)
    except web.RequestPayloadError:
        raise ApiError(400, "The body does not match its Content-Encoding or Transfer-Encoding.") from None


def _guard(security: PortSecurity, tokenless: set[str], metrics: ApiMetrics) -> Middleware:
    """Checks the caller, and gives every refusal OpenAI's shape."""
    tokens, wants_certificate = security.admin_tokens, security.wants_certificate

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if wants_certificate and request.path not in _HEALTH_PATHS and not request.get_extra_info("peercert"):
                raise ApiError(403, "This port needs a client certificate.", code="certificate_required")
            if tokens and request.path not in tokenless and not tokens.match(request.headers.get("Authorization")):
                message = "This port needs the admin token, as `Authorization: Bearer TOKEN`."
                raise ApiError(401, message, code="invalid_token", headers={"WWW-Authenticate": "Bearer"})
            return await handler(request)
        except ApiError as error:
            refusal = error
        except web.HTTPError as error:
            allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
            message = f"{request.method[:20]} {request.path[:200]}: {error.reason.lower()}."
            refusal = ApiError(error.status, message, headers=allowed)
        metrics.refusals.labels(refusal.status).inc()
        return error_response(refusal)

    return guard


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = list(families)

    def collect(self) -> Iterable[Metric]:
        return self._families
