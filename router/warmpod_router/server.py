"""`warmpod router`: puts the parts together, and takes them apart in the order that lets requests finish."""

import itertools
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import Gauge

from warmpod_indexer.api.grpc import serve_grpc
from warmpod_indexer.api.http import admin_app, read_body, serve_admin
from warmpod_indexer.api.scoring import Scoring
from warmpod_indexer.client.remote import RemoteScorer
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.indexer import Indexer
from warmpod_indexer.scorer import Scorer
from warmpod_indexer.scores import PodFilter
from warmpod_indexer.tokens.shared_pieces import SharedPieces
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime.http import json_response
from warmpod_proto.runtime.line_file import LineFile
from warmpod_proto.runtime.port_security import PortSecurity
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_proto.runtime.tracing import tracing
from warmpod_router.front_end import FrontEnd, GatewayAccess
from warmpod_router.lifecycle.aliasing import AliasResolver
from warmpod_router.lifecycle.authenticator import Authenticator
from warmpod_router.lifecycle.budget import MemoryBudget, SharedCount
from warmpod_router.lifecycle.pipeline import Pipeline
from warmpod_router.lifecycle.prompts import BLOCK_SIZE, PromptReader
from warmpod_router.live.adapters import AdapterLoader
from warmpod_router.live.arrivals import PodArrivals
from warmpod_router.live.capture import Capture
from warmpod_router.live.draining import DrainReporter
from warmpod_router.live.driver import Driver
from warmpod_router.live.eligibility import Eligibility
from warmpod_router.live.membership import Membership
from warmpod_router.live.metrics import FleetMetrics
from warmpod_router.live.models import ModelDirectory
from warmpod_router.live.outliers import OutlierDetector
from warmpod_router.live.peers import PeerRouters
from warmpod_router.live.scaling import ScalingReporter
from warmpod_router.live.scores import PromptScorer
from warmpod_router.live.service import Keeper, SchedulerService
from warmpod_router.live.tenant_admission import TenantAdmission
from warmpod_router.live.warming import WarmingSender
from warmpod_router.processes.counts import SharedCounts
from warmpod_router.processes.metrics import RouterRegistry
from warmpod_router.processes.supervisor import Supervisor
from warmpod_router.protocol import bodies
from warmpod_router.scheduling.messages import Submit
from warmpod_router.scheduling.polling import urgency
from warmpod_router.scheduling.scheduler import FleetScheduler
from warmpod_router.settings import RouterSettings
from warmpod_router.status.board import StatusBoard
from warmpod_router.status.past_requests import PastRequests

log = logging.getLogger(__name__)


@asynccontextmanager
async def serve(settings: RouterSettings, reloader: Reloader[RouterSettings] | None = None) -> AsyncIterator["Router"]:
    async with AsyncExitStack() as stack:
        router = Router(settings, reloader or Reloader(settings), stack)
        await router.start()
        try:
            yield router
            await router.drain()
        finally:
            router.front_ends.interrupt()


