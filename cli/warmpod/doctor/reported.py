"""Completes what an engine reports of its event settings."""

import asyncio
from dataclasses import replace

from warmpod_indexer.engines import Engine
from warmpod_indexer.fleet.pod import Pod
from warmpod_proto.runtime.addresses import Endpoint

_CONNECT_SECONDS = 3.0


async def completed_engine(pod: Pod) -> Engine:
    """The pod's engine, with the ranks that its metrics show, and with `binds` where its report leaves that open."""
    engine, events = pod.engine, pod.engine.events
    # An engine that reports its own address may have bound it, or may connect there.
    if events and events.endpoint and not events.binds and events.endpoint == pod.spec.events:
        events = replace(events, binds=await listens(events.endpoint))
    return replace(engine, events=events, ranks=max(engine.ranks or 0, len(pod.load)) or None)


async def listens(endpoint: Endpoint) -> bool:
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(endpoint.address.host, endpoint.address.port)
    except (OSError, UnicodeError):
        return False
    writer.close()
    return True
