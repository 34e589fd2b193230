"""The routes of one pod that the fleet polls."""

import asyncio
import time
from collections.abc import Sequence

from warmpod_indexer.fleet.calls import EngineCalls, EngineError, Reply

NO_SUCH_ROUTE = (404, 405, 501)
# vLLM's /v1/models with 16,384 adapters fits, as does its /metrics with 128 ranks.
_MAX_PAGE_BYTES = 12 * 2**20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 30.0


class PodRoutes:
    """Remembers which routes the pod lacks, though only for a while: a 404 may have come from a proxy in front."""

    def __init__(self, calls: EngineCalls, url: str, timeout: float) -> None:
        self._calls = calls
        self._url = url
        self._timeout = timeout
        self._lacking: dict[str, tuple[float, float]] = {}
        """By path: when to ask again, and the pause that led there."""

    def lacks(self, path: str) -> bool:
        return path in self._lacking and time.monotonic() < self._lacking[path][0]

    def forget(self) -> None:
        self._lacking.clear()

    async def get(self, path: str, *, new_connection: bool = False) -> Reply:
        """Raises `EngineError` if no whole answer comes."""
        reply = await self._call(path, new_connection)
        if reply.status == 307:  # Engines mount their metrics as an app of its own, under a trailing slash.
            reply = await self._call(f"{path}/", new_connection)
        _, pause = self._lacking.pop(path, (0.0, 0.0))
        if reply.status in NO_SUCH_ROUTE:
            pause = min(2 * pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            self._lacking[path] = time.monotonic() + pause, pause
        return reply

    async def page(self, path: str) -> bytes | None:
        """None if the pod has no such page, or does not give it now."""
        try:
            reply = None if self.lacks(path) else await self.get(path)
        except EngineError:
            return None
        return reply.body if reply and reply.status == 200 else None

    async def page_at(self, url: str) -> bytes | None:
        """A page on another port of the pod, which does not get the engine's key."""
        try:
            reply = await self._calls.call(
                "GET", url, None, self._timeout, {"authorization": ""}, max_bytes=_MAX_PAGE_BYTES
            )
        except EngineError:
            return None
        return reply.body if reply.status == 200 else None

    async def pages(self, paths: Sequence[str]) -> dict[str, bytes]:
        bodies = await asyncio.gather(*map(self.page, paths))
        return {path: body for path, body in zip(paths, bodies, strict=True) if body is not None}

    async def _call(self, path: str, new_connection: bool) -> Reply:
        return await self._calls.call(
            "GET", self._url + path, None, self._timeout, max_bytes=_MAX_PAGE_BYTES, new_connection=new_connection
        )