class Router:
    """The scheduler's side and the admin port, with the front ends that they serve."""

    def __init__(self, settings: RouterSettings, reloader: Reloader[RouterSettings], stack: AsyncExitStack) -> None:
        self.reloader = reloader
        self._settings = settings
        self._stack = stack
        self._registry = RouterRegistry()
        self._registry.register(reloader)
        self._tracer = stack.enter_context(tracing(settings, "warmpod-router"))
        self._tasks = BackgroundTasks()
        self.fleet = Fleet(settings, self._registry, reloader)
        self._authenticator = Authenticator(settings, self.fleet.key, reloader)
        self._security = PortSecurity(settings, reloader)
        self._gateway = GatewayAccess.followed(settings, self._security, reloader)
        self._is_draining = False
        self._counts: SharedCounts | None = None
        self._token_cache: SharedPieces | None = None
        if settings.processes > 1:
            self._counts = SharedCounts(settings.processes)
            stack.callback(os.close, self._counts.descriptor)
        if settings.processes > 1 and settings.token_cache_bytes:
            self._token_cache = SharedPieces.create(settings.token_cache_bytes)
            stack.callback(os.close, self._token_cache.descriptor)

    @property
    def pipeline(self) -> Pipeline:
        """Of a router in one process."""
        assert isinstance(self.front_ends, FrontEnd)
        return self.front_ends.pipeline

    async def start(self) -> None:
        settings, fleet, registry, enter = self._settings, self.fleet, self._registry, self._stack.enter_async_context
        indexer = None if settings.indexer else await enter(Indexer(settings, fleet, registry))
        self.scorer: Scorer = indexer or await enter(RemoteScorer(settings, registry, self.reloader))
        self._tokenizers = tokenizers = await enter(Tokenizers(settings, fleet, registry, self._token_cache))
        self._assemble(await enter(LineFile(settings.capture, "--capture")) if settings.capture else None)
        await enter(fleet)
        self._scoring = Scoring(settings, self.scorer, tokenizers, fleet)
        await enter(self._tasks)
        driver, tenants = self.service.driver, self.service.tenants
        for part in (driver, self.service.prompts.membership, DrainReporter(fleet, self.scheduler.ledger, registry)):
            self._tasks.start(part.run())
        self._tasks.start((scaling := self.service.scaling).run())
        if settings.warm:
            self._tasks.start(WarmingSender(driver, scaling, fleet, self.scorer, registry).run())
        if settings.pod_deletion_cost:
            # The Kubernetes client takes a while to import.
            from warmpod_router.live.deletion_costs import DeletionCostWriter

            self._tasks.start(DeletionCostWriter(settings, scaling, registry).run())
        if settings.redis:
            self._tasks.start(PeerRouters(settings, driver, tenants.limiter, tenants.named, registry).run())
        if indexer is not None and settings.grpc:
            await enter(
                serve_grpc(settings, self._security, settings.grpc, self._scoring, indexer, registry, self._tracer)
            )
        self.front_ends = self._supervisor(self._counts) if self._counts else self._own_front_end()
        await self.front_ends.start(self._stack)
        if settings.ext_proc:
            log.info("picking endpoints for gateways on %s", settings.ext_proc)
        # The admin port comes last, so that once /healthz answers, every port does.
        await self._open_admin_port()
        self._tasks.start(self.reloader.run())
        scheme = "https" if settings.tls_cert_file else "http"
        log.info(
            "routing on %s://%s, with status and metrics on %s://%s", scheme, settings.listen, scheme, settings.admin
        )
        if not (settings.pod or settings.selector or settings.dns):
            log.warning("there is no pod to route to: name some with --pod, --selector or --dns")

    async def drain(self) -> None:
        """Takes no new connection, and waits for the requests in progress. The admin port stays open meanwhile."""
        self._is_draining = True
        await self.front_ends.drain()

    def _assemble(self, captured: LineFile | None) -> None:
        settings, fleet, scorer, registry = self._settings, self.fleet, self.scorer, self._registry
        outliers = OutlierDetector(fleet)
        eligibility = Eligibility(fleet, outliers)
        self.scheduler = scheduler = FleetScheduler(settings.policy, settings.max_held, eligibility.pods, BLOCK_SIZE)
        fleet.urgency = lambda pod: urgency(scheduler.ledger.pods.get(pod, {}).values(), time.monotonic())
        driver = Driver(scheduler, scorer, self._tasks)
        membership = Membership(fleet, scorer, driver, settings.indexer_timeout)
        memory = scheduler.ledger.memory
        memory.max_estimated_bytes = settings.max_buffered_bytes // 4
        reserved = self._counts.reserved(0) if self._counts else SharedCount()
        self.budget = MemoryBudget(settings.max_buffered_bytes, self._kept_bytes, reserved)
        buffered = Gauge("warmpod_router_buffered_bytes", "Memory that requests hold.", registry=registry)
        buffered.set_function(lambda: self.budget.used)
        self.models = ModelDirectory(fleet, self.reloader)
        registry.register(self.models)
        self._aliases = AliasResolver(self.models, self.reloader, registry)
        tenants = TenantAdmission(lambda: self._authenticator.tenants, driver, registry)
        self._board = board = StatusBoard(
            settings.policy,
            PastRequests(settings.policy, scheduler.policy.terms),
            fleet,
            scorer,
            scheduler.ledger,
            outliers,
            self.models,
            tenants.in_flight_by_label,
            self.reloader,
        )
        scaling = ScalingReporter(scheduler, fleet, settings, registry)
        keepers: list[Keeper] = [lambda ended, _: board.record(ended.past), scaling.request_ended]
        if captured:
            capture = Capture(captured, self.models, scheduler.ledger, registry)
            keepers.append(capture.add)
            self._stack.callback(capture.flush)
        self.service: SchedulerService = SchedulerService(
            fleet=fleet,
            models=self.models,
            arrivals=PodArrivals(fleet, self.models, scaling, settings),
            scaling=scaling,
            adapters=AdapterLoader(fleet, self.models, scheduler, self._tasks, registry),
            scorer=scorer,
            prompts=PromptScorer(scorer, membership),
            driver=driver,
            outliers=outliers,
            tenants=tenants,
            metrics=FleetMetrics(registry, fleet, scheduler, outliers),
            max_held=settings.max_held,
            keepers=keepers,
        )

    def _own_front_end(self) -> FrontEnd:
        return FrontEnd(
            settings=self._settings,
            registry=self._registry,
            tracer=self._tracer,
            tasks=self._tasks,
            security=self._security,
            gateway=self._gateway,
            authenticator=self._authenticator,
            fleet=self.fleet,
            models=self.models,
            aliases=self._aliases,
            tokenizers=self._tokenizers,
            eligible=self.scheduler.eligible,
            budget=self.budget,
            admitted=SharedCount(),
            scheduler=self.service,
            numbers=itertools.count(),
            is_ready=self._scoring.ready,
        )

    def _supervisor(self, counts: SharedCounts) -> Supervisor:
        parts = self.reloader, self._registry, self.fleet, self.service
        return Supervisor(*parts, counts, self._token_cache, self._kept_bytes, self._scoring.ready)

    def _kept_bytes(self) -> int:
        return self.scheduler.ledger.memory.estimated_bytes + self.service.kept_bytes

    def _ready(self) -> bool:
        has_front_end = isinstance(self.front_ends, FrontEnd) or self.front_ends.is_serving()
        return has_front_end and self._scoring.ready() and not self._is_draining

    @web.middleware
    async def _catch_up(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if isinstance(self.front_ends, Supervisor) and request.path.startswith(("/metrics", "/v1/status", "/v1/req")):
            await self.front_ends.catch_up(wants_metrics=request.path == "/metrics")
        return await handler(request)

    async def _open_admin_port(self) -> None:
        app = admin_app(
            self._settings, self._security, self._scoring, self._registry, ready=self._ready, tracer=self._tracer
        )
        app.middlewares.append(self._catch_up)
        app.router.add_post("/v1/explain", self._explain)
        self._board.add_routes(app)
        await self._stack.enter_async_context(serve_admin(app, self._settings.admin, "--admin", self._security))

    async def _explain(self, request: web.Request) -> web.Response:
        body, aliases = await read_body(request), self._aliases
        if aliases.by_name:
            parsed = await self._tokenizers.parse(request.path, body)
            if alias := aliases.by_name.get(parsed.model):
                model = aliases.choose(alias, request.headers, parsed.fields, body)
                body = await bodies.off_loop_if_large(bodies.with_model, body, model)
        prompts, wanted = await self._scoring.read_prompts(body)
        asked = Submit(leg=0, model=prompts[0][0].model, subset=frozenset(wanted.pods) if wanted.pods else None)
        if self.models.has_roles:  # Every engine splits a chat.
            asked.route, asked.may_split = "/v1/chat/completions", True
        PromptReader(self.fleet, self._tokenizers, self.models).describe(asked, prompts)
        await self.service.prompts.score(asked, prompts, PodFilter())
        if not (explanation := self.scheduler.explain(asked, time.monotonic())).pods:
            raise self.models.unavailable(asked.model)
        explanation.pods = explanation.pods[: wanted.limit or None]
        explanation.salts_by_key = self._settings.salt_by_key or self._authenticator.tenants.has_salts
        return json_response(explanation)
