"""Starts the front ends, sends them changes of the fleet and the configuration, and restarts one that ends."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import signal
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial

import zmq
from prometheus_client import Counter, Gauge

from warmpod_indexer.fleet.copy import facts_of
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.tokens.shared_pieces import SharedPieces
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.http import check_free
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_router.live.service import SchedulerService
from warmpod_router.processes import wire
from warmpod_router.processes.counts import SharedCounts
from warmpod_router.processes.metrics import RouterRegistry
from warmpod_router.processes.session import FrontEndSession
from warmpod_router.settings import RouterSettings

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.1
_PING_SECONDS, _PINGS_UNTIL_STUCK = 2.0, 30
_CATCH_UP_SECONDS = 2.0
_EXIT_SECONDS = 5.0
# A front end that keeps ending soon after its start is started again at doubling pauses.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _STEADY_SECONDS = 0.25, 10.0, 10.0


class Supervisor:
    def __init__(
        self,
        reloader: Reloader[RouterSettings],
        registry: RouterRegistry,
        fleet: Fleet,
        service: SchedulerService,
        counts: SharedCounts,
        token_cache: SharedPieces | None,
        kept_bytes: Callable[[], int],
        is_ready: Callable[[], bool],
    ) -> None:
        self.sessions: dict[int, FrontEndSession] = {}
        """By slot."""
        self._settings, self._reloader, self._registry = reloader.settings, reloader, registry
        self._fleet, self._service, self._counts, self._token_cache = fleet, service, counts, token_cache
        self._kept_bytes, self._is_ready = kept_bytes, is_ready
        self._serials = itertools.count(1)
        self._stopping = False
        self._silent: dict[Pod, tuple[bool, bool]] = {}
        self._restarts = Counter("warmpod_router_front_end_restarts", "Front ends that ended.", registry=registry)
        serving = Gauge("warmpod_router_front_ends", "Front ends that take requests.", registry=registry)
        serving.set_function(lambda: len(self._listening()))
        registry.processes["scheduler"] = os.getpid()

    async def start(self, stack: AsyncExitStack) -> None:
        """Returns once every front end listens. Raises `UsageError`."""
        settings = self._settings
        # Front ends share their ports, and would share them with another router just as quietly.
        await check_free(settings.listen, "--listen")
        if settings.ext_proc:
            await check_free(settings.ext_proc, "--ext-proc")
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        stack.callback(self._context.destroy, 0)
        tasks = await stack.enter_async_context(BackgroundTasks())
        stack.push_async_callback(self._stop)
        self._fleet.subscribe(self._on_change)
        self._reloader.after_reload(lambda: self._tell_all(self._configuration()))
        tasks.start(self._sweep())
        first = [self._open(slot) for slot in range(settings.processes)]
        for slot in range(settings.processes):
            tasks.start(self._keep_running(slot))
        while not all(session.listening.is_set() for session in first):
            if any(session.has_ended() for session in first):
                raise UsageError("a front end ended as it started. The cause is logged above, if it had time")
            await asyncio.sleep(_SWEEP_SECONDS / 4)
        tasks.start(self._ping())

    def is_serving(self) -> bool:
        return bool(self._listening())

    async def catch_up(self, wants_metrics: bool) -> None:
        """Waits for the reports of all requests that have ended, so that a client finds its own on the admin port."""
        pings = [(session, session.ping(wants_metrics)) for session in self._listening()]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                for session, ping in pings:
                    await session.pong(ping)

    async def drain(self) -> None:
        self._stopping = True
        self._counts.set_ready(False)
        for session in self.sessions.values():
            session.drain()
        await self._await_exits(self._settings.drain_timeout + _EXIT_SECONDS)

    def interrupt(self) -> None:
        self._stopping = True
        for session in self.sessions.values():
            session.interrupt() if session.listening.is_set() else session.drain()

    async def _stop(self) -> None:
        self.interrupt()
        try:
            await self._await_exits(_EXIT_SECONDS)
        finally:
            for session in self.sessions.values():
                session.kill("it does not stop")

    async def _await_exits(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for session in list(self.sessions.values()):
                    await session.exited.wait()

    def _open(self, slot: int) -> FrontEndSession:
        root = logging.getLogger()
        loggers = [root, *(each for each in root.manager.loggerDict.values() if isinstance(each, logging.Logger))]
        formatters = (each.formatter for each in root.handlers if type(each) is logging.StreamHandler)
        start = wire.Start(
            next(self._serials),
            slot,
            self._configuration(),
            list(map(facts_of, self._fleet.pods.values())),
            self._counts.descriptor,
            self._token_cache.descriptor if self._token_cache else None,
            {logger.name: logger.level for logger in loggers if logger.level},
            next(formatters, None),
        )
        keep_metrics = partial(self._registry.snapshots.__setitem__, slot)
        session = FrontEndSession(start, self._context, self._service, self._publish_memory, keep_metrics)
        self.sessions[slot], self._registry.processes[_name(slot)] = session, session.pid
        return session

    async def _keep_running(self, slot: int) -> None:
        pause = 0.0
        while True:
            started = time.monotonic()
            try:
                status = await self._see_out(slot, self.sessions.get(slot) or self._open(slot))
            except UsageError as error:
                status = str(error)
            if self._stopping:
                return
            self._restarts.inc()
            pause = 0.0 if time.monotonic() - started > _STEADY_SECONDS else 2 * pause or _FIRST_PAUSE_SECONDS
            pause = min(pause, _LONGEST_PAUSE_SECONDS)
            log.error("%s has ended (%s). Its connections are lost, and it is started again", _name(slot), status)
            await asyncio.sleep(pause)
            if self._stopping:
                return

    async def _see_out(self, slot: int, session: FrontEndSession) -> str:
        try:
            while not session.has_ended():  # noqa: ASYNC110
                await asyncio.sleep(_SWEEP_SECONDS)
        finally:
            del self.sessions[slot], self._registry.processes[_name(slot)]
            status = await session.release()
            self._counts.clear(slot)
            self._registry.retire(slot)
        return signal.strsignal(-status) or "a signal" if status < 0 else f"exit status {status}"

    async def _sweep(self) -> None:
        while True:
            self._publish_memory()
            self._counts.set_ready(self._is_ready() and not self._stopping)
            # The fleet notifies no listener when `refusing` or `unresponsive` changes.
            pods = self._fleet.pods
            silent = {
                pod: (pod.refusing, pod.unresponsive) for pod in pods.values() if pod.refusing or pod.unresponsive
            }
            for pod, _ in silent.items() ^ self._silent.items():
                if pods.get(pod.id) is pod:
                    self._tell_all(wire.PodUpdate(facts_of(pod), None))
            self._silent = silent
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _ping(self) -> None:
        # Time is counted in pings, so that a pause of the whole router is not blamed on a front end.
        while True:
            await asyncio.sleep(_PING_SECONDS)
            for session in self.sessions.values():
                session.unanswered_pings += 1
                if session.unanswered_pings > _PINGS_UNTIL_STUCK:
                    session.kill(f"it has not answered for {_PING_SECONDS * _PINGS_UNTIL_STUCK:g} s")
                session.ping(wants_metrics=True)

    def _listening(self) -> list[FrontEndSession]:
        return [session for session in self.sessions.values() if session.listening.is_set()]

    def _publish_memory(self) -> None:
        self._counts.set_kept_bytes(self._kept_bytes())

    def _configuration(self) -> wire.Configuration:
        return wire.Configuration(self._reloader.settings, self._reloader.applied_files())

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is not Change.LOAD and self.sessions:
            self._tell_all(wire.PodUpdate(facts_of(pod), change))

    def _tell_all(self, message: wire.PodUpdate | wire.Configuration) -> None:
        pickled = pickle.dumps(message)
        for session in self.sessions.values():
            session.tell(pickled)


def _name(slot: int) -> str:
    return f"front-end-{slot + 1}"
