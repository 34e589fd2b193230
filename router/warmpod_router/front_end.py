"""A front end: it reads, tokenizes and relays requests, and asks the scheduler's side where each goes."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from prometheus_client import CollectorRegistry, Counter

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime.http import listening
from warmpod_proto.runtime.port_security import PortSecurity
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.rpc import TokenInterceptor, grpc_listening
from warmpod_proto.runtime.security import BearerTokens
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_proto.runtime.tracing import Tracer
from warmpod_router.lifecycle.admission import Admission
from warmpod_router.lifecycle.aliasing import AliasResolver
from warmpod_router.lifecycle.authenticator import Authenticator
from warmpod_router.lifecycle.budget import MemoryBudget, SharedCount
from warmpod_router.lifecycle.intake import Intake
from warmpod_router.lifecycle.metrics import RequestMetrics
from warmpod_router.lifecycle.outcomes import Outcomes
from warmpod_router.lifecycle.pipeline import Pipeline
from warmpod_router.lifecycle.prompts import PromptReader
from warmpod_router.lifecycle.watchdog import Watchdog
from warmpod_router.live.departed import watch_departed
from warmpod_router.live.link import SchedulerLink
from warmpod_router.live.models import ModelDirectory
from warmpod_router.proxy.app import Proxy
from warmpod_router.proxy.connections import InferenceServer
from warmpod_router.proxy.upstream import Upstream
from warmpod_router.scheduling.scheduler import Eligible
from warmpod_router.settings import RouterSettings

log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.05
_LAST_REPLIES_SECONDS = 1.0


class GatewayAccess(NamedTuple):
    """What a gateway must show to the endpoint picker, as the files are now."""

    security: PortSecurity
    tokens: BearerTokens | None

    @classmethod
    def followed(cls, settings: RouterSettings, security: PortSecurity, reloader: Reloader[RouterSettings]) -> Self:
        if authorities := settings.ext_proc_client_ca_file:
            own = replace(settings, tls_client_ca_file=authorities, admin_token_file=None)
            security = PortSecurity(own, reloader, "--ext-proc-client-ca-file")
        return cls(security, BearerTokens.followed(settings.ext_proc_token_file, "--ext-proc-token-file", reloader))


@dataclass(kw_only=True)
class FrontEnd:
    """In a router of one process, it shares these parts with the scheduler's side."""

    settings: RouterSettings
    registry: CollectorRegistry
    tracer: Tracer | None
    tasks: BackgroundTasks
    security: PortSecurity
    gateway: GatewayAccess
    authenticator: Authenticator
    fleet: Fleet
    models: ModelDirectory
    aliases: AliasResolver
    tokenizers: Tokenizers
    eligible: Eligible
    budget: MemoryBudget
    admitted: SharedCount
    scheduler: SchedulerLink
    numbers: Iterator[int]
    is_ready: Callable[[], bool]

    def __post_init__(self) -> None:
        settings, fleet, scheduler = self.settings, self.fleet, self.scheduler
        admission = Admission(settings.max_in_flight, self.admitted, self.budget, scheduler)
        metrics = RequestMetrics(self.registry)
        metrics.in_flight.set_function(lambda: self.pipeline.in_flight)
        self.pipeline: Pipeline = Pipeline(
            settings=settings,
            authenticator=self.authenticator,
            admission=admission,
            budget=self.budget,
            intake=Intake(fleet, self.tokenizers, self.models, self.aliases, scheduler, settings),
            prompts=PromptReader(fleet, self.tokenizers, self.models),
            scheduler=scheduler,
            eligible=self.eligible,
            outcomes=Outcomes(fleet, scheduler, metrics, self.tasks, admission, self.aliases, settings.log_requests),
            watchdog=Watchdog(),
            tracer=self.tracer,
            numbers=self.numbers,
        )

    async def start(self, stack: AsyncExitStack) -> None:
        self._stack = stack
        self.tasks.start(self.pipeline.watchdog.run())
        self.tasks.start(watch_departed(self.fleet, self.pipeline.watchdog.awaited_pods))
        await self._open_gateway_port()
        await self._open_inference_port()

    def interrupt(self) -> None:
        self.pipeline.watchdog.interrupt_all()

    async def drain(self) -> None:
        """Takes no new connection, and waits for the requests in progress. The admin port stays open meanwhile."""
        pipeline, seconds = self.pipeline, self.settings.drain_timeout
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

    async def _open_inference_port(self) -> None:
        settings = self.settings
        upstream = Upstream(settings.connect_timeout)
        self.tasks.start(upstream.run())
        proxy = Proxy(self.fleet, self.pipeline, upstream)
        server = InferenceServer(proxy.handle, self.pipeline.budget, settings.client_timeout, self.fleet.pods)
        self.tasks.start(server.run())
        port = listening(
            server, settings.listen, "--listen", tls=self.security.http_tls(), shares_port=settings.processes > 1
        )
        self._inference = await self._stack.enter_async_context(port)

    async def _open_gateway_port(self) -> None:
        settings = self.settings
        self._gateway_server = None
        if settings.ext_proc is None:
            return
        # The import is late because its messages have Envoy's names, which a program that embeds the router may use.
        from warmpod_router.ext_proc.endpoints import Endpoints
        from warmpod_router.ext_proc.service import EndpointPicker

        endpoints = Endpoints(self.fleet)
        await endpoints.look_up()
        self.tasks.start(endpoints.run())
        (security, tokens), guards = self.gateway, []
        if tokens:
            refusals = Counter("warmpod_router_gateway_refusals", "Calls without the token.", registry=self.registry)
            guards.append(TokenInterceptor(tokens, "a line of --ext-proc-token-file", refusals.inc))
        server = self._gateway_server = EndpointPicker(self.pipeline, endpoints).server(self._takes_requests, guards)
        await self._stack.enter_async_context(
            grpc_listening(
                server, settings.ext_proc, "--ext-proc", security.grpc_tls(), shares_port=settings.processes > 1
            )
        )

    def _takes_requests(self) -> bool:
        return self.is_ready() and not self.pipeline.draining
