"""Loads and unloads the adapters of `--adapter-source`, through the engines' own routes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Iterator

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter

from warmpod_indexer.fleet.calls import EngineError, Reply
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_router.live.models import ModelDirectory
from warmpod_router.protocol.adapter_sources import AdapterSource
from warmpod_router.protocol.errors import try_later
from warmpod_router.scheduling.adapters import AdapterPlacer
from warmpod_router.scheduling.messages import Submit
from warmpod_router.scheduling.scheduler import FleetScheduler

log = logging.getLogger(__name__)

_LOAD_SECONDS = 300.0  # An engine may first download the adapter.
_PODS_TRIED = 3
_PAUSE_SECONDS = 10.0  # After a failure, so that a broken adapter does not keep emptying seats.
_GROWTH_CHECK_SECONDS = 0.25
_ASSUMED_SEATS = 8


class AdapterLoader:
    def __init__(
        self,
        fleet: Fleet,
        models: ModelDirectory,
        scheduler: FleetScheduler,
        tasks: BackgroundTasks,
        registry: CollectorRegistry,
    ) -> None:
        self._fleet, self._models, self._scheduler, self._tasks = fleet, models, scheduler, tasks
        self._placer = AdapterPlacer(scheduler.ledger)
        self._listed: dict[str, Collection[str]] = {}
        """The adapters in each pod's last listing."""
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._arriving: dict[str, tuple[Pod, asyncio.Timeout]] = {}
        """The pod on which each adapter is being loaded, and the timeout that ends the load if that pod leaves."""
        self._failed: dict[str, tuple[float, str]] = {}
        self._checked_at: dict[tuple[str, bool], float] = {}
        self._changes = Counter(
            "warmpod_router_adapter_changes", "Loads and unloads of adapters.", ["adapter", "result"], registry=registry
        )
        fleet.subscribe(self._on_change)

    @contextlib.contextmanager
    def wanted(self, adapter: str) -> Iterator[None]:
        """Keeps the adapter from being unloaded while a request for it has no pod."""
        self._placer.waiting[adapter] += 1
        try:
            yield
        finally:
            self._placer.waiting[adapter] -= 1

    def base_of(self, source: AdapterSource) -> str | None:
        """None while no pod has listed a model. Raises `ApiError` if the fleet has several to choose from."""
        if (base := self._models.base_of(source.name)) is None and self._fleet.catalog():
            message = f"The fleet has several base models, so --adapter-source {source.name} needs `,model=BASE`."
            raise ApiError(503, message, code="adapter_load_failed")
        return base

    async def ensure(self, source: AdapterSource, request: Submit) -> None:
        """Returns once a pod that may take the request has the adapter, or none could. Raises `ApiError`."""
        self._placer.note_use(source.name, time.monotonic())
        if request.retry:
            await self._forgive_unloads(source.name, request)
        await self._ensure_in_pool(source, request)
        if request.may_split:
            with contextlib.suppress(ApiError):
                await self._ensure_in_pool(source, replace(request, is_prefill=True, subset=None))

    async def _ensure_in_pool(self, source: AdapterSource, request: Submit) -> None:
        name, pool, now = source.name, (source.name, request.is_prefill), time.monotonic()
        # A load that another request began may be on a pod that this one cannot use.
        for _ in range(2):
            if self._scheduler.eligible(request):
                break
            if name not in self._loading:
                self._start(source, request)
            if name in self._loading:
                await asyncio.wait([self._loading[name]])
        if not (holders := self._scheduler.eligible(request)):
            if failure := self._failure(name):
                raise try_later(503, "adapter_load_failed", f"The adapter {name!r} could not be loaded: {failure}")
        elif name not in self._loading and now >= self._checked_at.get(pool, 0.0) + _GROWTH_CHECK_SECONDS:
            self._checked_at[pool] = now
            if self._placer.needs_another_pod(name, holders, self._pods_for(source, request)):
                self._start(source, request)

    async def _forgive_unloads(self, name: str, request: Submit) -> None:
        """A pod that answered 404 is not at fault if another router has just unloaded the adapter there."""
        for pod in filter(None, map(self._fleet.pods.get, request.excluded)):
            with contextlib.suppress(EngineError):
                await self._fleet.read_models(pod)
            if not _has(pod, name):
                request.excluded -= {pod.id}

    def _pods_for(self, source: AdapterSource, request: Submit) -> Collection[str]:
        base = self._models.base_of(source.name)
        return self._scheduler.eligible(replace(request, model=base, adapter=source.name)) if base else ()

    def _start(self, source: AdapterSource, request: Submit) -> None:
        pods = [self._fleet.pods[pod] for pod in self._pods_for(source, request)]
        if (pods := [pod for pod in pods if not _has(pod, source.name)]) and not self._failure(source.name):
            self._loading[source.name] = self._tasks.start(self._load(source, pods))

    def _failure(self, name: str) -> str | None:
        until, cause = self._failed.get(name, (0.0, ""))
        return cause if time.monotonic() < until else None

    async def _load(self, source: AdapterSource, pods: list[Pod]) -> None:
        name, by_id = source.name, {pod.id: pod for pod in pods}
        has_routes = any(pod.engine.adapter_routes for pod in pods)
        cause = None if has_routes else f"{pods[0].engine} has no route that loads adapters."
        try:
            with self.wanted(name):
                for _ in range(_PODS_TRIED):
                    # Pods may leave or change while another is tried.
                    seats = {pod.id: _seats(pod) for pod in by_id.values() if pod.healthy and pod.engine.adapter_routes}
                    if not seats:
                        break
                    chosen, unload = self._placer.place(name, seats, time.monotonic())
                    if (failure := await self._load_on(pod := by_id.pop(chosen), source, unload)) is None:
                        return
                    log.warning("cannot load the adapter %s on pod %s, %s", name, chosen, failure)
                    if self._fleet.pods.get(chosen) is pod:  # A pod that has left says nothing about the adapter.
                        cause = f"on pod {chosen}, {failure}"
            if cause:
                self._failed[name] = time.monotonic() + _PAUSE_SECONDS, cause
        finally:
            del self._loading[name]

    async def _load_on(self, pod: Pod, source: AdapterSource, unload: list[str]) -> str | None:
        """Returns the cause of a failure."""
        assert pod.engine.adapter_routes
        name, placer, (load_route, unload_route, requirement) = source.name, self._placer, pod.engine.adapter_routes
        # The seat is taken and the old adapters get no more requests, before any other load can be planned.
        self._arriving[name] = pod, (until_it_leaves := asyncio.timeout(None))
        placer.set_adapters(pod.id, {*placer.adapters_on(pod.id), name}.difference(unload))
        self._fleet.withdraw_adapters(pod, unload)
        try:
            async with until_it_leaves:
                for idle in unload:
                    if (await self._fleet.call(pod, "POST", unload_route, {"lora_name": idle})).status == 200:
                        self._changes.labels(idle, "unloaded").inc()
                body = {"lora_name": name, "lora_path": source.path}
                reply = await self._fleet.call(pod, "POST", load_route, body, timeout=_LOAD_SECONDS)
                failure = describe_failure(reply, source.path, requirement)
                # The listing decides, since an engine refuses an adapter that another router has just loaded.
                await self._fleet.read_models(pod)
        except EngineError as error:
            failure = f"{error}."
        except TimeoutError:
            failure = "which has left."
        finally:
            del self._arriving[name]
        self._on_change(pod, Change.MODELS)
        self._changes.labels(name, "loaded" if _has(pod, name) else "failed").inc()
        if not _has(pod, name):
            return failure
        log.info("pod %s has loaded the adapter %s, and unloaded %s", pod.id, name, ", ".join(unload) or "none")
        return None

    def _on_change(self, pod: Pod, change: Change) -> None:
        placer, sources = self._placer, self._models.adapter_sources
        if change is Change.REMOVED:
            self._listed.pop(pod.id, None)
            placer.set_adapters(pod.id, ())
            for destination, timeout in self._arriving.values():
                if destination is pod:
                    timeout.reschedule(0)
        elif change is Change.MODELS and pod.models and self._fleet.pods.get(pod.id) is pod:
            listed = pod.models.adapters
            # What a pod had when it was first seen is its operator's. A listed path that appears later is a router's.
            new = listed.keys() - self._listed.get(pod.id, listed)
            own = {name for name in new if name in sources and listed[name] == sources[name].path}
            arriving = [name for name, (destination, _) in self._arriving.items() if destination is pod]
            own.update(listed.keys() & placer.adapters_on(pod.id), arriving)
            self._listed[pod.id] = listed
            placer.set_adapters(pod.id, own)
        elif change is Change.LOAD and sources:
            # Other routers' requests show only here.
            for name in {name for load in pod.load.values() for name in load.active_adapters}.intersection(sources):
                placer.note_use(name, time.monotonic())


def _has(pod: Pod, adapter: str) -> bool:
    return pod.models is not None and adapter in pod.models.adapters


def _seats(pod: Pod) -> int:
    reported = [load.max_adapters for load in pod.load.values()]
    return next(filter(None, [pod.engine.adapter_seats, *reported]), _ASSUMED_SEATS)


def describe_failure(reply: Reply, path: str, requirement: str) -> str:
    """An engine explains its own refusals. Only a route that is turned off does not say what it needs."""
    text = _message(reply)
    if reply.status == 200:
        return "the engine accepted it, but does not list it."
    is_off = reply.status in (404, 405) and path not in text  # vLLM also answers 404 for a missing folder.
    return f"the engine answered {reply.status}: {text[:300]!r}." + (f" {requirement}" if is_off else "")


def _message(reply: Reply) -> str:
    match reply.json():
        case {"error": {"message": str(text)} | str(text)} | {"error_message": str(text)} | {"detail": str(text)}:
            return text
    return reply.body[:4096].decode(errors="replace")
