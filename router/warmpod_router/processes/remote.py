"""The scheduler, as a front end in another process sees it."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from warmpod_indexer.fleet.pod import Pod
from warmpod_proto.runtime.errors import ApiError
from warmpod_router.live import link
from warmpod_router.live.models import ModelDirectory
from warmpod_router.processes.wire import Answered, Asked, Refused, Withdrawn
from warmpod_router.scheduling.messages import Cancelled

_RELEASE_SECONDS = 0.02


class RemoteScheduler:
    """A `SchedulerLink`."""

    def __init__(self, send: Callable[[object], None], models: ModelDirectory) -> None:
        self._send, self._models = send, models
        self._calls = itertools.count()
        self._waiting: dict[int, asyncio.Future[Answered | Refused]] = {}

    def send(self, report: link.Report) -> None:
        self._send(report)

    async def admit(self, question: link.Admit) -> bool:
        try:
            return bool(await self._ask(question))
        except ApiError as refusal:
            if refusal.code != "tenant_max_in_flight":
                raise
        # The client may have had its last answer from another front end, whose report of that is still on its way.
        await asyncio.sleep(_RELEASE_SECONDS)
        return bool(await self._ask(question))

    async def await_first_checks(self, question: link.AwaitFirstChecks) -> None:
        await self._ask(question)

    async def await_model(self, question: link.AwaitModel) -> None:
        await self._ask(question)

    async def schedule(self, question: link.Schedule) -> link.Scheduled:
        try:
            scheduled: link.Scheduled = await self._ask(question)
        except asyncio.CancelledError:
            self._send(Cancelled(question.leg.leg))  # Its assignment may be on its way.
            raise
        return scheduled

    async def pod_record(self, question: link.AskPodRecord) -> link.PodRecord:
        record: link.PodRecord = await self._ask(question)
        return record

    async def find_response(self, question: link.FindResponse) -> link.ResponseFound | None:
        found: link.ResponseFound | None = await self._ask(question)
        return found

    def pod(self, pod: str) -> Pod:
        return self._models.pod(pod)

    def take(self, reply: Answered | Refused) -> None:
        if (waiting := self._waiting.get(reply.call)) and not waiting.done():
            waiting.set_result(reply)

    async def _ask(self, question: link.Question) -> Any:
        call = next(self._calls)
        waiting = self._waiting[call] = asyncio.get_running_loop().create_future()
        self._send(Asked(call, question))
        if isinstance(question, link.Schedule) and question.prompts:
            # The token ids are sent in the next pass of the loop, and must not be kept for as long as a hold lasts.
            asyncio.get_running_loop().call_soon(question.prompts.clear)
        try:
            reply = await waiting
        except asyncio.CancelledError:
            self._send(Withdrawn(call))
            raise
        finally:
            del self._waiting[call]
        if isinstance(reply, Refused):
            raise reply.error()
        return reply.answer
