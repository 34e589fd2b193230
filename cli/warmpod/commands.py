"""The table of commands. Each is named by its import path, so that a command loads only what it needs."""

import asyncio
import contextlib
import logging
import resource
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import uvloop

from warmpod.reloading import settings_reader
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.tasks import BackgroundTaskFailed
from warmpod_proto.runtime.tuning import return_large_blocks, settle_garbage_collector

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Command:
    summary: str
    settings: str
    entry: str
    """A function from settings to an exit status or, for a server, an async context manager that serves."""
    server: bool = False
    has_memory_budget: bool = False
    shares_config_with: str | None = None
    unshared_keys: tuple[str, ...] = ()
    """Keys that mean something else to that command, and are not read from its file."""

    def settings_class(self) -> type[Any]:
        loaded: type[Any] = resolve_name(self.settings)
        return loaded

    def run(self, settings: object) -> int:
        return int(resolve_name(self.entry)(settings))

    def serve(self, load_settings: Callable[[], Sequence[Any]]) -> int:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the loop runs, there is nothing to reload.
        _raise_open_file_limit()
        if self.has_memory_budget:
            return_large_blocks()
        reloader = Reloader(load_settings()[0], settings_reader(load_settings))
        return uvloop.run(_serve_until_signalled(resolve_name(self.entry), reloader))


COMMANDS = {
    "demo": Command(
        "Start a small fleet on this machine, and compare round robin with cache-aware routing.",
        "warmpod.demo.settings:DemoSettings",
        "warmpod.demo.command:run",
    ),
    "router": Command(
        "Send each OpenAI request to the pod that will answer it soonest.",
        "warmpod_router.settings:RouterSettings",
        "warmpod_router.server:serve",
        server=True,
        has_memory_budget=True,
    ),
    "indexer": Command(
        "Follow pods' KV events, and answer how much of a prompt each pod holds.",
        "warmpod_indexer.settings:IndexerSettings",
        "warmpod_indexer.server:serve",
        server=True,
    ),
    "worker": Command(
        "Serve a model, with a prefix cache that publishes KV events.",
        "warmpod_worker.settings:WorkerSettings",
        "warmpod_worker.server:serve",
        server=True,
    ),
    "sidecar": Command(
        "Mirror an engine's cache, so that any indexer can become exact at any time.",
        "warmpod_worker.sidecar.settings:SidecarSettings",
        "warmpod_worker.sidecar.server:serve",
        server=True,
    ),
    "simulate": Command(
        "Compare routing policies on a trace or a built-in workload, on a virtual clock.",
        "warmpod.simulate.settings:SimulateSettings",
        "warmpod.simulate.command:run",
    ),
    "score": Command(
        "Ask how much of a prompt each pod holds.",
        "warmpod.score:ScoreSettings",
        "warmpod.score:run",
        shares_config_with="router",
        unshared_keys=("indexer",),
    ),
    "doctor": Command(
        "Probe each pod, and name what keeps its cache hits from being predicted.",
        "warmpod.doctor.settings:DoctorSettings",
        "warmpod.doctor.command:run",
        shares_config_with="router",
    ),
}


def _raise_open_file_limit() -> None:
    # Every pod and stream takes sockets, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def _serve_until_signalled(
    serve: Callable[[object, Reloader[Any]], contextlib.AbstractAsyncContextManager[object]], reloader: Reloader[Any]
) -> int:
    """Returns the exit status. The first SIGTERM or Ctrl-C drains. A second one, or one during start-up, cancels."""
    task, loop, stop = asyncio.current_task(), asyncio.get_running_loop(), asyncio.Event()
    assert task is not None
    serving = False

    def on_signal() -> None:
        if stop.is_set() or not serving:
            task.cancel()
        stop.set()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, on_signal)
    loop.add_signal_handler(signal.SIGHUP, reloader.request)
    try:
        async with serve(reloader.settings, reloader):
            serving = True
            settle_garbage_collector()
            await stop.wait()
    except asyncio.CancelledError:
        if not stop.is_set():
            raise
    except BackgroundTaskFailed as failure:
        log.critical("Stopping, since a background task failed", exc_info=failure.__cause__)
        return 1
    return 0
