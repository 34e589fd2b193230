"""SGLang."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from warmpod_indexer.engines.base import ANY_HOST, AdapterApi, Advice, Engine, EventConfig
from warmpod_indexer.engines.gauges import MetricNames, Quantity
from warmpod_indexer.engines.handshake import BodyChanges, Handshake, Split, TransferRules
from warmpod_indexer.engines.pages import decode, endpoint_or_none, printable_version
from warmpod_indexer.engines.sglang_rendering import RENDERING
from warmpod_indexer.pods import MAX_RANKS, Catalog, PodSpec, Role
from warmpod_indexer.tokens.request import InferenceRequest
from warmpod_indexer.tokens.rules import RenderingRules
from warmpod_proto.runtime.addresses import Address

_METRICS = MetricNames(
    b"sglang:",
    {
        b"num_running_reqs": Quantity.RUNNING,
        b"num_queue_reqs": Quantity.WAITING,
        b"token_usage": Quantity.KV_USAGE,
        b"max_total_num_tokens": Quantity.CACHE_TOKENS,
    },
    rank_label=b"dp_rank",
)
_MOST_COLONS = 4
# These take an adapter's name, and do not pass it on to the scheduler.
_ROUTES_WITHOUT_ADAPTERS = ("/v1/responses", "/v1/rerank", "/v1/classify", "/classify")
_GENERATION_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/generate")
_ROLES: dict[str | None, Role] = {"prefill": "prefill", "decode": "decode"}
_BOOTSTRAP_PORT = 8998


class _KvEvents(msgspec.Struct):
    endpoint_host: str
    endpoint_port_base: int
    publisher: str = "zmq"
    dp_size: int = 1
    replay_endpoint_port_base: int | None = None
    topic: str | None = None
    block_size: int | None = None


class _MemoryUsage(msgspec.Struct):
    token_capacity_swa: int | None = None


class _SchedulerState(msgspec.Struct):
    memory_usage: _MemoryUsage | None = None
    uses_mamba_radix_cache: bool | None = None


class _ServerInfo(msgspec.Struct):
    version: str | None = None
    disable_radix_cache: bool | None = None
    page_size: int | None = None
    dp_size: int | None = None
    max_req_input_len: int | None = None
    max_host_loras: int | None = None
    max_device_loras: int | None = None
    max_loaded_loras: int | None = None
    """This and the next are the older names of those two."""
    max_loras_per_batch: int | None = None
    enable_priority_scheduling: bool | None = None
    schedule_low_priority_values_first: bool | None = None
    uses_mamba_radix_cache: bool | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int | None = None
    internal_states: list[_SchedulerState] = []
    kv_events: _KvEvents | msgspec.UnsetType | None = msgspec.UNSET


@dataclass(frozen=True)
class Bootstrap(Handshake):
    """The legs meet in a room on the prefill pod's bootstrap server. That pod cuts its own output short."""

    at_once = True
    port: int
    ranks: int

    def prefill_changes(self, split: Split) -> BodyChanges:
        return {**self._changes(split, split.prefill_rank), "stream": False, "stream_options": msgspec.UNSET}

    def decode_changes(self, split: Split, prefill_answer: bytes) -> BodyChanges:
        return self._changes(split, split.decode_rank)

    def _changes(self, split: Split, rank: int | None) -> BodyChanges:
        # The engine gives a batch the rooms that follow this one. By default, a room's remainder picks the rank.
        room = int(split.id[:15], 16) // self.ranks * self.ranks + (split.prefill_rank or 0)
        return {
            "bootstrap_host": f"[{split.prefill_host}]" if ":" in split.prefill_host else split.prefill_host,
            "bootstrap_port": self.port,
            "bootstrap_room": room,
            "routed_dp_rank": msgspec.UNSET if rank is None else rank,
            "disagg_prefill_dp_rank": msgspec.UNSET if split.prefill_rank is None else split.prefill_rank,
        }


