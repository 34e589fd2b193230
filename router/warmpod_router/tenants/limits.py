"""Each tenant's requests in flight and tokens a minute, on this router and, as they report, on the others."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

import msgspec

from warmpod_router.protocol.errors import try_later
from warmpod_router.scheduling.messages import Count
from warmpod_router.tenants.file import Tenant

_PRUNE_SECONDS = 10.0
_Tokens = Annotated[float, msgspec.Meta(ge=-(2**50), le=2**50)]


class TenantLoad(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What one router tells the others of a tenant that has limits."""

    name: str
    in_flight: Count
    spent_tokens: _Tokens
    """A running total, which starts again when the tenant is left out of a report."""
    used_tokens: _Tokens


@dataclass(slots=True)
class _Meter:
    tenant: Tenant
    in_flight: int = 0
    spent_tokens: float = 0.0
    repaid_at: float = 0.0
    """When its token bucket, which holds a minute's worth, will be full again."""

    def used_tokens(self, now: float) -> float:
        return max(0.0, self.repaid_at - now) * (self.tenant.tokens_per_minute or 0) / 60

    def spend(self, tokens: float, now: float) -> None:
        if self.tenant.tokens_per_minute:
            self.repaid_at = max(self.repaid_at, now) + tokens * 60 / self.tenant.tokens_per_minute


class TenantLimiter:
    def __init__(self) -> None:
        self._meters: dict[str, _Meter] = {}
        """Of the tenants that have requests in flight, or have used tokens."""
        self._peers_in_flight: Counter[str] = Counter()
        self._pruned_at = 0.0

    def in_flight(self) -> dict[str, int]:
        return {name: meter.in_flight for name, meter in self._meters.items() if meter.in_flight}

    def check(self, tenant: Tenant) -> None:
        """Raises 429 if the tenant may not start a request."""
        meter = self._meters.get(tenant.name)
        running = (meter.in_flight if meter else 0) + self._peers_in_flight[tenant.name]
        if tenant.max_in_flight and running >= tenant.max_in_flight:
            message = f"The tenant {tenant.name!r} is at its limit of {tenant.max_in_flight} requests (max-in-flight)."
            raise try_later(429, "tenant_max_in_flight", message)
        self.check_tokens(tenant, 1)

    def check_tokens(self, tenant: Tenant, tokens: int) -> None:
        """A prompt that is larger than the bucket passes when the bucket is full."""
        if (limit := tenant.tokens_per_minute) and (meter := self._meters.get(tenant.name)):
            lacking = meter.used_tokens(time.monotonic()) + min(tokens, limit) - limit
            if lacking > 0:
                message = f"The tenant {tenant.name!r} is at its limit of {limit} tokens (tokens-per-minute)."
                raise try_later(429, "tenant_tokens_per_minute", message, math.ceil(lacking * 60 / limit))

    def enter(self, tenant: Tenant) -> None:
        self._meter(tenant).in_flight += 1

    def leave(self, tenant: Tenant) -> None:
        self._meters[tenant.name].in_flight -= 1
        if (now := time.monotonic()) > self._pruned_at + _PRUNE_SECONDS:
            self._pruned_at = now
            self._meters = {name: each for name, each in self._meters.items() if each.in_flight or each.repaid_at > now}

    def spend(self, tenant: Tenant, tokens: float) -> None:
        """Negative tokens are a refund."""
        if tenant.tokens_per_minute:
            (meter := self._meter(tenant)).spend(tokens, time.monotonic())
            meter.spent_tokens += tokens

    def first_to_yield(self, newcomer: Tenant) -> Tenant | None:
        """The tenant that loses a place to the newcomer's request: of the lowest priority, and most over its share."""
        busy = [meter for meter in self._meters.values() if meter.in_flight]
        last = max(busy, key=lambda meter: _rank(meter.tenant, meter.in_flight), default=None)
        own = meter.in_flight if (meter := self._meters.get(newcomer.name)) else 0
        return last.tenant if last and _rank(last.tenant, last.in_flight) > _rank(newcomer, own + 1) else None

    def report(self) -> list[TenantLoad]:
        now = time.monotonic()
        return [
            TenantLoad(name, meter.in_flight, meter.spent_tokens, meter.used_tokens(now))
            for name, meter in self._meters.items()
            if meter.tenant.max_in_flight or meter.tenant.tokens_per_minute
        ]

    def hear(self, tenant: Tenant, load: TenantLoad, before: Mapping[str, TenantLoad] | None) -> None:
        """Takes a tenant's tokens from another router's report. `before` is that router's last report, if any."""
        if not tenant.tokens_per_minute:
            return
        now = time.monotonic()
        if before is None:  # One of the two has just started, and takes over what the other knows.
            (meter := self._meter(tenant)).spend(max(0.0, load.used_tokens - meter.used_tokens(now)), now)
        elif tokens := load.spent_tokens - (before[load.name].spent_tokens if load.name in before else 0):
            self._meter(tenant).spend(tokens, now)

    def set_peers(self, loads: Iterable[TenantLoad]) -> None:
        self._peers_in_flight.clear()
        for load in loads:
            self._peers_in_flight[load.name] += load.in_flight

    def _meter(self, tenant: Tenant) -> _Meter:
        meter = self._meters.get(tenant.name) or self._meters.setdefault(tenant.name, _Meter(tenant))
        meter.tenant = tenant
        return meter


def _rank(tenant: Tenant, in_flight: int) -> tuple[int, float]:
    return -tenant.priority, in_flight / tenant.weight
