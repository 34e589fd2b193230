"""Checkpoints in Redis. No request waits for one, and its blocks score only once the stream confirms them."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter

from warmpod_indexer.streams.settings import StreamSettings
from warmpod_indexer.streams.state.snapshot import VERSION, Snapshot, SnapshotError
from warmpod_indexer.streams.state.stream import Stream
from warmpod_proto.runtime import redis_client
from warmpod_proto.runtime.logs import ThrottledLog

if TYPE_CHECKING:
    from redis.asyncio import Redis

log = ThrottledLog(__name__)

_EXPIRY_SECONDS = 3600
_REWRITE_SECONDS = 60.0
"""An unchanged checkpoint is written again, in case Redis has lost or damaged it."""
_BYTES_PER_SECOND = 16e6
"""Limits the rate of writing, so that a large fleet's checkpoints leave CPU and network to requests."""
_LOADS_AT_ONCE = 8
_PAUSE_AFTER_FAILURE_SECONDS = 1.0


class Checkpoints:
    def __init__(self, settings: StreamSettings, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._results = Counter(
            "warmpod_checkpoints", "Checkpoints in Redis, by result.", ["result"], registry=registry
        )
        for result in ("saved", "loaded", "corrupt", "failed"):
            self._results.labels(result)
        self._redis: Redis = redis_client.connect(settings)
        self._errors = redis_client.redis_errors()
        self._loads = asyncio.Semaphore(_LOADS_AT_ONCE)
        self._failed_at = -math.inf
        self._saved: WeakKeyDictionary[Stream, tuple[object, float]] = WeakKeyDictionary()

    async def check_server(self) -> None:
        await redis_client.refuse_cluster_and_sentinel(self._redis)

    async def close(self) -> None:
        await self._redis.aclose()

    async def load(self, stream: Stream) -> None:
        async with self._loads:
            if time.monotonic() - self._failed_at < _PAUSE_AFTER_FAILURE_SECONDS:
                return
            try:
                data = await self._redis.get(self._key(stream))
            except self._errors as error:
                if not str(error).startswith("WRONGTYPE"):
                    self._failed("read", error)
                    return
                data = b""
            try:
                if isinstance(data, bytes) and stream.restore(Snapshot.decode(data), time.monotonic()):
                    self._results.labels("loaded").inc()
            except SnapshotError as error:
                self._results.labels("corrupt").inc()
                log.warning("The checkpoint of %s in Redis is not used: %s", stream, error)

    async def keep_saving(self, streams: Callable[[], Iterable[Stream]]) -> None:
        while True:
            await asyncio.sleep(self._settings.checkpoint_interval)
            await self.save_all(streams(), _BYTES_PER_SECOND)

    async def save_all(self, streams: Iterable[Stream], bytes_per_second: float = math.inf) -> None:
        try:
            for stream in list(streams):
                if written := await self._save(stream):
                    await asyncio.sleep(written / bytes_per_second)
        except self._errors as error:
            self._saved.clear()
            self._failed("write", error)

    async def _save(self, stream: Stream) -> int:
        """Returns the bytes written."""
        mirror, now = stream.mirror, time.monotonic()
        version, saved_at = self._saved.get(stream, (None, now))
        if not stream.worth_saving or (version == mirror.version and now - saved_at < _REWRITE_SECONDS):
            return 0
        key = self._key(stream)
        # A partial replica must not overwrite a checkpoint that an exact replica keeps current.
        claim = f"{key}:exact"
        if not mirror.exact and (await self._redis.exists(claim) or not stream.worth_saving):
            return 0
        self._saved[stream], data = (mirror.version, now), mirror.snapshot().encode()
        async with self._redis.pipeline(transaction=False) as pipeline:
            pipeline.set(key, data, ex=_EXPIRY_SECONDS)
            if mirror.exact:
                pipeline.set(claim, b"", ex=int(2 * (_REWRITE_SECONDS + self._settings.checkpoint_interval)))
            await pipeline.execute()
        self._results.labels("saved").inc()
        return len(data)

    def _key(self, stream: Stream) -> str:
        return self._settings.redis_key("checkpoint", f"v{VERSION}", stream.mirror.cache.pod, stream.mirror.cache.rank)

    def _failed(self, action: str, error: Exception) -> None:
        self._failed_at = time.monotonic()
        self._results.labels("failed").inc()
        log.warning(
            "Cannot %s checkpoints in Redis, and going on without: %s", action, redis_client.describe_error(error)
        )
