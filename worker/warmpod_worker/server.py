"""`warmpod worker`."""

import asyncio
import contextlib
import importlib.util
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import TypeVar

from warmpod_indexer.tokens.demo import DEMO_MODEL
from warmpod_indexer.tokens.loading import load_tokenizer
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_proto.kv.publisher import Publisher
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.http import listening
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_worker.api.routes import Routes
from warmpod_worker.backend import AdapterError, Backend
from warmpod_worker.settings import WorkerSettings
from warmpod_worker.timed import TimedBackend
from warmpod_worker.worker import Worker

_log = logging.getLogger(__name__)

_T = TypeVar("_T")
_DRAIN_SECONDS = 20.0
_TORCH_EXTRA = ("torch", "numpy")


@contextlib.asynccontextmanager
async def serve(settings: WorkerSettings, reloader: Reloader[WorkerSettings] | None = None) -> AsyncIterator[Worker]:
    reloader = reloader or Reloader(settings)
    async with contextlib.AsyncExitStack() as stack:
        publisher = await stack.enter_async_context(Publisher(settings, settings.event_topic.encode()))
        backend, tokenizer = (TimedBackend(settings), None) if settings.timed else await _load_model(settings)
        stack.callback(backend.close)
        worker = Worker(settings, backend, publisher)
        for option in settings.adapter:
            try:
                await worker.load_adapter(option.name, option.folder)
            except AdapterError as error:
                raise UsageError(f"cannot load --adapter {option.name}: {error}") from None
        worker.start(tasks := await stack.enter_async_context(BackgroundTasks()))
        app = Routes(settings, worker, tokenizer, reloader).app()
        worker.metrics.registry.register(reloader)
        tasks.start(reloader.run())
        await stack.enter_async_context(listening(app, settings.listen, "--listen", drain_seconds=_DRAIN_SECONDS))
        _log.info(
            "Serving %s on http://%s: %s back end, %d blocks of %d tokens, max_model_len %d",
            settings.names[0],
            settings.listen,
            "timed (its text is filler)" if settings.timed else "torch",
            backend.cache.num_blocks,
            backend.cache.block_size,
            backend.max_model_len,
        )
        if settings.events_to and settings.topic is None and settings.listen.host in ("0.0.0.0", "::"):
            _log.warning("The topic %s names no pod that an indexer can match. Set --topic", settings.event_topic)
        yield worker


async def _load_model(settings: WorkerSettings) -> tuple[Backend, ModelTokenizer]:
    if settings.model == DEMO_MODEL:
        raise UsageError("the model `demo` has no weights. Add --backend timed, or name a real model.")
    if not all(map(importlib.util.find_spec, _TORCH_EXTRA)):
        raise UsageError(
            'the torch back end needs the torch extra: run pip install ".[torch]" in warmpod\'s checkout. '
            "--backend timed runs without it, and without a model."
        )
    from warmpod_worker.model.backend import TorchBackend
    from warmpod_worker.model.hub import fetch_model

    files = await _download(fetch_model, settings.model)
    tokenizer = await _download(load_tokenizer, settings.tokenizer_source)
    return await asyncio.to_thread(TorchBackend, settings, files), tokenizer


async def _download(fetch: Callable[[str], _T], source: str) -> _T:
    """In a daemon thread, so that Ctrl-C need not wait for gigabytes."""
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(fetch(source))
        except Exception as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=run, name="download", daemon=True).start()
    return await asyncio.wrap_future(result)
