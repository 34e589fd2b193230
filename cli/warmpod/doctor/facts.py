"""What an engine says about itself. Older engines say little, so every fact may be missing."""

import asyncio
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from warmpod_indexer.fleet.calls import EngineError, Reply
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_proto.runtime.addresses import Endpoint

_PAGES = ("/v1/models", "/metrics", "/kv_event_sources", "/server_info", "/version")
_CONNECT_SECONDS = 3.0


class Engine(StrEnum):
    """By `owned_by` in /v1/models. Any other engine gets vLLM's flags for advice."""

    VLLM = "vllm"
    SGLANG = "sglang"
    WORKER = "warmpod"


@dataclass
class EngineFacts:
    engine: Engine = Engine.VLLM
    version: str | None = None
    prefix_caching: bool | None = None
    block_size: int | None = None
    ranks: int | None = None
    publishes: bool | None = None
    events: Endpoint | None = None
    """Rank 0's, as the engine writes it."""
    binds: bool = False
    replay: Endpoint | None = None
    topic: str | None = None


async def read_facts(fleet: Fleet, pod: Pod) -> EngineFacts:
    models, metrics, sources, info, version = await asyncio.gather(*(_get(fleet, pod, path) for path in _PAGES))
    owner = _at(models.json(), "data", 0, "owned_by")
    facts = EngineFacts(Engine(owner) if owner in tuple(Engine) else Engine.VLLM, ranks=len(pod.load) or None)
    if isinstance(number := _at(version.json(), "version") or _at(info.json(), "version"), str):
        facts.version = number[:40]
    if config := re.search(rb"^vllm:cache_config_info\{.*", metrics.body, re.MULTILINE):
        caching = re.search(rb'[{,]enable_prefix_caching="(True|False)"', config[0])
        size = re.search(rb'[{,]block_size="(\d{1,6})"', config[0])
        facts.prefix_caching, facts.block_size = caching and caching[1] == b"True", size and int(size[1])
    if isinstance(by_rank := sources.json(), dict):
        _read_vllm(facts, by_rank)
    elif facts.engine is Engine.SGLANG and isinstance(server := info.json(), dict):
        _read_sglang(facts, server)
    if facts.events and not facts.binds and facts.events.address.host == pod.spec.address.host:
        # An engine that was given `*:0` reports its own address and the port that it bound. Any other connects there.
        facts.binds = facts.events == pod.spec.events and await listens(facts.events)
    return facts


async def listens(endpoint: Endpoint) -> bool:
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(endpoint.address.host, endpoint.address.port)
    except (OSError, UnicodeError):
        return False
    writer.close()
    return True


def _read_vllm(facts: EngineFacts, by_rank: dict[str, Any]) -> None:
    source = next(iter(by_rank.values()), None)
    facts.publishes = bool(_at(source, "enable_kv_cache_events")) and _at(source, "publisher") == "zmq"
    if facts.publishes:
        written, topic = str(_at(source, "endpoint")), _at(source, "topic")
        facts.events, facts.replay = _endpoint(written), _endpoint(_at(source, "replay_endpoint"))
        facts.binds = "*" in written or "::" in written
        facts.ranks, facts.topic = max(len(by_rank), facts.ranks or 1), topic if isinstance(topic, str) else None


def _read_sglang(facts: EngineFacts, server: dict[str, Any]) -> None:
    if isinstance(off := server.get("disable_radix_cache"), bool):
        facts.prefix_caching = not off
    if "kv_events" not in server:
        return
    source = server["kv_events"]
    facts.publishes = _at(source, "publisher") == "zmq"
    if facts.publishes:
        host = str(source.get("endpoint_host"))
        facts.events = _endpoint(f"tcp://{host}:{source.get('endpoint_port_base')}")
        facts.replay = _endpoint(f"tcp://*:{source.get('replay_endpoint_port_base')}")
        facts.binds = host in ("*", "0.0.0.0") or "::" in host
        facts.topic = source["topic"] if isinstance(source.get("topic"), str) else None
        facts.ranks = source["dp_size"] if type(source.get("dp_size")) is int else facts.ranks
        facts.block_size = source["block_size"] if type(source.get("block_size")) is int else None


async def _get(fleet: Fleet, pod: Pod, path: str) -> Reply:
    try:
        reply = await fleet.call(pod, "GET", path)
        if reply.status == 307:
            reply = await fleet.call(pod, "GET", f"{path}/")
    except EngineError:
        return Reply(0, b"")
    return reply if reply.status == 200 else Reply(reply.status, b"")


def _endpoint(text: object) -> Endpoint | None:
    try:
        return Endpoint.parse(str(text))
    except ValueError:
        return None


def _at(value: Any, *path: str | int) -> Any:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value
