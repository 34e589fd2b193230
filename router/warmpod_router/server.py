"""`warmpod router`: puts the parts together, and takes them apart in the order that lets requests finish."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, ProcessCollector

from warmpod_indexer.api.grpc import serve_grpc
from warmpod_indexer.api.http import admin_app, read_body, serve_admin
from warmpod_indexer.api.scoring import Scoring
from warmpod_indexer.client.remote import RemoteScorer
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.indexer import Indexer
from warmpod_indexer.scorer import Scorer
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime.http import json_response, listening
from warmpod_proto.runtime.line_file import LineFile
from warmpod_proto.runtime.port_security import PortSecurity
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.rpc import TokenInterceptor, grpc_listening
from warmpod_proto.runtime.security import BearerTokens
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_proto.runtime.tracing import tracing
from warmpod_router.lifecycle.admission import Admission
from warmpod_router.lifecycle.aliasing import AliasResolver
from warmpod_router.lifecycle.authenticator import Authenticator
from warmpod_router.lifecycle.budget import MemoryBudget
from warmpod_router.lifecycle.capture import Capture
from warmpod_router.lifecycle.intake import Intake
from warmpod_router.lifecycle.metrics import RouterMetrics
from warmpod_router.lifecycle.outcomes import Outcomes
from warmpod_router.lifecycle.pipeline import Pipeline
from warmpod_router.lifecycle.prompts import BLOCK_SIZE, PromptScorer
from warmpod_router.lifecycle.watchdog import Watchdog
from warmpod_router.live.departed import watch_departed
from warmpod_router.live.draining import DrainReporter
from warmpod_router.live.driver import Driver
from warmpod_router.live.eligibility import Eligibility
from warmpod_router.live.membership import Membership
from warmpod_router.live.models import ModelDirectory
from warmpod_router.live.outliers import OutlierDetector
from warmpod_router.live.peers import PeerRouters
from warmpod_router.live.responses import ResponseDirectory
from warmpod_router.protocol import bodies
from warmpod_router.proxy.app import Proxy
from warmpod_router.proxy.connections import InferenceServer
from warmpod_router.proxy.upstream import Upstream
from warmpod_router.scheduling.messages import Submit
from warmpod_router.scheduling.scheduler import FleetScheduler
from warmpod_router.settings import RouterSettings
from warmpod_router.status.board import StatusBoard
from warmpod_router.status.past_requests import PastRequests
from warmpod_router.tenants.file import Tenant
from warmpod_router.tenants.usage import TenantUsage

log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.05
_LAST_REPLIES_SECONDS = 1.0


@asynccontextmanager
async def serve(settings: RouterSettings, reloader: Reloader[RouterSettings] | None = None) -> AsyncIterator["Router"]:
    async with AsyncExitStack() as stack:
        router = Router(settings, reloader or Reloader(settings), stack)
        await router.start()
        try:
            yield router
            await router.drain()
        finally:
            router.pipeline.watchdog.interrupt_all()


class Router:
    def __init__(self, settings: RouterSettings, reloader: Reloader[RouterSettings], stack: AsyncExitStack) -> None:
        self.reloader = reloader
        self._settings = settings
        self._stack = stack
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(reloader)
        self._tracer = stack.enter_context(tracing(settings, "warmpod-router"))
        self._tasks = BackgroundTasks()
        self.fleet = Fleet(settings, self._registry, reloader)
        self._authenticator = Authenticator(settings, self.fleet.key, reloader)
        self._security = PortSecurity(settings, reloader)

    async def start(self) -> None:
        settings, fleet, registry, enter = self._settings, self.fleet, self._registry, self._stack.enter_async_context
        indexer = None if settings.indexer else await enter(Indexer(settings, fleet, registry))
        self.scorer: Scorer = indexer or await enter(RemoteScorer(settings, registry, self.reloader))
        tokenizers = await enter(Tokenizers(settings, fleet, registry))
        self._assemble(tokenizers, await enter(LineFile(settings.capture, "--capture")) if settings.capture else None)
        await enter(fleet)
        self._scoring = Scoring(settings, self.scorer, tokenizers, fleet)
        await enter(self._tasks)
        for part in (self.pipeline.watchdog, self.pipeline.driver, self.pipeline.prompts.membership):
            self._tasks.start(part.run())
        self._tasks.start(watch_departed(fleet, self.pipeline.watchdog.awaited_pods))
        self._tasks.start(DrainReporter(fleet, self.scheduler.ledger, registry).run())
        if settings.redis:
            driver, limiter = self.pipeline.driver, self.pipeline.admission.limiter
            self._tasks.start(PeerRouters(settings, driver, limiter, self._tenant_named, registry).run())
        if indexer is not None and settings.grpc:
            await enter(
                serve_grpc(settings, self._security, settings.grpc, self._scoring, indexer, registry, self._tracer)
            )
        await self._open_gateway_port()
        await self._open_inference_port()
        # The admin port comes last, so that once /healthz answers, every port does.
        await self._open_admin_port()
        self._tasks.start(self.reloader.run())
        scheme = "https" if settings.tls_cert_file else "http"
        log.info(
            "routing on %s://%s, with status and metrics on %s://%s", scheme, settings.listen, scheme, settings.admin
        )
        if not (settings.pod or settings.selector or settings.dns):
            log.warning("there is no pod to route to: name some with --pod, --selector or --dns")

    def _assemble(self, tokenizers: Tokenizers, captured: LineFile | None) -> None:
        settings, fleet, scorer = self._settings, self.fleet, self.scorer
        outliers = OutlierDetector(fleet)
        eligibility = Eligibility(fleet, outliers)
        self.scheduler = scheduler = FleetScheduler(settings.policy, settings.max_held, eligibility.pods, BLOCK_SIZE)
        driver = Driver(scheduler, fleet, scorer, self._tasks)
        membership = Membership(fleet, scorer, driver, settings.indexer_timeout)
        metrics = RouterMetrics(self._registry, scheduler, outliers)
        metrics.in_flight.set_function(lambda: self.pipeline.in_flight)
        memory = scheduler.ledger.memory
        memory.max_estimated_bytes = settings.max_buffered_bytes // 4
        budget = MemoryBudget(settings.max_buffered_bytes, lambda: memory.estimated_bytes)
        metrics.buffered.set_function(lambda: budget.used)
        self.models = ModelDirectory(fleet, self._registry)
        aliases = AliasResolver(self.models, self.reloader, self._registry)
        responses = ResponseDirectory(fleet)
        admission = Admission(settings.max_in_flight, budget, driver, self._authenticator)
        usage = TenantUsage(self._registry, admission.in_flight_by_label)
        self._board = StatusBoard(
            settings.policy,
            PastRequests(settings.policy, scheduler.policy.terms),
            fleet,
            scorer,
            scheduler.ledger,
            outliers,
            self.models,
            admission.in_flight_by_label,
            self.reloader,
        )
        keepers = [self._board.record]
        if captured:
            capture = Capture(captured, self.models, scheduler.ledger, self._registry)
            keepers.append(capture.add)
            self._stack.callback(capture.flush)
        self.pipeline: Pipeline = Pipeline(
            settings=settings,
            authenticator=self._authenticator,
            admission=admission,
            budget=budget,
            intake=Intake(fleet, tokenizers, self.models, aliases, responses, settings),
            prompts=PromptScorer(fleet, tokenizers, scorer, membership, metrics),
            driver=driver,
            outcomes=Outcomes(
                fleet,
                scorer,
                driver,
                outliers,
                metrics,
                responses,
                self._tasks,
                admission,
                usage,
                aliases,
                keepers,
                settings.log_requests,
            ),
            watchdog=Watchdog(),
            tracer=self._tracer,
        )

    def _tenant_named(self, name: str) -> Tenant:
        return self._authenticator.tenants.by_name(name)

    def _ready(self) -> bool:
        return self._scoring.ready() and not self.pipeline.draining

    async def _open_inference_port(self) -> None:
        settings = self._settings
        upstream = Upstream(settings.connect_timeout)
        self._stack.push_async_callback(upstream.close)
        proxy = Proxy(self.fleet, self.pipeline, upstream)
        server = InferenceServer(proxy.handle, self.pipeline.budget, settings.client_timeout, self.fleet.pods)
        self._tasks.start(server.run())
        port = listening(server, settings.listen, "--listen", tls=self._security.http_tls())
        self._inference = await self._stack.enter_async_context(port)

    async def _open_gateway_port(self) -> None:
        settings = self._settings
        self._gateway_server = None
        if settings.ext_proc is None:
            return
        # The import is late because its messages have Envoy's names, which a program that embeds the router may use.
        from warmpod_router.ext_proc.endpoints import Endpoints
        from warmpod_router.ext_proc.service import EndpointPicker

        endpoints = Endpoints(self.fleet)
        await endpoints.look_up()
        self._tasks.start(endpoints.run())
        security, guards = self._security, []
        if authorities := settings.ext_proc_client_ca_file:
            own = replace(settings, tls_client_ca_file=authorities, admin_token_file=None)
            security = PortSecurity(own, self.reloader, "--ext-proc-client-ca-file")
        if tokens := BearerTokens.followed(settings.ext_proc_token_file, "--ext-proc-token-file", self.reloader):
            refusals = Counter("warmpod_router_gateway_refusals", "Calls without the token.", registry=self._registry)
            guards.append(TokenInterceptor(tokens, "a line of --ext-proc-token-file", refusals.inc))
        server = self._gateway_server = EndpointPicker(self.pipeline, endpoints).server(self._ready, guards)
        await self._stack.enter_async_context(
            grpc_listening(server, settings.ext_proc, "--ext-proc", security.grpc_tls())
        )
        log.info("picking endpoints for gateways on %s", settings.ext_proc)

    async def _open_admin_port(self) -> None:
        app = admin_app(
            self._settings, self._security, self._scoring, self._registry, ready=self._ready, tracer=self._tracer
        )
        app.router.add_post("/v1/explain", self._explain)
        self._board.add_routes(app)
        await self._stack.enter_async_context(serve_admin(app, self._settings.admin, "--admin", self._security))

    async def _explain(self, request: web.Request) -> web.Response:
        body, intake = await read_body(request), self.pipeline.intake
        if intake.aliases.by_name:
            parsed = await intake.tokenizers.parse(request.path, body)
            if alias := intake.aliases.by_name.get(parsed.model):
                model = intake.aliases.choose(alias, request.headers, parsed.fields, body)
                body = await bodies.off_loop_if_large(bodies.with_model, body, model)
        prompts, pods = await self._scoring.read_prompts(body)
        asked = Submit(leg=0, model=prompts[0][0].model, subset=frozenset(pods) if pods else None)
        await self.pipeline.prompts.describe(asked, prompts)
        if not (explanation := self.scheduler.explain(asked, time.monotonic())).pods:
            raise self.models.unavailable(asked.model)
        explanation.salts_by_key = self._settings.salt_by_key or self._authenticator.tenants.has_salts
        return json_response(explanation)

    async def drain(self) -> None:
        """Takes no new connection, and waits for the requests in progress. The admin port stays open meanwhile."""
        pipeline, seconds = self.pipeline, self._settings.drain_timeout
        pipeline.draining = True
        for site in self._inference.sites:
            await site.stop()
        if pipeline.in_flight:
            log.info("waiting up to %g s for %d requests to finish", seconds, pipeline.in_flight)
        deadline = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            if self._gateway_server is not None:
                group.create_task(self._gateway_server.stop(seconds))
            while pipeline.in_flight and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            if self._gateway_server is not None:
                # What is left, such as a watch on our health, would never end by itself.
                await self._gateway_server.stop(_LAST_REPLIES_SECONDS)
        if pipeline.in_flight:
            log.warning("ending %d requests that outlasted --drain-timeout", pipeline.in_flight)
