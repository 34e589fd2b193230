"""Holds each tenant to its limits, and counts what it has used."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry

from warmpod_router.live.driver import Driver
from warmpod_router.live.link import Admit, Released
from warmpod_router.scheduling.messages import Displace
from warmpod_router.tenants.directory import TenantDirectory
from warmpod_router.tenants.file import Tenant
from warmpod_router.tenants.limits import TenantLimiter
from warmpod_router.tenants.usage import TenantUsage


@dataclass(slots=True)
class _Admitted:
    tenant: Tenant
    model: str = ""
    charged_tokens: int = 0
    """What has been taken from the tenant's tokens a minute, before the request's end."""


class TenantAdmission:
    def __init__(self, directory: Callable[[], TenantDirectory], driver: Driver, registry: CollectorRegistry) -> None:
        self.limiter = TenantLimiter()
        self.usage = TenantUsage(registry, self.in_flight_by_label)
        self.admitted: dict[int, _Admitted] = {}
        """By the request's number."""
        self._directory, self._driver = directory, driver

    def named(self, name: str) -> Tenant:
        return self._directory().by_name(name)

    def label(self, name: str) -> str:
        return self._directory().label(self.named(name))

    def admit(self, asked: Admit) -> bool:
        """Raises 429 for a tenant that is at a limit of its own."""
        self.limiter.check(tenant := self.named(asked.tenant))
        if asked.needs_room:
            # A running request is never cut. If the other tenant has none held, it is refused until there is room.
            if not (yielding := self.limiter.first_to_yield(tenant)):
                return False
            self._driver.send(Displace(yielding.name))
        self.limiter.enter(tenant)
        self.admitted[asked.request] = _Admitted(tenant)
        return True

    def charge_prompt(self, request: int, model: str | None, tokens: int) -> None:
        """Raises 429. The rest of the request's tokens are charged when it ends."""
        admitted = self.admitted[request]
        admitted.model = model or ""
        if (tenant := admitted.tenant).tokens_per_minute and not admitted.charged_tokens:
            self.limiter.check_tokens(tenant, tokens)
            self.limiter.spend(tenant, tokens)
            admitted.charged_tokens = tokens

    def release(self, released: Released) -> None:
        if (admitted := self.admitted.pop(released.request, None)) is None:
            return
        tenant, used = admitted.tenant, released.used
        self.limiter.spend(tenant, (used.prompt.tokens + used.output.tokens if used else 0) - admitted.charged_tokens)
        self.limiter.leave(tenant)
        if used:
            self.usage.add_tokens(self.label(tenant.name), admitted.model, used)

    def in_flight_by_label(self) -> Counter[str]:
        counts = Counter[str]()
        for name, count in self.limiter.in_flight().items():
            counts[self.label(name)] += count
        return counts
