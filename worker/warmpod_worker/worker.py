"""Runs the scheduler against a back end, hands out the tokens and publishes the cache's events."""

import asyncio
import contextlib
import itertools
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web

from warmpod_proto.kv.events import encode_batch
from warmpod_proto.kv.publisher import Publisher
from warmpod_proto.runtime.errors import ApiError, model_not_found
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_worker.adapters import Adapters
from warmpod_worker.backend import AdapterBuffer, Backend
from warmpod_worker.engine.scheduler import Scheduler
from warmpod_worker.engine.sequence import Adapter, Sequence
from warmpod_worker.generation import Generation
from warmpod_worker.metrics import Metrics
from warmpod_worker.settings import WorkerSettings
from warmpod_worker.text import TextStream
from warmpod_worker.transfer import KvConnector, TransferParams

_log = logging.getLogger(__name__)

_MOST_REQUESTS = 16_384


class Worker:
    """`load_adapter` and `unload_adapter` are public. Call them on the event loop that serves."""

    def __init__(self, settings: WorkerSettings, backend: Backend, publisher: Publisher) -> None:
        self.backend = backend
        self.adapters = Adapters(backend, settings.names)
        self.scheduler = Scheduler(
            backend.cache,
            max_sequences=settings.sequence_limit,
            prefill_tokens=settings.prefill_limit,
            max_adapters=settings.max_adapters,
        )
        self.metrics = Metrics(settings, self.scheduler)
        self._names = settings.names
        self._publisher = publisher
        self._generations: dict[Sequence, Generation] = {}
        self._abandoned: list[Sequence] = []
        self._has_work = asyncio.Event()
        self._stepping = asyncio.Lock()
        self._loop: asyncio.Task[None] | None = None
        self.transfers: KvConnector | None = None
        if settings.kv_transfer:
            self.transfers = KvConnector(settings, self.scheduler, self.metrics, self._has_work.set, self._fail)

    def start(self, tasks: BackgroundTasks) -> None:
        self._loop = tasks.start(self._run())

    def stop(self) -> None:
        if self._loop:
            self._loop.cancel()

    @property
    def healthy(self) -> bool:
        return self._loop is not None and not self._loop.done()

    async def load_adapter(self, name: str, source: str | os.PathLike[str] | AdapterBuffer | None = None) -> None:
        """Serves a PEFT adapter from a folder or from memory. Raises `AdapterError`, and then changes nothing."""
        await self.adapters.load(name, source if source is None or isinstance(source, AdapterBuffer) else Path(source))

    async def unload_adapter(self, name: str) -> None:
        """Refuses new requests at once. Its weights and blocks go now, or when its running requests have finished."""
        self.adapters.withdraw(name)
        if not self._stepping.locked():  # A running step settles when it ends.
            self._settle()

    async def reset_cache(self) -> bool:
        """Drops every cached block. As in vLLM, that fails while requests run."""
        async with self._stepping:
            if self.scheduler.running or self.scheduler.receiving or self.scheduler.pinned:
                return False
            self.scheduler.cache.clear()
            self._settle()
            return True

    def adapter_for(self, model: str) -> Adapter | None:
        if model in self._names:
            return None
        if model not in self.adapters.served:
            raise model_not_found(model)
        return self.adapters.served[model].adapter

    @contextlib.contextmanager
    def generating(
        self, sequence: Sequence, text: TextStream, params: TransferParams | None = None
    ) -> Iterator[Generation]:
        """Runs a sequence. Leaving early, as when a client disconnects, ends it and frees its blocks."""
        if len(self._generations) >= _MOST_REQUESTS:
            raise ApiError(429, f"The worker already has {_MOST_REQUESTS} requests.", headers={"Retry-After": "1"})
        self.scheduler.add(sequence)
        self._generations[sequence] = generation = Generation(sequence, text)
        self._has_work.set()
        try:
            with self.transfers.leg(sequence, params) if self.transfers and params else contextlib.nullcontext():
                yield generation
        finally:
            if sequence.finish_reason is None:
                self._abandoned.append(sequence)
                self._has_work.set()

    def offer(self, http: web.Request, sequence: Sequence) -> dict[str, TransferParams]:
        """What the answer to a prefill leg says besides."""
        params = self.transfers.offer(http, sequence) if self.transfers else None
        return {"kv_transfer_params": params} if params else {}

    def _fail(self, sequence: Sequence, error: ApiError) -> None:
        """Its caller then leaves, which ends it."""
        if generation := self._generations.get(sequence):
            generation.fail(error)

    async def _run(self) -> None:
        while True:
            await self._has_work.wait()
            async with self._stepping:
                try:
                    await self._step()
                except Exception:
                    _log.exception("A step failed. Its requests get an error, and the cache starts empty")
                    self._fail_running()
                self._settle()
            # The callers write this step's tokens before the next step takes the processor.
            await asyncio.sleep(0)

    async def _step(self) -> None:
        self._settle()
        batch = self.scheduler.schedule()
        if self.transfers:
            self.transfers.begin(batch.transfers)
        if not batch:
            self._has_work.clear()  # What still waits, waits for a transfer or for pinned blocks.
            return
        sampled = self.scheduler.complete(batch, await self.backend.run(batch))
        self.metrics.on_step(len(sampled))
        for sequence in sampled:
            generation = self._generations[sequence]
            if sequence.output_length == 1:
                self.metrics.on_first_token(sequence, generation.arrived_at)
            generation.on_token()
            if generation.hit_stop_string:
                self.scheduler.stop(sequence)
                sequence.finish_reason = "stop"
            if sequence.finish_reason:
                self._forget(sequence)

    def _settle(self) -> None:
        """Frees abandoned sequences and unloaded adapters, and publishes events, before callers see a step's tokens."""
        for sequence in self._abandoned:
            if sequence in self._generations:
                self.scheduler.stop(sequence)
                self._forget(sequence)
        self._abandoned.clear()
        for adapter in self.adapters.free_drained(itertools.chain(self._generations, self.scheduler.pinned)):
            self.scheduler.forget_adapter(adapter)
        if events := self.scheduler.cache.take_events():
            self._publisher.publish(encode_batch(time.time(), events))

    def _fail_running(self) -> None:
        """Blocks are announced before they are computed, so after a failure none can be trusted."""
        for sequence, generation in list(self._generations.items()):
            if sequence.blocks or sequence.finish_reason:
                self.scheduler.stop(sequence)
                generation.fail(ApiError(500, "The model failed on this batch. The worker's log has the cause."))
                self._forget(sequence)
        for sequence in list(self.scheduler.pinned):
            self.scheduler.unpin(sequence)
        self.scheduler.cache.clear()

    def _forget(self, sequence: Sequence) -> None:
        self.metrics.on_finish(sequence, self._generations.pop(sequence).arrived_at)
