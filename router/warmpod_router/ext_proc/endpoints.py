"""Gateways know a pod as `ip:port`, while a configured pod may have a host name."""

import asyncio
import contextlib
import ipaddress
import socket

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)

_LOOKUP_SECONDS = 5.0


class Endpoints:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._by_pod: dict[str, str] = {}
        self._named: set[Pod] = set()
        fleet.subscribe(self._on_change)

    def of(self, pod: str) -> str | None:
        return self._by_pod.get(pod)

    def pods_within(self, subset: frozenset[str] | None) -> frozenset[str] | None:
        """The pods that the gateway can and may reach. None if that is all of them."""
        pods = self._fleet.pods
        if subset is None:
            return None if len(self._by_pod) == len(pods) else frozenset(self._by_pod)
        return frozenset(
            pod for pod, at in self._by_pod.items() if at in subset or pods[pod].spec.address.host in subset
        )

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOKUP_SECONDS)
            await self.look_up()

    async def look_up(self) -> None:
        await asyncio.gather(*map(self._look_up, self._named))

    async def _look_up(self, pod: Pod) -> None:
        host, port = pod.spec.address.host, pod.spec.address.port
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            log.warning("cannot look up pod %s for the gateway: %s", pod.id, error)
            return
        if pod in self._named:
            # IPv4 first: `localhost` is also ::1, where few engines listen.
            *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            self._by_pod[pod.id] = str(Address(str(address[0]), port))

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is Change.ADDED:
            try:
                self._by_pod[pod.id] = _with_ip(pod.spec.address)
            except ValueError:
                self._named.add(pod)
        elif change is Change.REMOVED:
            self._by_pod.pop(pod.id, None)
            self._named.discard(pod)


def canonical(endpoint: str) -> str:
    """One spelling for each IPv6 address."""
    with contextlib.suppress(ValueError):
        if "[" in endpoint:
            return _with_ip(Address.parse(endpoint.strip()))
    return endpoint.strip()


def _with_ip(address: Address) -> str:
    return str(Address(str(ipaddress.ip_address(address.host)), address.port))
