"""Background tasks whose failure ends the server. Without one of them, it would stay ready and serve wrongly."""

import asyncio
from collections.abc import Coroutine
from typing import Self


class BackgroundTaskFailed(Exception):
    """Its `__cause__` is the task's own error."""


class BackgroundTasks:
    """Runs tasks until its `async with` block ends. If one fails, the block is cancelled and raises.

    Unlike `asyncio.TaskGroup`, it cancels its tasks on exit, and leaves the block's own exception unwrapped.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._owner: asyncio.Task[object] | None = None
        self._failure: BaseException | None = None

    async def __aenter__(self) -> Self:
        self._owner = asyncio.current_task()
        return self

    async def __aexit__(self, *_: object) -> None:
        owner, self._owner = self._owner, None
        if self._failure and owner:
            owner.uncancel()
        await asyncio.sleep(0)  # A task that is cancelled before its first step never awaits its coroutine.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._failure:
            raise BackgroundTaskFailed("a background task failed") from self._failure

    def start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and self._owner and not self._failure:
            self._failure = error
            self._owner.cancel()
