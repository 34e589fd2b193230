"""Keeps one `Pod` up to date by polling its engine."""

import asyncio
import contextlib
import logging
import random
import time
from dataclasses import replace

from warmpod_indexer.fleet.calls import EngineCalls, EngineDown, EngineError, EngineSilent, Reply
from warmpod_indexer.fleet.gauges import read_gauges
from warmpod_indexer.fleet.pacing import Pacing
from warmpod_indexer.fleet.pod import Change, Pod, PodListener
from warmpod_indexer.fleet.reports import served_models, with_sglang_sources, with_vllm_sources
from warmpod_indexer.fleet.settings import FleetSettings
from warmpod_proto.runtime.logs import ThrottledLog

log = logging.getLogger(__name__)
faults = ThrottledLog(__name__, interval=60.0)

_FAILURES_TO_EJECT = 2
_MAX_REFRESHES = 2
_FIRST_RETRY_SECONDS = 0.1
_RECHECK_SECONDS = 0.25
_OWN_STALL_SECONDS = 0.25
_IDLE_METRICS_SECONDS = 30.0
_NO_SUCH_ROUTE = (404, 405, 501)
_SOURCE_ROUTES = (("/kv_event_sources", with_vllm_sources), ("/server_info", with_sglang_sources))


class PodMonitor:
    def __init__(
        self, pod: Pod, settings: FleetSettings, calls: EngineCalls, pacing: Pacing, notify: PodListener
    ) -> None:
        self.pod = pod
        self.given = pod.spec
        """The spec before the engine's own report was added to it."""
        self.checked = asyncio.Event()
        """Set once the first check has ended, whatever it found."""
        self._settings = settings
        self._calls = calls
        self._pacing = pacing
        self._notify = notify
        self._check_now = asyncio.Event()
        self._failures = self._refreshes = 0
        self._health_path = "/health"
        self._models_due = self._metrics_due = 0.0
        self._sources_known = False
        self._reading_models = asyncio.Lock()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._poll_health())
            await self.checked.wait()
            group.create_task(self._poll_metrics())

    def report_failure(self, down: bool) -> None:
        if down:
            self._fail("a request could not connect", certain=True)
        self._models_due = 0.0  # The request may have named an adapter that has been unloaded.
        self._check_now.set()

    async def refresh_models(self) -> None:
        if self._refreshes < _MAX_REFRESHES:  # Refreshes must not pile up behind a pod that hangs.
            self._refreshes += 1
            await self._pacing.turn()
            with contextlib.suppress(EngineError):
                await self._read_models()
            self._refreshes -= 1

    async def _read_models(self) -> None:
        # Reads go one at a time, or a slow old answer could overwrite a new one.
        async with self._reading_models:
            reply = await self._get("/v1/models")
            if reply.status != 200:
                advice = "; give its key with --engine-api-key-file" if reply.status in (401, 403) else ""
                raise EngineError(f"/v1/models answered {reply.status}{advice}")
            if (models := served_models(reply.body)) is None:
                raise EngineError("/v1/models lists no model")
            self._models_due = time.monotonic() + self._pacing.models_interval()
            if models != self.pod.models:
                self.pod.models = models
                self._notify(self.pod, Change.MODELS)

    async def _poll_health(self) -> None:
        while True:
            await self._pacing.turn()
            self._check_now.clear()
            await self._check()
            self.checked.set()
            pause = self._pacing.health_interval()
            if self._failures:
                pause = min(pause, _FIRST_RETRY_SECONDS * 2 ** min(self._failures - 1, 16))
            # However many requests fail, a struggling pod gets only a few checks a second.
            await asyncio.sleep(min(pause, _RECHECK_SECONDS))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause - _RECHECK_SECONDS):
                    await self._check_now.wait()

    async def _check(self) -> None:
        started = time.monotonic()
        try:
            await self._ask_health()
        except EngineError as error:
            # A timeout that fires late means that this process was paused, which says nothing about the pod.
            if time.monotonic() - started < self._settings.health_timeout + _OWN_STALL_SECONDS:
                self._fail(str(error), certain=isinstance(error, EngineDown))
                self.pod.unresponsive = isinstance(error, EngineSilent) and not self.pod.healthy
            return
        self.pod.unresponsive = False
        try:
            await self._learn()
        except EngineError as error:
            if not self.pod.healthy:
                self._fail(str(error), certain=True)
                return
            faults.warning("keeping the last known models of pod %s: %s", self.pod.id, error)
        self._failures = 0
        if not self.pod.healthy:
            self.pod.healthy, self.pod.problem = True, None
            log.info("pod %s is healthy", self.pod.id)
            self._notify(self.pod, Change.HEALTHY)

    async def _ask_health(self) -> None:
        status = (await self._get(self._health_path)).status
        if status in _NO_SUCH_ROUTE and self._health_path == "/health":
            self._health_path = "/v1/models"  # Ollama has no health route.
            status = (await self._get(self._health_path)).status
        if not 200 <= status < 300:
            raise EngineError(f"{self._health_path} answered {status}")

    async def _learn(self) -> None:
        if time.monotonic() >= self._models_due:
            await self._read_models()
        self.pod.problem = None  # The check can no longer fail, so `Fleet.ready` should wait for its end.
        if not self._sources_known and self.given.events is None and self._settings.finds_event_sources:
            with contextlib.suppress(EngineError):  # Asked again at the next check.
                await self._read_sources()
        if not self.pod.healthy:
            await self._read_metrics()

    async def _read_sources(self) -> None:
        spec = self.given
        for path, read in _SOURCE_ROUTES:
            reply = await self._get(path)
            if reply.status == 200 and (reported := read(self.given, reply.body)):
                spec = replace(reported, replay=self.given.replay or reported.replay)
                break
        self._sources_known = True
        if spec != self.pod.spec:
            self.pod.spec = spec
            log.info("pod %s says that it publishes events on %s", self.pod.id, spec.events or "no port")
            self._notify(self.pod, Change.SOURCES)

    def _fail(self, problem: str, *, certain: bool) -> None:
        pod = self.pod
        self._failures += 1
        if pod.healthy and self._failures == 1:
            self._relearn(Change.SUSPECT)
        if pod.healthy and not certain and self._failures < _FAILURES_TO_EJECT:
            return
        if pod.problem is None:
            log.warning("pod %s is not healthy: %s", pod.id, problem)
        pod.problem = problem
        if pod.healthy:
            pod.healthy, pod.load = False, {}
            self._notify(pod, Change.EJECTED)

    def _relearn(self, change: Change) -> None:
        """Has all be read again, since the engine may have restarted with other models and ports."""
        self._models_due, self._sources_known, self._health_path = 0.0, False, "/health"
        self._notify(self.pod, change)

    async def _poll_metrics(self) -> None:
        await asyncio.sleep(random.uniform(0, self._pacing.metrics_interval()))
        while True:
            if self.pod.healthy and time.monotonic() >= self._metrics_due:
                await self._read_metrics()
            await asyncio.sleep(self._pacing.metrics_interval())

    async def _read_metrics(self) -> None:
        try:
            reply = await self._get("/metrics")
            if reply.status == 307:  # Engines mount their metrics as an app of its own, under a trailing slash.
                reply = await self._get("/metrics/")
        except EngineError:
            self._check_now.set()
            return
        pod, now = self.pod, time.monotonic()
        self._metrics_due = now + _IDLE_METRICS_SECONDS if reply.status in _NO_SUCH_ROUTE else 0.0
        if reply.status != 200:
            return
        pod.load, started_at = read_gauges(reply.body, now)
        if started_at is not None:
            restarted = pod.started_at not in (None, started_at)
            pod.started_at = started_at
            if restarted:
                log.info("pod %s has restarted", pod.id)
                self._relearn(Change.RESTARTED)
                self._check_now.set()
        self._notify(pod, Change.LOAD)

    async def _get(self, path: str) -> Reply:
        return await self._calls.call("GET", self.given.url + path, None, self._settings.health_timeout)
