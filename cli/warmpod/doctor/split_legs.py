"""Sends a probe whole, or as a split request by the engine's handshake."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from warmpod_indexer.engines.handshake import BodyChanges, Split
from warmpod_indexer.fleet.calls import Reply
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod

_ANSWER_SECONDS = 60.0


class LegReplies(NamedTuple):
    prefill: Reply
    decode: Reply | None
    """None if the prefill pod gave it nothing to fetch."""


def partners(fleet: Fleet, prefill: Pod) -> list[Pod]:
    """The pods that a router would pair with a prefill pod."""
    own = prefill.engine.transfer_rules(prefill.spec)
    pods = [
        pod for pod in fleet.serving(prefill.models.names[0] if prefill.models else "") if pod.spec.role != "prefill"
    ]
    return [
        pod
        for pod in pods
        if own
        and (rules := pod.engine.transfer_rules(pod.spec))
        and rules.engine == own.engine
        and rules.connector in (None, own.connector)
    ]


async def send_probe(fleet: Fleet, pod: Pod, path: str, body: Mapping[str, object], rank: int | None = None) -> Reply:
    """A prefill pod that serves nothing whole gets it as a prefill leg. Raises `EngineError`."""
    if pod.engine.role == "prefill" and (others := partners(fleet, pod)):
        return (await send_legs(fleet, pod, others[0], path, body, rank)).prefill
    return await fleet.call(pod, "POST", path, body, _ANSWER_SECONDS, _pinned(rank))


async def send_legs(
    fleet: Fleet, prefill: Pod, decode: Pod, path: str, body: Mapping[str, object], rank: int | None = None
) -> LegReplies:
    """`rank` is the prefill pod's. Raises `EngineError`."""
    split = Split(path, secrets.token_hex(16), prefill.spec.address.host, rank, None)
    handshake = prefill.engine.handshake(prefill.spec)
    assert handshake is not None

    async def send(pod: Pod, changes: BodyChanges) -> Reply:
        fields = {name: value for name, value in {**body, **changes}.items() if value is not msgspec.UNSET}
        headers = {"X-Request-Id": split.id, **_pinned(rank if pod is prefill else None)}
        return await fleet.call(pod, "POST", path, fields, _ANSWER_SECONDS, headers)

    if not handshake.at_once:
        first = await send(prefill, handshake.prefill_changes(split))
        changes = handshake.decode_changes(split, first.body) if first.status == 200 else None
        return LegReplies(first, None if changes is None else await send(decode, changes))
    decoding = asyncio.create_task(send(decode, handshake.decode_changes(split, b"") or {}))
    try:
        first = await send(prefill, handshake.prefill_changes(split))
        return LegReplies(first, await decoding if first.status == 200 else None)
    finally:
        decoding.cancel()
        await asyncio.gather(decoding, return_exceptions=True)


def _pinned(rank: int | None) -> dict[str, str]:
    return {} if rank is None else {"X-data-parallel-rank": str(rank)}