@dataclass(frozen=True, kw_only=True)
class Sglang(Engine):
    name = "sglang"
    owner = "sglang"
    own_routes = ("/generate", "/v1/tokenize", "/v1/detokenize")
    pages = ("/server_info",)
    # Its /health generates a token. Releases without /ready get a route that at least shows the server to be up.
    health_paths = ("/ready", "/v1/models")
    metrics = _METRICS
    event_delay_steps = 40
    priority_header = "x-override-priority"
    transfer_fields = (
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "bootstrap_pair_key",
        "disagg_prefill_dp_rank",
    )
    transfer_headers = tuple(f"x-override-{field.replace('_', '-')}" for field in transfer_fields)
    adapter_routes = AdapterApi(
        "/load_lora_adapter",
        "/unload_lora_adapter",
        "SGLang needs --enable-lora, --max-lora-rank, --lora-target-modules, "
        "and the key of the router's --engine-api-key-file as its --admin-api-key.",
    )
    advice = Advice(
        caching_on="Start the engine without --disable-radix-cache.",
        cached_tokens_on="Start the engine with --enable-cache-report.",
        load_on="Start the engine with --enable-metrics.",
        upgrade="Upgrade to SGLang 0.5.22 or later.",
        salt_on="Upgrade to SGLang 1.0.1 or later.",
        hit_rule="On a sliding-window or Mamba model, upgrade to SGLang 1.0.1, which says that it is one.",
        bind_rule="An endpoint with `*` or 0.0.0.0 binds, and any other connects.",
        transfer_on="Start each engine with --disaggregation-mode prefill or decode, as its role is.",
        transfer_path="Let the decode pods reach the prefill pods' --disaggregation-bootstrap-port (8998) and transfer "
        "ports, and give both the same --disaggregation-transfer-backend.",
    )

    priority_sign: int = 0
    """1 if higher priorities go first, -1 if lower ones do, and 0 without priority scheduling."""
    bootstrap_port: int | None = None

    @property
    def rendering(self) -> RenderingRules:
        return RENDERING

    @classmethod
    def serves(cls, pages: Mapping[str, bytes]) -> bool:
        return super().serves(pages) or b'"kv_events"' in pages.get("/server_info", b"")

    def read(self, path: str, page: bytes) -> Self:
        info = decode(page, _ServerInfo)
        per_batch = info.max_device_loras or info.max_loras_per_batch
        source = info.kv_events if isinstance(info.kv_events, _KvEvents) and info.kv_events.publisher == "zmq" else None
        return replace(
            self,
            version=printable_version(info.version),
            prefix_caching=None if info.disable_radix_cache is None else not info.disable_radix_cache,
            block_size=(source.block_size if source else None) or info.page_size,
            # It refuses a prompt of exactly this length too.
            max_prompt_tokens=info.max_req_input_len and info.max_req_input_len - 1,
            adapter_seats=info.max_host_loras or info.max_loaded_loras or per_batch,
            ranks=source.dp_size if source else info.dp_size,
            publishes=None if info.kv_events is msgspec.UNSET else source is not None,
            events=_event_config(source) if source and 1 <= source.dp_size <= MAX_RANKS else None,
            role=_ROLES.get(info.disaggregation_mode),
            bootstrap_port=info.disaggregation_bootstrap_port,
            unannounced_state=_unannounced_state(info),
            priority_sign=bool(info.enable_priority_scheduling)
            * (-1 if info.schedule_low_priority_values_first else 1),
        )

    def is_tree_tier(self, medium: str) -> bool:
        return True

    def adapter_model(self, base: str, adapter: str) -> str:
        """The base model would answer to the bare name."""
        return f"{base}:{adapter}"

    def priority_value(self, priority: int, route: str) -> int | None:
        return self.priority_sign * priority if self.priority_sign and route in _GENERATION_ROUTES else None

    def applies_adapters(self, route: str) -> bool:
        return route not in _ROUTES_WITHOUT_ADAPTERS

    @classmethod
    def selected_adapter(cls, model: str, fields: Mapping[str, object], catalog: Catalog) -> str | None:
        """By the field `lora_path`, or by the model `BASE:ADAPTER`, in which both names may have colons too."""
        readings = [(model, fields.get("lora_path"))]
        if model not in catalog:
            parts = model.split(":", _MOST_COLONS)
            readings = [(":".join(parts[:cut]), ":".join(parts[cut:])) for cut in range(1, len(parts))]
        for base, adapter in readings:
            served = catalog.get(adapter) if isinstance(adapter, str) else None
            if served and base in served.names and adapter in served.adapters:
                return str(adapter)
        return None

    @classmethod
    def can_split(cls, request: InferenceRequest) -> bool:
        """Only the prefill pod has the prompt's log probabilities."""
        asked = request.fields.get
        of_completion = asked("echo") and asked("logprobs") is not None
        return not (of_completion or (asked("return_logprob") and asked("logprob_start_len") not in (None, -1)))

    def transfer_rules(self, spec: PodSpec) -> TransferRules | None:
        if self.role is None:
            return None
        return TransferRules(self.name, (*_GENERATION_ROUTES, "/v1/messages"), is_required=True)

    def handshake(self, spec: PodSpec) -> Handshake:
        return Bootstrap(spec.bootstrap_port or self.bootstrap_port or _BOOTSTRAP_PORT, self.ranks or spec.ranks)

    def _honours_salt(self, route: str) -> bool | None:
        if route == "/v1/messages":
            return self.at_least(1, 0, 1)
        return route in _GENERATION_ROUTES

    def _event_options(self) -> dict[str, object]:
        return {}


def _event_config(source: _KvEvents) -> EventConfig:
    host = source.endpoint_host.strip("[]")
    endpoint = endpoint_or_none(f"tcp://{Address(host, source.endpoint_port_base)}")
    replay = endpoint_or_none(f"tcp://*:{source.replay_endpoint_port_base}")
    return EventConfig(endpoint, replay, host in ANY_HOST or "::" in host, source.topic, source.dp_size)


def _unannounced_state(info: _ServerInfo) -> str | None:
    """Its events list only the pages of full attention, while a hybrid model's hit needs more."""
    states = info.internal_states
    if info.uses_mamba_radix_cache or any(state.uses_mamba_radix_cache for state in states):
        return "a Mamba state"
    if any(state.memory_usage and state.memory_usage.token_capacity_swa for state in states):
        return "the pages of a sliding window"
    return None
