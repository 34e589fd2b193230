"""`warmpod sidecar`. It only reads the engine's events and model list, and keeps running if the engine is down."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from warmpod_indexer import engines, keys
from warmpod_indexer.engines.pages import served_models
from warmpod_indexer.fleet.calls import EngineCalls, EngineError, EngineKey
from warmpod_indexer.index import Index
from warmpod_indexer.streams.metrics import StreamMetrics
from warmpod_indexer.streams.sockets import Curve
from warmpod_indexer.streams.sockets.poller import Poller
from warmpod_indexer.streams.sockets.subscription import FetchLimiter, set_models
from warmpod_indexer.streams.state.stream import Stream
from warmpod_proto.runtime.http import json_response, listening
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_worker.sidecar import state_dir
from warmpod_worker.sidecar.rank import SidecarRank
from warmpod_worker.sidecar.settings import SidecarSettings
from warmpod_worker.sidecar.state_dir import CheckpointFile

log = ThrottledLog(__name__, interval=60)

_TICK_SECONDS = 0.1
_PROBE_SECONDS = 2.0
_MODELS_SECONDS, _FIRST_MODELS_SECONDS = 2.0, 0.25
_MODELS_TIMEOUT_SECONDS = 5.0


@contextlib.asynccontextmanager
async def serve(settings: SidecarSettings, reloader: Reloader[SidecarSettings] | None = None) -> AsyncIterator[None]:
    reloader = reloader or Reloader(settings)
    pod = str(settings.pod_id or settings.engine_spec().id)
    curve = Curve(settings.curve_key_file) if settings.curve_key_file else None
    key = EngineKey(settings.engine_api_key_file, reloader)
    if not keys.NATIVE:
        log.warning(keys.TWIN_NOTICE)
    index, registry = Index(), CollectorRegistry()
    registry.register(reloader)
    metrics = StreamMetrics(registry, lambda: streams)
    has_replay = settings.engine_replay is not None
    streams = [
        Stream(index.add(pod, rank), metrics.counters, time.monotonic(), has_replay=has_replay)
        for rank in range(settings.ranks)
    ]
    files = []
    if settings.state_dir:
        state_dir.prepare(settings.state_dir)
        files = [CheckpointFile(settings.state_dir, stream) for stream in streams]
        for file in files:
            file.load()

    async with contextlib.AsyncExitStack() as stack:
        poller = Poller(settings.max_event_bytes)  # Engines know no CURVE.
        stack.push_async_callback(poller.close)
        fetches = FetchLimiter(poller)
        ranks = [SidecarRank(settings, stream, fetches, curve) for stream in streams]
        for rank in ranks:
            await stack.enter_async_context(rank.publisher)
            stack.callback(rank.subscription.close)
            rank.start(metrics.refuse)
        if settings.http:
            await stack.enter_async_context(listening(_admin_app(ranks, registry), settings.http, "--http"))
        calls = EngineCalls(key)
        stack.push_async_callback(calls.close)
        tasks = await stack.enter_async_context(BackgroundTasks())
        tasks.start(reloader.run())
        tasks.start(_keep_ticking(index, ranks))
        tasks.start(_follow_models(calls, settings.engine_spec().url, index, pod, ranks))
        stopping = asyncio.Event()
        saving = tasks.start(_keep_saving(files, settings.checkpoint_interval, stopping))
        stack.push_async_callback(asyncio.wait, [saving])
        stack.callback(stopping.set)
        logging.getLogger(__name__).info("Mirroring the cache of %s from %s", pod, settings.engine_events)
        yield


async def _keep_ticking(index: Index, ranks: list[SidecarRank]) -> None:
    while True:
        for rank in ranks:
            rank.subscription.tick(_PROBE_SECONDS)
        await asyncio.sleep(0 if index.tidy() else _TICK_SECONDS)


async def _keep_saving(files: list[CheckpointFile], interval: float, stopping: asyncio.Event) -> None:
    """Saves once more on the way out."""
    last_round = False
    while not last_round:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), interval)
        last_round = stopping.is_set()
        for file in files:
            await file.save()


async def _follow_models(calls: EngineCalls, url: str, index: Index, pod: str, ranks: list[SidecarRank]) -> None:
    while True:
        models = None
        try:
            reply = await calls.call("GET", f"{url}/v1/models", None, _MODELS_TIMEOUT_SECONDS)
        except EngineError as error:
            log.warning("Waiting for the engine at %s: %s", url, error)
        else:
            if (models := served_models(reply.body)) is None:
                log.warning("%s/v1/models answers %d with no model. Is --engine-api-key-file right?", url, reply.status)
        for rank in ranks:
            rank.subscription.set_engine_up(models is not None)
        if models is not None:
            index.set_engine(pod, (engines.by_owner(models.owner) or engines.Engine)())
            set_models(index, pod, models, [rank.subscription for rank in ranks])
        await asyncio.sleep(_MODELS_SECONDS if models else _FIRST_MODELS_SECONDS)


def _admin_app(ranks: list[SidecarRank], registry: CollectorRegistry) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def readiness(_: web.Request) -> web.Response:
        ready = all(rank.subscription.caught_up for rank in ranks)
        states = [rank.subscription.stream.mirror.cache.state for rank in ranks]
        return json_response({"ready": ready, "ranks": states}, 200 if ready else 503)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/healthz", health), web.get("/readyz", readiness), web.get("/metrics", metrics)])
    return app
