"""Reads what engines say about themselves: their models and where they publish events."""

from dataclasses import replace

import msgspec

from warmpod_indexer.pods import MAX_RANKS, PodSpec, ServedModels
from warmpod_proto.runtime.addresses import Address, Endpoint

_ANY_HOST = ("*", "0.0.0.0", "::")


class _ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _ModelCards(msgspec.Struct):
    data: list[_ModelCard] | None


class _VllmSource(msgspec.Struct):
    endpoint: str
    publisher: str | None = "zmq"
    enable_kv_cache_events: bool = True
    replay_endpoint: str | None = None


class _SglangSource(msgspec.Struct):
    endpoint_host: str
    endpoint_port_base: int
    publisher: str = "zmq"
    dp_size: int = 1
    replay_endpoint_port_base: int | None = None


class _SglangInfo(msgspec.Struct):
    kv_events: _SglangSource | None = None


def served_models(body: bytes) -> ServedModels | None:
    """Reads `/v1/models`. None if it lists no base model, or is no model list."""
    try:
        models = msgspec.json.decode(body, type=_ModelCards).data or []
    except (ValueError, RecursionError):
        return None
    bases = [model for model in models if not model.parent]
    if not bases:
        return None
    return ServedModels(
        names=tuple(dict.fromkeys(model.id for model in bases)),
        root=bases[0].root,
        adapters={model.id: model.root for model in models if model.parent},
        max_model_len=bases[0].max_model_len,
    )


def with_vllm_sources(spec: PodSpec, body: bytes) -> PodSpec | None:
    """`spec` with the endpoints in vLLM's `/kv_event_sources`, or None if the engine binds none."""
    try:
        by_rank = msgspec.json.decode(body, type=dict[int, _VllmSource])
    except (ValueError, RecursionError):
        return None
    sources = [by_rank[rank] for rank in sorted(by_rank)[:MAX_RANKS]]
    sources = [source for source in sources if source.enable_kv_cache_events and source.publisher == "zmq"]
    if not sources or (events := _on_pod(spec, sources[0].endpoint)) is None:
        return None
    # Rank r is dialled on port + r, so ranks on ports that the OS picked are out of reach.
    ranks = 1
    while ranks < len(sources) and _on_pod(spec, sources[ranks].endpoint) == events.for_rank(ranks):
        ranks += 1
    return replace(spec, events=events, replay=_on_pod(spec, sources[0].replay_endpoint), ranks=ranks)


def with_sglang_sources(spec: PodSpec, body: bytes) -> PodSpec | None:
    """`spec` with the endpoints in SGLang's `/server_info`, or None if the engine binds none."""
    try:
        source = msgspec.json.decode(body, type=_SglangInfo).kv_events
    except (ValueError, RecursionError):
        return None
    if source is None or source.publisher != "zmq" or not 1 <= source.dp_size <= MAX_RANKS:
        return None
    host = source.endpoint_host.strip("[]")
    events = _on_pod(spec, f"tcp://{Address(host, source.endpoint_port_base)}")
    replay = _on_pod(spec, f"tcp://*:{source.replay_endpoint_port_base}")
    return replace(spec, events=events, replay=replay, ranks=source.dp_size) if events else None


def _on_pod(spec: PodSpec, reported: str | None) -> Endpoint | None:
    """The reported port on the pod's own host. None for another host, since the engine connects to that one."""
    try:
        address = Endpoint.parse(reported or "").address
    except ValueError:
        return None
    if address.port == 0 or address.host not in (*_ANY_HOST, spec.address.host):
        return None
    return Endpoint(Address(spec.address.host, address.port))
