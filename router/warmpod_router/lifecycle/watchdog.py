"""Ends waits that have gone on too long.

One sweep serves all requests, because a timer set anew for each streamed chunk would cost a tenth of relaying it.
"""

import asyncio
import math
import time
from collections.abc import Callable
from enum import Enum
from types import TracebackType
from typing import Self

from warmpod_indexer.fleet.pod import Pod

_SWEEP_SECONDS = 0.1
# A pod whose health check times out may only be very busy. It is frozen if all its answers are silent this long too.
_FROZEN_SECONDS = 2.0


class Stall(Enum):
    TIMEOUT = "timeout"
    FROZEN = "frozen"
    CLOSED = "closed"
    SHUTDOWN = "shutdown"
    CROWDED = "crowded"


class Stalled(Exception):
    def __init__(self, cause: Stall, seconds: float) -> None:
        super().__init__(cause.value)
        self.cause = cause
        self.seconds = seconds


class Watch:
    """Within it, an `await` raises `Stalled` once nothing has moved for `limit` seconds."""

    __slots__ = ("_stalled", "_task", "_watches", "can_move", "crowds_out", "limit", "pod", "quiet")

    def __init__(self, watches: set["Watch"], limit: float, pod: Pod | None) -> None:
        self._watches = watches
        self._stalled: Stalled | None = None
        self.limit = limit
        self.pod = pod
        """The pod that is being waited for, if any."""
        self.can_move: Callable[[], bool] | None = None
        """Set while nothing has come from the pod. It tells whether another pod could take the request."""
        self.crowds_out: Callable[[], bool] | None = None
        """Set while a body arrives. It tells whether that is too slow for the memory that it keeps from others."""
        self.quiet = 0.0
        """Seconds without progress. Set it to 0 whenever something moves."""

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._watches.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, _: object, __: TracebackType | None) -> None:
        self._watches.discard(self)
        # If the task was cancelled by someone else as well, that cancellation goes on.
        if self._stalled and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise self._stalled from None

    def interrupt(self, cause: Stall) -> None:
        if self._stalled is None:
            self._stalled = Stalled(cause, self.limit)
            self._task.cancel()


class Watchdog:
    def __init__(self) -> None:
        self._watches: set[Watch] = set()
        self._lag, self._sweep_due = 0.0, math.inf

    def lag_seconds(self) -> float:
        """The total time by which this process has been late."""
        return self._lag + max(0.0, time.monotonic() - self._sweep_due)

    def awaited_pods(self) -> set[Pod]:
        """The pods with requests that have received nothing."""
        return {watch.pod for watch in self._watches if watch.pod and watch.can_move}

    def watch(self, limit: float = math.inf, pod: Pod | None = None) -> Watch:
        return Watch(self._watches, limit, pod)

    def interrupt_all(self) -> None:
        for watch in self._watches:
            watch.interrupt(Stall.SHUTDOWN)

    async def run(self) -> None:
        # Time is counted in sweeps, so that a pause of this process is never blamed on a pod.
        while True:
            self._lag, self._sweep_due = self.lag_seconds(), time.monotonic() + _SWEEP_SECONDS
            await asyncio.sleep(_SWEEP_SECONDS)
            suspects = [watch for watch in self._watches if watch.pod is not None and watch.pod.unresponsive]
            alive = {watch.pod for watch in suspects if watch.quiet < _FROZEN_SECONDS}
            for watch in suspects:
                if watch.pod not in alive:
                    watch.interrupt(Stall.FROZEN)
            for watch in self._watches:
                if watch.quiet >= watch.limit:
                    watch.interrupt(Stall.TIMEOUT)
                elif watch.crowds_out and watch.crowds_out():
                    watch.interrupt(Stall.CROWDED)
                # An engine that is shutting down may leave its connections open, and never answer on them.
                elif watch.can_move and watch.pod and watch.pod.refusing and watch.can_move():
                    watch.interrupt(Stall.CLOSED)
                watch.quiet += _SWEEP_SECONDS
