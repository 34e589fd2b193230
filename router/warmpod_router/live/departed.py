"""Notices when a pod that has left the fleet stops listening, since the fleet no longer checks it.

Kubernetes lists a pod as terminating before its engine gets SIGTERM, so this is how most engines end.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod

_PROBE_SECONDS = 0.5


async def watch_departed(fleet: Fleet, awaited_pods: Callable[[], Iterable[Pod]]) -> None:
    while True:
        await asyncio.sleep(_PROBE_SECONDS)
        await asyncio.gather(*(_probe(pod) for pod in awaited_pods() if fleet.pods.get(pod.id) is not pod))


async def _probe(pod: Pod) -> None:
    address = pod.spec.address
    with contextlib.suppress(OSError):
        try:
            _, connection = await asyncio.wait_for(asyncio.open_connection(address.host, address.port), _PROBE_SECONDS)
            connection.close()
        except ConnectionRefusedError:
            pod.refusing = True
