"""Runs the scheduler on the real clock, and hands its decisions to the requests that wait for them."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import Scorer, ScorerUnavailable
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_router.scheduling.messages import (
    Assignment,
    Cancelled,
    Finished,
    Message,
    Rejection,
    Rescore,
    Rescored,
    Submit,
    Tick,
)
from warmpod_router.scheduling.scheduler import FleetScheduler

PromptFor = Callable[[str], Prompt | None]
"""A leg's prompt as a pod sees it, while it is kept."""


class Driver:
    def __init__(self, scheduler: FleetScheduler, scorer: Scorer, tasks: BackgroundTasks) -> None:
        self.scheduler = scheduler
        self._scorer, self._tasks = scorer, tasks
        self._waiting: dict[int, asyncio.Future[Assignment | Rejection]] = {}
        self._prompts: dict[int, PromptFor] = {}
        self._timer: asyncio.Handle | None = None
        self._timer_at = math.inf
        self._due = asyncio.Event()

    async def schedule(self, request: Submit, prompt_for: PromptFor) -> Assignment | Rejection:
        """Waits while the leg is held. An assigned leg must be ended with `Finished`."""
        decided: asyncio.Future[Assignment | Rejection] = asyncio.get_running_loop().create_future()
        self._waiting[request.leg], self._prompts[request.leg] = decided, prompt_for
        try:
            self.send(request)
            return await decided
        except asyncio.CancelledError:
            self.send(Cancelled(request.leg))
            raise
        finally:
            del self._waiting[request.leg]

    def send(self, message: Message) -> None:
        now = time.monotonic()
        if isinstance(message, Finished | Cancelled):
            self._prompts.pop(message.leg, None)
        for decision in self.scheduler.handle(message, now):
            if isinstance(decision, Rescore):
                self._tasks.start(self._rescore(decision))
            elif not (decided := self._waiting[decision.leg]).done():
                if isinstance(decision, Rejection):
                    del self._prompts[decision.leg]
                decided.set_result(decision)
        if (wake_at := self.scheduler.wake_at) < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = asyncio.get_running_loop().call_later(wake_at - now, self._due.set), wake_at

    async def run(self) -> None:
        while await self._due.wait():
            self._due.clear()
            self._timer_at = math.inf
            self.send(Tick())

    async def _rescore(self, request: Rescore) -> None:
        await asyncio.sleep(request.after_seconds)
        if (prompt_for := self._prompts.get(request.leg)) and (prompt := prompt_for(request.pod)):
            with contextlib.suppress(ScorerUnavailable):
                self.send(Rescored(request.leg, await self._scorer.score(prompt, [request.pod])))
