"""Router replicas tell each other their load through a Redis channel. No request ever waits for it."""

import asyncio
import secrets
import time
from collections.abc import Callable

import msgspec
from prometheus_client import CollectorRegistry, Gauge

from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_proto.runtime.redis_client import RedisSettings, connect, describe_error, redis_errors
from warmpod_router.live.driver import Driver
from warmpod_router.scheduling.messages import PeersReported, SharedLoad
from warmpod_router.tenants.file import Tenant
from warmpod_router.tenants.limits import TenantLimiter, TenantLoad

log = ThrottledLog(__name__)

_FORMAT = "v1"
_TICK_SECONDS = 0.05
_HEARTBEAT_SECONDS = 0.5
_FORGET_SECONDS = 2.0
_RETRY_SECONDS = 0.5
_MAX_PEERS = 1024


class _LoadReport(msgspec.Struct, array_like=True):
    router: str
    loads: list[SharedLoad]
    tenants: list[TenantLoad] = []


_decode_report = msgspec.msgpack.Decoder(_LoadReport).decode


class PeerRouters:
    def __init__(
        self,
        settings: RedisSettings,
        driver: Driver,
        limiter: TenantLimiter,
        tenant_named: Callable[[str], Tenant],
        registry: CollectorRegistry,
    ) -> None:
        self._redis = connect(settings)
        self._driver, self._limiter, self._tenant_named = driver, limiter, tenant_named
        self._channel = settings.redis_key("load", _FORMAT)
        self._name = secrets.token_hex(8)
        self._peers: dict[str, tuple[float, _LoadReport]] = {}
        self._news = False
        known = Gauge("warmpod_router_peers", "Other routers whose load is known.", registry=registry)
        known.set_function(lambda: len(self._peers))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._tell())
                group.create_task(self._listen())
                group.create_task(self._apply())
        finally:
            await self._redis.aclose()

    async def _tell(self) -> None:
        told, told_at = None, 0.0
        while True:
            now = time.monotonic()
            report = _LoadReport(self._name, self._driver.scheduler.ledger.shared_load(now), self._limiter.report())
            if report != told or now - told_at >= _HEARTBEAT_SECONDS:
                try:
                    await self._redis.publish(self._channel, msgspec.msgpack.encode(report))
                except redis_errors() as error:
                    await _report_outage(error)
                else:
                    told, told_at = report, now
            await asyncio.sleep(_TICK_SECONDS)

    async def _listen(self) -> None:
        while True:
            try:
                async with self._redis.pubsub() as channel:
                    await channel.subscribe(self._channel)
                    # Our own heartbeats come back, so silence means that the connection is dead.
                    while message := await channel.get_message(timeout=_FORGET_SECONDS):
                        if message["type"] == "message":
                            self._hear(message["data"])
            except redis_errors() as error:
                await _report_outage(error)

    def _hear(self, data: bytes) -> None:
        try:
            report = _decode_report(data)
        except (ValueError, RecursionError):
            log.warning("ignoring a message on the Redis channel %s that is no load report", self._channel)
            return
        if report.router != self._name and (report.router in self._peers or len(self._peers) < _MAX_PEERS):
            known = self._peers.get(report.router)
            before = {load.name: load for load in known[1].tenants} if known else None
            for load in report.tenants:
                self._limiter.hear(self._tenant_named(load.name), load, before)
            self._peers[report.router], self._news = (time.monotonic(), report), True

    async def _apply(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            living = {name: (at, report) for name, (at, report) in self._peers.items() if now - at < _FORGET_SECONDS}
            if self._news or len(living) < len(self._peers):
                self._peers, self._news = living, False
                ages = [now - at for at, report in living.values() if report.loads]
                merged = [load for _, report in living.values() for load in report.loads]
                self._limiter.set_peers(load for _, report in living.values() for load in report.tenants)
                self._driver.send(PeersReported(merged, sum(ages) / max(1, len(ages))))


async def _report_outage(error: BaseException) -> None:
    log.warning("cannot share load through Redis, and routing goes on without: %s", describe_error(error))
    await asyncio.sleep(_RETRY_SECONDS)
