"""A front end in a process of its own. Its settings, secrets and pods all come from the scheduler's process."""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
from contextlib import AsyncExitStack

import uvloop
import zmq
from prometheus_client import CollectorRegistry

from warmpod_indexer.fleet.copy import FleetCopy
from warmpod_indexer.tokens.shared_pieces import SharedPieces
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime import watched_files
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.port_security import PortSecurity
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.tasks import BackgroundTaskFailed, BackgroundTasks
from warmpod_proto.runtime.tracing import tracing
from warmpod_proto.runtime.tuning import return_large_blocks, settle_garbage_collector
from warmpod_router.front_end import FrontEnd, GatewayAccess
from warmpod_router.lifecycle.aliasing import AliasResolver
from warmpod_router.lifecycle.authenticator import Authenticator
from warmpod_router.lifecycle.budget import MemoryBudget
from warmpod_router.live.eligibility import Eligibility
from warmpod_router.live.models import ModelDirectory
from warmpod_router.live.outliers import OutlierDetector
from warmpod_router.processes import wire
from warmpod_router.processes.channel import Channel
from warmpod_router.processes.counts import SharedCounts
from warmpod_router.processes.metrics import snapshot
from warmpod_router.processes.remote import RemoteScheduler
from warmpod_router.settings import RouterSettings

log = logging.getLogger(__name__)


def main(folder: str) -> int:
    return_large_blocks()
    try:
        uvloop.run(_FrontEndProcess().run(folder))
    except UsageError as error:
        log.error("a front end cannot start: %s", error)
    except BackgroundTaskFailed as failure:
        log.critical("A front end stops, since a background task failed", exc_info=failure.__cause__)
    else:
        return 0
    return 1


class _FrontEndProcess:
    # The scheduler's first message brings these.
    _start: wire.Start
    _reloader: Reloader[RouterSettings]
    _fleet: FleetCopy
    _models: ModelDirectory
    _scheduler: RemoteScheduler

    def __init__(self) -> None:
        self._registry, self._tasks = CollectorRegistry(), BackgroundTasks()
        self._started, self._stopping = asyncio.Event(), asyncio.Event()
        self._in_order = asyncio.Lock()
        """Keeps a pong behind the reloads that came before its ping."""

    async def run(self, folder: str) -> None:
        with zmq.Context() as context:
            paths = f"{folder}/front-end", f"{folder}/scheduler"
            self._channel = Channel(context, *paths, wire.ToFrontEnd, self._receive, _give_up)
            try:
                async with AsyncExitStack() as stack:
                    await stack.enter_async_context(self._tasks)
                    await self._started.wait()
                    await self._serve(stack)
            finally:
                self._channel.send(wire.Pong(0, snapshot(self._registry)))
                self._channel.close(flush=True)

    async def _serve(self, stack: AsyncExitStack) -> None:
        start, settings = self._start, self._start.configuration.settings
        reloader, registry, fleet = self._reloader, self._registry, self._fleet
        counts = SharedCounts(settings.processes, start.counts_descriptor)
        shared = None if start.token_cache_descriptor is None else SharedPieces(start.token_cache_descriptor)
        security = PortSecurity(settings, reloader)
        self._front_end = front_end = FrontEnd(
            settings=settings,
            registry=registry,
            tracer=stack.enter_context(tracing(settings, "warmpod-router")),
            tasks=self._tasks,
            security=security,
            gateway=GatewayAccess.followed(settings, security, reloader),
            authenticator=Authenticator(settings, fleet.key, reloader),
            fleet=await stack.enter_async_context(fleet),
            models=self._models,
            aliases=AliasResolver(self._models, reloader, registry),
            tokenizers=await stack.enter_async_context(Tokenizers(settings, fleet, registry, shared)),
            # Ejection only ranks the pods that are eligible, so this detector need not hear of any request.
            eligible=Eligibility(fleet, OutlierDetector(fleet)).pods,
            budget=MemoryBudget(settings.max_buffered_bytes, counts.kept_bytes, counts.reserved(start.slot)),
            admitted=counts.admitted(start.slot),
            scheduler=self._scheduler,
            numbers=iter(wire.numbers_of(start.serial)),
            is_ready=counts.is_ready,
        )
        draining = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, draining.set)
        await front_end.start(stack)
        settle_garbage_collector()
        self._channel.send(wire.Listening())
        self._tasks.start(self._drain_when(draining))
        try:
            await self._stopping.wait()
        finally:
            front_end.interrupt()

    async def _drain_when(self, told: asyncio.Event) -> None:
        await told.wait()
        await self._front_end.drain()
        self._stopping.set()

    def _receive(self, batch: list[wire.ToFrontEnd]) -> None:
        for message in batch:
            match message:
                case wire.Answered() | wire.Refused():
                    self._scheduler.take(message)
                case wire.Ping():
                    self._tasks.start(self._pong(message))
                case wire.Interrupt():
                    self._stopping.set()
                case wire.Pickled(data):
                    self._apply(pickle.loads(data))

    def _apply(self, message: wire.Start | wire.Configuration | wire.PodUpdate) -> None:
        match message:
            case wire.PodUpdate(facts, change):
                self._fleet.apply(facts, change)
            case wire.Configuration():
                self._tasks.start(self._reload(message))
            case wire.Start():
                _configure_logging(message)
                watched_files.pin(message.configuration.files)
                self._start, self._reloader = message, Reloader(message.configuration.settings)
                self._fleet = FleetCopy(message.configuration.settings, self._reloader, message.pods)
                self._models = ModelDirectory(self._fleet, self._reloader)
                self._scheduler = RemoteScheduler(self._channel.send, self._models)
                self._started.set()

    async def _reload(self, configuration: wire.Configuration) -> None:
        async with self._in_order:
            watched_files.pin(configuration.files)
            await self._reloader.adopt(configuration.settings)

    async def _pong(self, ping: wire.Ping) -> None:
        async with self._in_order:
            self._channel.send(wire.Pong(ping.serial, snapshot(self._registry) if ping.wants_metrics else None))


def _configure_logging(start: wire.Start) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(start.log_formatter)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name, level in start.log_levels.items():
        logging.getLogger(name).setLevel(level)


def _give_up(cause: str) -> None:
    """With a report lost, the scheduler would keep load for ever. It releases all of a front end that ends."""
    with contextlib.suppress(Exception):
        log.critical("A front end stops, since it has lost touch with the scheduler: %s", cause)
    os._exit(1)
