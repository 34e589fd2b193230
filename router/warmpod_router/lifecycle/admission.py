"""Which requests get in: the router's own limits, and each tenant's."""

import asyncio
import time

from warmpod_proto.runtime.errors import ApiError
from warmpod_router.lifecycle.budget import MemoryBudget, SharedCount
from warmpod_router.lifecycle.context import RequestContext
from warmpod_router.live.link import Admit, Released, SchedulerLink
from warmpod_router.protocol.errors import out_of_cpu, try_later

# Only so many requests start in one pass of the event loop, so that health checks and events keep up in a burst.
_STARTS_AT_ONCE = 16
_LONGEST_BACKLOG_SECONDS = 5.0


class Admission:
    def __init__(self, max_in_flight: int, admitted: SharedCount, budget: MemoryBudget, link: SchedulerLink) -> None:
        self._admitted = admitted
        self._max_in_flight, self._budget, self._link = max_in_flight, budget, link
        self._starts = asyncio.Semaphore(_STARTS_AT_ONCE)

    async def admit(self, context: RequestContext) -> None:
        """Raises 429. `release` must follow."""
        tenant = context.caller.tenant
        refusal = self._refusal(has_tenants=tenant is not None)
        if refusal and (tenant is None or self._admitted.total >= 2 * self._max_in_flight):
            raise refusal
        self._admitted.add(1)
        context.is_admitted = True
        if tenant:
            context.request.tenant = tenant.share
            if not await self._link.admit(Admit(context.number, tenant.name, refusal is not None)) and refusal:
                raise refusal

    async def wait_for_cpu(self) -> None:
        since = time.monotonic()
        async with self._starts:
            if time.monotonic() - since > _LONGEST_BACKLOG_SECONDS:
                raise out_of_cpu()
            await asyncio.sleep(0)

    def release(self, context: RequestContext) -> None:
        if context.is_admitted:
            self._admitted.add(-1)
            if context.caller.tenant:
                self._link.send(Released(context.number, context.used_tokens))

    def _refusal(self, has_tenants: bool) -> ApiError | None:
        if self._admitted.total >= self._max_in_flight:
            message = f"The router is at its limit of {self._max_in_flight} requests in progress (--max-in-flight)."
            return try_later(429, "too_many_requests", message)
        return self._budget.exhausted() if has_tenants and self._budget.is_nearly_full else None
