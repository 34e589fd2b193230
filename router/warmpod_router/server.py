"""`warmpod router`: puts the parts together, and takes them apart in the order that lets requests finish."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

from warmpod_indexer.api.grpc import serve_grpc
from warmpod_indexer.api.http import admin_app, read_body, serve_admin
from warmpod_indexer.api.scoring import Scoring
from warmpod_indexer.client.remote import RemoteScorer
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.indexer import Indexer
from warmpod_indexer.scorer import Scorer
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime.http import json_response, listening
from warmpod_proto.runtime.rpc import grpc_listening
from warmpod_proto.runtime.security import BearerTokens
from warmpod_proto.runtime.tracing import tracing
from warmpod_router.dispatch import Dispatch
from warmpod_router.intake import Intake
from warmpod_router.metrics import RouterMetrics
from warmpod_router.outcomes import Outcomes
from warmpod_router.picker import Picker
from warmpod_router.proxy.app import Proxy
from warmpod_router.proxy.relay import Relay, Timeouts
from warmpod_router.proxy.upstream import Upstream
from warmpod_router.settings import RouterSettings
from warmpod_router.shared_load import LoadSharing
from warmpod_router.status import StatusBoard
from warmpod_router.strikes import Strikes
from warmpod_router.tenants import Door
from warmpod_router.watchdog import Watchdog

log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.05
_LAST_REPLIES_SECONDS = 1.0


@asynccontextmanager
async def serve(settings: RouterSettings) -> AsyncIterator[Picker]:
    async with AsyncExitStack() as stack:
        router = _Router(settings, stack)
        await router.start()
        try:
            yield router.picker
            await router.drain()
        finally:
            router.watchdog.interrupt_all()


class _Router:
    def __init__(self, settings: RouterSettings, stack: AsyncExitStack) -> None:
        self._settings = settings
        self._stack = stack
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._tracer = stack.enter_context(tracing(settings, "warmpod-router"))
        self._fleet = Fleet(settings, self._registry)
        self._door = Door(BearerTokens.from_file(settings.api_key_file, "--api-key-file"), settings.salt_by_key)
        self.watchdog = Watchdog()

    async def start(self) -> None:
        settings, fleet, registry, enter = self._settings, self._fleet, self._registry, self._stack.enter_async_context
        indexer = None if settings.indexer else await enter(Indexer(settings, fleet, registry))
        scorer: Scorer = await enter(RemoteScorer(settings, registry)) if indexer is None else indexer
        tokenizers = await enter(Tokenizers(settings, fleet, registry))
        board = self._assemble(scorer, tokenizers)
        await enter(fleet)
        self._scoring = Scoring(settings, scorer, tokenizers, fleet)
        await enter(_running(self.watchdog.run()))
        await enter(_running(self.picker.dispatch.run()))
        if settings.redis:
            sharing = LoadSharing(settings, self.picker.dispatch.dispatcher)
            peers = Gauge("warmpod_router_peers", "Other routers whose load is known.", registry=registry)
            peers.set_function(sharing.peer_count)
            await enter(_running(sharing.run()))
        if indexer is not None and settings.grpc:
            await enter(serve_grpc(settings, settings.grpc, self._scoring, indexer, registry, self._tracer))
        await self._open_gateway_port()
        await self._open_inference_port()
        # This one comes last, so that once /healthz answers, every port does.
        await self._open_admin_port(board)
        scheme = "https" if settings.tls_cert_file else "http"
        log.info(
            "routing on %s://%s, with status and metrics on %s://%s", scheme, settings.listen, scheme, settings.admin
        )
        if not (settings.pod or settings.selector or settings.dns):
            log.warning("there is no pod to route to: name some with --pod, --selector or --dns")

    def _assemble(self, scorer: Scorer, tokenizers: Tokenizers) -> StatusBoard:
        settings, fleet = self._settings, self._fleet
        dispatch = Dispatch(settings, fleet, scorer, settings.indexer_timeout)
        dispatcher = dispatch.dispatcher
        strikes = Strikes()
        metrics = RouterMetrics(self._registry, dispatcher, strikes, lambda: self.picker.in_flight)
        board = StatusBoard(
            settings.policy,
            fleet,
            scorer,
            in_flight=lambda: {(target.pod, target.rank): target.in_flight for target in dispatcher.targets()},
            token_account=lambda: dataclasses.asdict(dispatcher.account),
        )
        self.picker: Picker = Picker(
            fleet=fleet,
            scorer=scorer,
            intake=Intake(fleet, tokenizers, scorer, metrics),
            dispatch=dispatch,
            outcomes=Outcomes(fleet, scorer, strikes, metrics, board, settings.log_requests),
            strikes=strikes,
            metrics=metrics,
            tracer=self._tracer,
            max_in_flight=settings.max_in_flight,
        )
        return board

    def _ready(self) -> bool:
        return self._scoring.ready() and not self.picker.draining

    async def _open_inference_port(self) -> None:
        settings = self._settings
        upstream = Upstream(settings.connect_timeout)
        self._stack.push_async_callback(upstream.close)
        timeouts = Timeouts(settings.first_byte_timeout, settings.idle_timeout, settings.client_timeout)
        relay = Relay(upstream, self.watchdog, timeouts)
        app = Proxy(settings, self._fleet, self._door, self.picker, relay, self.watchdog).app()
        port = listening(app, settings.listen, "--listen", tls=settings.http_tls())
        self._inference = await self._stack.enter_async_context(port)

    async def _open_gateway_port(self) -> None:
        settings = self._settings
        self._gateway_server = None
        if settings.ext_proc is None:
            return
        # Imported late: its messages have Envoy's names, which a program that embeds the router may use too.
        from warmpod_router.ext_proc.endpoints import Endpoints
        from warmpod_router.ext_proc.service import EndpointPicker, ext_proc_server

        endpoints = Endpoints(self._fleet)
        await endpoints.look_up()
        await self._stack.enter_async_context(_running(endpoints.run()))
        service = EndpointPicker(settings, self._fleet, self._door, self.picker, endpoints, self.watchdog)
        server = self._gateway_server = ext_proc_server(service, self._ready, settings.max_body_bytes)
        await self._stack.enter_async_context(
            grpc_listening(server, settings.ext_proc, "--ext-proc", settings.grpc_tls())
        )
        log.info("picking endpoints for gateways on %s", settings.ext_proc)

    async def _open_admin_port(self, board: StatusBoard) -> None:
        async def explain(request: web.Request) -> web.Response:
            prompt, pods = await self._scoring.read(await read_body(request))
            wanted = set(pods or ())
            why = await self.picker.explain(prompt, (lambda pod: pod.id in wanted) if wanted else None)
            why.salts_by_key = self._settings.salt_by_key
            return json_response(why)

        app = admin_app(self._settings, self._scoring, self._registry, ready=self._ready, tracer=self._tracer)
        app.router.add_post("/v1/explain", explain)
        board.add_routes(app)
        await self._stack.enter_async_context(serve_admin(app, self._settings.admin, "--admin", self._settings))

    async def drain(self) -> None:
        """Takes no new connection, and waits for the requests in progress. The admin port stays open meanwhile."""
        picker, seconds = self.picker, self._settings.drain_timeout
        picker.draining = True
        for site in self._inference.sites:
            await site.stop()
        if picker.in_flight:
            log.info("waiting up to %g s for %d requests to finish", seconds, picker.in_flight)
        deadline = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            if self._gateway_server is not None:
                group.create_task(self._gateway_server.stop(seconds))
            while picker.in_flight and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            if self._gateway_server is not None:
                # What is left, such as a watch on our health, would never end by itself.
                await self._gateway_server.stop(_LAST_REPLIES_SECONDS)
        if picker.in_flight:
            log.warning("ending %d requests that outlasted --drain-timeout", picker.in_flight)


@asynccontextmanager
async def _running(work: Coroutine[None, None, None]) -> AsyncIterator[None]:
    def report(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("a router task failed", exc_info=error)

    task = asyncio.create_task(work)
    task.add_done_callback(report)
    await asyncio.sleep(0)  # A task that is cancelled before its first step never awaits its coroutine.
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
