"""Polls one pod, and decides whether it is healthy."""

import asyncio
import contextlib
import logging
import time

from warmpod_indexer.engines.gauges import GaugeReader, Gauges
from warmpod_indexer.fleet.calls import EngineCalls, EngineDown, EngineError, EngineRefusing, EngineSilent, LocalLimit
from warmpod_indexer.fleet.description import DescriptionReader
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
# A huge /metrics page may take a tenth of this process's time.
_REST_PER_SECOND_PARSED = 9
_ASLEEP = "its engine is asleep"


class PodMonitor:
    def __init__(
        self, pod: Pod, settings: FleetSettings, calls: EngineCalls, pacing: Pacing, notify: PodListener
    ) -> None:
        self.pod = pod
        self.checked = asyncio.Event()
        """Set once the first check has ended, whatever it found."""
        self._settings = settings
        self._routes = PodRoutes(calls, pod.spec.url, settings.health_timeout)
        self.description = DescriptionReader(pod, self._routes, pacing, notify, settings.finds_event_sources)
        self._pacing = pacing
        self._notify = notify
        self._check_now, self._load_wanted = asyncio.Event(), asyncio.Event()
        self.load_asked_at = time.monotonic()
        self._failures = self._refreshes = self._first_rank = 0
        self._asleep = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._poll_health())
            await self.checked.wait()
            group.create_task(self._poll_load())
            group.create_task(self._poll_pages())

    def report_failure(self, down: bool) -> None:
        if down:
            self._fail("a request could not connect", certain=True)
        self.description.models_due = 0.0  # The request may have named an adapter that has been unloaded.
        self._check_now.set()

    def ask_for_load(self) -> None:
        self.load_asked_at = time.monotonic()
        self._load_wanted.set()

    async def refresh_models(self) -> None:
        if self._refreshes < _MAX_REFRESHES:  # Refreshes must not pile up behind a pod that hangs.
            self._refreshes += 1
            await self._pacing.turn()
            with contextlib.suppress(EngineError):
                await self.description.read_models()
            self._refreshes -= 1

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
            await asyncio.sleep(self._pacing.aligned(min(pause, _RECHECK_SECONDS)))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._pacing.aligned(pause - _RECHECK_SECONDS)):
                    await self._check_now.wait()

    async def _check(self) -> None:
        pod = self.pod
        try:
            if pod.models is None:
                await self.description.read_models()  # The listing names the engine, and with it the health route.
                pod.problem = None  # `Fleet.ready` waits for the end of this check.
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
        if time.monotonic() >= self.description.models_due and not await self._try_models():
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
        if time.monotonic() >= self.description.pages_due:
            await self.description.read_pages()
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
            self.description.expire()
        if pod.healthy and not certain and self._failures < _FAILURES_TO_EJECT:
            return
        if pod.problem is None:
            log.warning("pod %s is not healthy: %s", pod.id, problem)
        pod.problem, pod.load = problem, {}
        if pod.healthy:
            pod.healthy = False
            self._notify(pod, Change.EJECTED)

    async def _try_models(self) -> bool:
        try:
            await self.description.read_models()
        except EngineError as error:
            if self.pod.healthy or isinstance(error, LocalLimit):
                faults.warning("keeping the last known models of pod %s: %s", self.pod.id, error)
            else:
                self._fail(str(error), certain=True)
            return False
        return True

    async def _poll_pages(self) -> None:
        while True:
            await asyncio.sleep(self._pacing.aligned(self._pacing.health_interval()))
            if self.pod.healthy and time.monotonic() >= self.description.pages_due:
                await self._pacing.turn()
                await self.description.read_pages()
                self.description.update_sources(self._first_rank)

    async def _poll_load(self) -> None:
        while await self._load_wanted.wait():
            if self.pod.healthy:
                await self._read_load()
            self._load_wanted.clear()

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
            self.description.update_sources(self._first_rank)
        if gauges is None:
            self._asleep &= not self._routes.lacks("/metrics")
            return
        pod.load, self._asleep = gauges.load, gauges.asleep
        if gauges.started_at is not None:
            restarted = pod.started_at not in (None, gauges.started_at)
            pod.started_at = gauges.started_at
            if restarted:
                log.info("pod %s has restarted", pod.id)
                self.description.expire()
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
