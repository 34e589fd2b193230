"""Keeps one `Pod` up to date by polling its engine."""

import asyncio
import contextlib
import logging
import random
import time
from dataclasses import replace

from warmpod_indexer import engines
from warmpod_indexer.engines import Engine
from warmpod_indexer.engines.gauges import GaugeReader, Gauges
from warmpod_indexer.engines.pages import served_models
from warmpod_indexer.fleet.calls import EngineCalls, EngineDown, EngineError, EngineRefusing, EngineSilent, LocalLimit
from warmpod_indexer.fleet.pacing import Pacing
from warmpod_indexer.fleet.pod import Change, Pod, PodListener
from warmpod_indexer.fleet.routes import NO_SUCH_ROUTE, PodRoutes
from warmpod_indexer.fleet.settings import FleetSettings
from warmpod_proto.runtime.logs import ThrottledLog

log = logging.getLogger(__name__)
faults = ThrottledLog(__name__, interval=60.0)

_FAILURES_TO_EJECT = 2
_MAX_REFRESHES = 2
_FIRST_RETRY_SECONDS = 0.1
_RECHECK_SECONDS = 0.25
# The engine's own pages are read at doubling pauses, up to this many intervals of /v1/models.
_LONGEST_PAGES_PAUSE = 12
# A huge /metrics page may take a tenth of this process's time.
_REST_PER_SECOND_PARSED = 9
_ASLEEP = "its engine is asleep"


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
        self._routes = PodRoutes(calls, pod.spec.url, settings.health_timeout)
        self._pacing = pacing
        self._notify = notify
        self._check_now = asyncio.Event()
        self._failures = self._refreshes = self._first_rank = 0
        self._models_due = self._pages_due = self._pages_pause = 0.0
        self._asleep = False
        self._reading_models = asyncio.Lock()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._poll_health())
            await self.checked.wait()
            group.create_task(self._poll_load())
            group.create_task(self._poll_pages())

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

    # Health

    async def _poll_health(self) -> None:
        while True:
            await self._pacing.turn()
            self._check_now.clear()
            try:
                await self._check()
            except LocalLimit as error:
                faults.warning("this process cannot check pod %s, which is not held against it: %s", self.pod.id, error)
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
        pod = self.pod
        try:
            if pod.models is None:
                await self._read_models()  # The listing names the engine, and with it the health route.
            await self._ask_health()
        except LocalLimit:
            raise
        except EngineError as error:
            pod.refusing = isinstance(error, EngineRefusing)
            self._fail(str(error), certain=isinstance(error, EngineDown))
            pod.unresponsive = isinstance(error, EngineSilent) and not pod.healthy
            return
        pod.unresponsive = pod.refusing = False
        if pod.healthy:
            self._failures = 0
        if time.monotonic() >= self._models_due and not await self._try_models():
            return
        if not pod.healthy:
            await self._admit()

    async def _ask_health(self) -> None:
        """A pod whose health route is slow while another route answers is busy, as in a long prefill, and passes."""
        other_route = asyncio.create_task(self._other_route_answers())
        try:
            await self._ask_health_route()
        except EngineSilent:
            if not (other_route.done() and other_route.result()):
                raise
        finally:
            other_route.cancel()

    async def _other_route_answers(self) -> bool:
        await asyncio.sleep(self._settings.health_timeout / 4)
        return await self._routes.page("/v1/models") is not None

    async def _ask_health_route(self) -> None:
        *preferred, last = self.pod.engine.health_paths
        for path in (*(path for path in preferred if not self._routes.lacks(path)), last):
            try:
                # An engine that is shutting down refuses new connections, and leaves the old ones open.
                status = (await self._routes.get(path, new_connection=True)).status
            except LocalLimit:
                if self.pod.refusing:
                    raise
                status = (await self._routes.get(path)).status
            if status not in NO_SUCH_ROUTE:
                break
        if not 200 <= status < 300:
            raise EngineError(f"{path} answered {status}")

    async def _admit(self) -> None:
        pod = self.pod
        if not self._asleep:
            pod.problem = None  # `Fleet.ready` waits for the end of this check.
        if time.monotonic() >= self._pages_due:
            await self._read_pages()
        await self._read_load()
        if self._asleep:
            self._fail(_ASLEEP, certain=True)
            return
        pod.healthy, pod.problem, self._failures = True, None, 0
        log.info("pod %s is healthy (%s)", pod.id, pod.engine)
        self._notify(pod, Change.HEALTHY)

    def _fail(self, problem: str, *, certain: bool) -> None:
        pod = self.pod
        self._failures += 1
        if pod.healthy and self._failures == 1:
            self._notify(pod, Change.SUSPECT)
        if problem is not _ASLEEP:
            self._relearn()
        if pod.healthy and not certain and self._failures < _FAILURES_TO_EJECT:
            return
        if pod.problem is None:
            log.warning("pod %s is not healthy: %s", pod.id, problem)
        pod.problem, pod.load = problem, {}
        if pod.healthy:
            pod.healthy = False
            self._notify(pod, Change.EJECTED)

    def _relearn(self) -> None:
        """Has all be read again, since the engine may have restarted with other models, flags and ports."""
        self._models_due = self._pages_due = self._pages_pause = 0.0
        self._routes.forget()

    # Models

    async def _try_models(self) -> bool:
        try:
            await self._read_models()
        except EngineError as error:
            if self.pod.healthy or isinstance(error, LocalLimit):
                faults.warning("keeping the last known models of pod %s: %s", self.pod.id, error)
            else:
                self._fail(str(error), certain=True)
            return False
        return True

    async def _read_models(self) -> None:
        # Reads go one at a time, or a slow old answer could overwrite a new one.
        async with self._reading_models:
            pod, reply = self.pod, await self._routes.get("/v1/models")
            if reply.status != 200:
                advice = "; give its key with --engine-api-key-file" if reply.status in (401, 403) else ""
                raise EngineError(f"/v1/models answered {reply.status}{advice}")
            if (models := served_models(reply.body)) is None:
                raise EngineError("/v1/models lists no model")
            if pod.models is None or models.owner != pod.models.owner:
                self._relearn()
                self._set_engine((engines.by_owner(models.owner) or Engine)())
            self._models_due = time.monotonic() + self._pacing.models_interval()
            if models != pod.models:
                pod.models = models
                self._notify(pod, Change.MODELS)

    # The engine's description of itself

    async def _poll_pages(self) -> None:
        while True:
            await asyncio.sleep(self._pacing.health_interval())
            if self.pod.healthy and time.monotonic() >= self._pages_due:
                await self._read_pages()

    async def _read_pages(self) -> None:
        """A page that fails changes nothing that is known, and every page is read again."""
        pod = self.pod
        longest = _LONGEST_PAGES_PAUSE * self._pacing.models_interval()
        self._pages_due = time.monotonic() + self._pages_pause
        self._pages_pause = min(2 * self._pages_pause or self._pacing.health_interval(), longest)
        pages: dict[str, bytes] = {}
        if pod.models and not engines.by_owner(pod.models.owner):
            pages = await self._routes.pages(engines.IDENTIFYING_PAGES)
            if (found := engines.by_pages(pages)) and found is not type(pod.engine):
                self._set_engine(found())
        pages |= await self._routes.pages([path for path in pod.engine.pages if path not in pages])
        engine = pod.engine
        for path in pages.keys() & engine.pages:
            with contextlib.suppress(ValueError):
                engine = engine.read(path, pages[path])
        self._set_engine(engine)
        if pod.healthy:
            self._update_sources()

    def _set_engine(self, engine: Engine) -> None:
        if engine != self.pod.engine:
            self.pod.engine = engine
            self._notify(self.pod, Change.ENGINE)

    def _update_sources(self) -> None:
        pod = self.pod
        spec = pod.engine.with_rank_ports(replace(self.given, first_rank=self._first_rank))
        if self._settings.finds_event_sources:
            spec = pod.engine.with_event_sources(spec)
        if spec != pod.spec:
            if spec.events != pod.spec.events:
                log.info("pod %s says that it publishes events on %s", pod.id, spec.events or "no port")
            pod.spec = spec
            self._notify(pod, Change.SOURCES)

    # Load

    async def _poll_load(self) -> None:
        await asyncio.sleep(random.uniform(0, self._pacing.metrics_interval()))
        while True:
            if self.pod.healthy:
                await self._read_load()
            await asyncio.sleep(self._pacing.metrics_interval())

    async def _read_load(self) -> None:
        pod = self.pod
        try:
            gauges = await self._fetch_gauges()
        except EngineError:
            self._check_now.set()
            gauges = None
        if gauges and gauges.first_rank is not None:
            self._first_rank = gauges.first_rank
        if not pod.healthy or self._first_rank != pod.spec.first_rank:
            self._update_sources()
        if gauges is None:
            self._asleep &= not self._routes.lacks("/metrics")
            return
        pod.load, self._asleep = gauges.load, gauges.asleep
        if gauges.started_at is not None:
            restarted = pod.started_at not in (None, gauges.started_at)
            pod.started_at = gauges.started_at
            if restarted:
                log.info("pod %s has restarted", pod.id)
                self._relearn()
                self._notify(pod, Change.RESTARTED)
                self._check_now.set()
        if not gauges.asleep:
            self._notify(pod, Change.LOAD)
        elif pod.healthy:
            self._fail(_ASLEEP, certain=True)

    async def _fetch_gauges(self) -> Gauges | None:
        engine = self.pod.engine
        if not self._routes.lacks("/metrics") and (reply := await self._routes.get("/metrics")).status == 200:
            reader, now, resumed = GaugeReader(engine.metrics), time.monotonic(), time.thread_time()
            for _ in reader.read(reply.body):
                await asyncio.sleep(_REST_PER_SECOND_PARSED * (time.thread_time() - resumed))
                resumed = time.thread_time()
            return reader.gauges(now)
        if engine.load_path and (page := await self._routes.page(engine.load_path)):
            with contextlib.suppress(ValueError):
                return Gauges({0: engine.read_load(page, time.monotonic())}, None)
        return None
