"""Keeps a `background` response on the ledger: its pod answers at once, and goes on generating."""

import asyncio
import time
from urllib.parse import quote

from warmpod_indexer.fleet.calls import EngineError
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_router.protocol.routes import RESPONSES
from warmpod_router.protocol.usage import read_response, read_usage
from warmpod_router.scheduling.messages import Usage

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.25, 5.0
_LONGEST_RUN_SECONDS = 3600.0


async def wait_for_response(fleet: Fleet, pod: Pod, response_id: str) -> Usage | None:
    """Polls until the response has ended, or can no longer be asked about."""
    started = time.monotonic()
    while (elapsed := time.monotonic() - started) < _LONGEST_RUN_SECONDS:
        await asyncio.sleep(min(_FIRST_POLL_SECONDS + elapsed / 10, _LONGEST_POLL_SECONDS))
        if not pod.healthy:
            break
        try:
            reply = await fleet.call(pod, "GET", f"{RESPONSES}/{quote(response_id, safe='')}")
        except EngineError:
            continue
        if reply.status != 200 or not read_response(reply.body).is_running:
            return read_usage(reply.body)
    return None
