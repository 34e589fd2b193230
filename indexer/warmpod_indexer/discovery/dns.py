"""Pods behind one DNS name: a headless Service, or the replicas of a Compose service."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace

from warmpod_indexer.pods import PodSpec
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__, interval=60.0)

# A Service with no ready pod has no records. Every other failure says nothing about the pods.
_NO_RECORDS = (socket.EAI_NONAME, socket.EAI_NODATA)


async def follow_name(name: PodSpec, interval: float, on_change: Callable[[Sequence[PodSpec]], None]) -> None:
    known: list[str] | None = None
    while True:
        try:
            addresses = await _look_up(name.address.host)
        except (OSError, UnicodeError) as error:
            log.warning("Cannot look up %s, keeping its last known pods: %s", name.address.host, error)
        else:
            if addresses != known:
                known = addresses
                on_change([_at(name, address) for address in addresses])
        await asyncio.sleep(interval)


async def _look_up(host: str) -> list[str]:
    try:
        records = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno not in _NO_RECORDS:
            raise
        log.warning("The name %s has no addresses", host)
        return []
    # A dual-stack pod has a record in each family, and must count once.
    ipv4 = [record for record in records if record[0] == socket.AF_INET]
    return sorted({str(record[4][0]) for record in ipv4 or records})


def _at(name: PodSpec, ip: str) -> PodSpec:
    def moved(endpoint: Endpoint | None) -> Endpoint | None:
        return endpoint and Endpoint(Address(ip, endpoint.address.port))

    return replace(name, address=Address(ip, name.address.port), events=moved(name.events), replay=moved(name.replay))
