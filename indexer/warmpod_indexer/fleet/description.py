"""Reads what a pod says of itself: its models, its engine and where it publishes events."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace

from warmpod_indexer import engines
from warmpod_indexer.engines import Engine
from warmpod_indexer.engines.pages import served_models
from warmpod_indexer.fleet.calls import EngineError
from warmpod_indexer.fleet.pacing import Pacing
from warmpod_indexer.fleet.pod import Change, Pod, PodListener
from warmpod_indexer.fleet.routes import PodRoutes
from warmpod_indexer.pods import Role
from warmpod_proto.runtime.addresses import Address

log = logging.getLogger(__name__)

# The engine's own pages are read at doubling pauses, up to this many intervals of /v1/models.
_LONGEST_PAGES_PAUSE = 12


class DescriptionReader:
    def __init__(self, pod: Pod, routes: PodRoutes, pacing: Pacing, notify: PodListener, finds_sources: bool) -> None:
        self.given = pod.spec
        """The spec before the engine's own report was added to it."""
        self.models_due = self.pages_due = 0.0
        """When each is to be read again, on the monotonic clock."""
        self._pod, self._routes, self._pacing, self._notify = pod, routes, pacing, notify
        self._finds_sources = finds_sources
        self._pages_pause = 0.0
        self._reading_models = asyncio.Lock()

    def expire(self) -> None:
        """Has all be read again, since the engine may have restarted with other models, flags and ports."""
        self.models_due = self.pages_due = self._pages_pause = 0.0
        self._routes.forget()

    async def read_models(self) -> None:
        """Raises `EngineError`."""
        # Reads go one at a time, or a slow old answer could overwrite a new one.
        async with self._reading_models:
            pod, reply = self._pod, await self._routes.get("/v1/models")
            if reply.status != 200:
                advice = "; give its key with --engine-api-key-file" if reply.status in (401, 403) else ""
                raise EngineError(f"/v1/models answered {reply.status}{advice}")
            if (models := served_models(reply.body)) is None:
                raise EngineError("/v1/models lists no model")
            if pod.models is None or models.owner != pod.models.owner:
                self.expire()
                self._set_engine((engines.by_owner(models.owner) or Engine)())
            self.models_due = time.monotonic() + self._pacing.models_interval()
            if models != pod.models:
                pod.models = models
                self._notify(pod, Change.MODELS)

    async def read_pages(self) -> None:
        """A page that fails changes nothing that is known, and every page is read again."""
        pod, longest = self._pod, _LONGEST_PAGES_PAUSE * self._pacing.models_interval()
        self.pages_due = time.monotonic() + self._pages_pause
        self._pages_pause = min(2 * self._pages_pause or self._pacing.health_interval(), longest)
        pages: dict[str, bytes] = {}
        if pod.models and not engines.by_owner(pod.models.owner):
            pages = await self._routes.pages(engines.IDENTIFYING_PAGES)
            if (found := engines.by_pages(pages)) and found is not type(pod.engine):
                self._set_engine(found())
        pages |= await self._routes.pages([path for path in pod.engine.pages if path not in pages])
        if (port := self.given.bootstrap_port) and (path := pod.engine.bootstrap_path):
            page = await self._routes.page_at(f"http://{Address(pod.spec.address.host, port)}{path}")
            pages |= {} if page is None else {path: page}
        engine = pod.engine
        for path in pages.keys() & {*engine.pages, engine.bootstrap_path}:
            with contextlib.suppress(ValueError):
                engine = engine.read(path, pages[path])
        self._set_engine(engine)

    def update_sources(self, first_rank: int) -> None:
        pod = self._pod
        spec = pod.engine.with_rank_ports(replace(self.given, first_rank=first_rank, role=pod.spec.role))
        if self._finds_sources:
            spec = pod.engine.with_event_sources(spec)
        if spec != pod.spec:
            if spec.events != pod.spec.events:
                log.info("pod %s says that it publishes events on %s", pod.id, spec.events or "no port")
            pod.spec = spec
            self._notify(pod, Change.SOURCES)

    def set_drain(self, drain: bool) -> None:
        if drain != self.given.drain:
            self.given, self._pod.spec = replace(self.given, drain=drain), replace(self._pod.spec, drain=drain)
            log.info("pod %s %s", self._pod.id, "is draining" if drain else "takes requests again")
            self._notify(self._pod, Change.DRAIN)

    def set_role(self, role: Role) -> None:
        """An engine that can run in only one role has that, whatever was given."""
        self.given = replace(self.given, role=role)
        if (role := self._pod.engine.role or role) != self._pod.spec.role:
            self._pod.spec = replace(self._pod.spec, role=role)
            log.info("pod %s now has the role %s", self._pod.id, role)
            self._notify(self._pod, Change.ROLE)

    def _set_engine(self, engine: Engine) -> None:
        if engine != self._pod.engine:
            self._pod.engine = engine
            self._notify(self._pod, Change.ENGINE)
            self.set_role(self.given.role)
