"""Which requests get in: the router's own limits, and each tenant's."""

import asyncio
import time
from collections import Counter

from warmpod_proto.runtime.errors import ApiError
from warmpod_router.lifecycle.authenticator import Authenticator
from warmpod_router.lifecycle.budget import MemoryBudget
from warmpod_router.lifecycle.context import RequestContext
from warmpod_router.live.driver import Driver
from warmpod_router.protocol.errors import out_of_cpu, try_later
from warmpod_router.scheduling.messages import Displace
from warmpod_router.tenants.limits import TenantLimiter

# Only so many requests start in one pass of the event loop, so that health checks and events keep up in a burst.
_STARTS_AT_ONCE = 16
_LONGEST_BACKLOG_SECONDS = 5.0


class Admission:
    def __init__(self, max_in_flight: int, budget: MemoryBudget, driver: Driver, authenticator: Authenticator) -> None:
        self.limiter = TenantLimiter()
        self.admitted = 0
        self._max_in_flight, self._budget, self._driver = max_in_flight, budget, driver
        self._authenticator = authenticator
        self._starts = asyncio.Semaphore(_STARTS_AT_ONCE)

    def admit(self, context: RequestContext) -> None:
        """Raises 429. A request that gets in must be released."""
        if tenant := context.caller.tenant:
            self.limiter.check(tenant)
        if refusal := self._refusal(has_tenants=tenant is not None):
            yielding = tenant and self.limiter.first_to_yield(tenant)
            # A running request is never cut. If the other tenant has none held, it is refused until there is room.
            if not yielding or self.admitted >= 2 * self._max_in_flight:
                raise refusal
            self._driver.send(Displace(yielding.name))
        self.admitted += 1
        context.is_admitted = True
        if tenant:
            self.limiter.enter(tenant)
            context.request.tenant = tenant.share

    async def wait_for_cpu(self) -> None:
        since = time.monotonic()
        async with self._starts:
            if time.monotonic() - since > _LONGEST_BACKLOG_SECONDS:
                raise out_of_cpu()
            await asyncio.sleep(0)

    def charge_prompt(self, context: RequestContext) -> None:
        """Raises 429. The rest of the request's tokens are charged when it ends."""
        request = context.request
        if (tenant := context.caller.tenant) and tenant.tokens_per_minute:
            tokens = request.prompt.tokens if request.prompt else context.guessed_tokens
            self.limiter.check_tokens(tenant, tokens)
            self.limiter.spend(tenant, tokens)
            context.charged_tokens = tokens

    def release(self, context: RequestContext) -> None:
        if not context.is_admitted:
            return
        self.admitted -= 1
        if tenant := context.caller.tenant:
            used = context.used_tokens
            self.limiter.spend(
                tenant, (used.prompt.tokens + used.output.tokens if used else 0) - context.charged_tokens
            )
            self.limiter.leave(tenant)

    def in_flight_by_label(self) -> Counter[str]:
        tenants, counts = self._authenticator.tenants, Counter[str]()
        for name, count in self.limiter.in_flight().items():
            counts[tenants.label(tenants.by_name(name))] += count
        return counts

    def _refusal(self, has_tenants: bool) -> ApiError | None:
        if self.admitted >= self._max_in_flight:
            message = f"The router is at its limit of {self._max_in_flight} requests in progress (--max-in-flight)."
            return try_later(429, "too_many_requests", message)
        return self._budget.exhausted() if has_tenants and self._budget.is_nearly_full else None
