"""vLLM."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import msgspec

from warmpod_indexer.engines.base import AdapterApi, Advice, Engine, EventConfig
from warmpod_indexer.engines.gauges import MetricNames, Quantity, label, label_count
from warmpod_indexer.engines.handshake import BodyChanges, Handshake, Split, TransferRules
from warmpod_indexer.engines.pages import decode, endpoint_or_none, printable_version
from warmpod_indexer.pods import MAX_RANKS, PodSpec
from warmpod_indexer.tokens.conversation import template_input
from warmpod_indexer.tokens.messages_api import messages_as_chat
from warmpod_indexer.tokens.request import Api, InferenceRequest
from warmpod_indexer.tokens.responses_api import responses_as_chat
from warmpod_indexer.tokens.rules import Converter, RenderingRules
from warmpod_proto.runtime.addresses import Address

_METRICS = MetricNames(
    b"vllm:",
    {
        b"num_requests_running": Quantity.RUNNING,
        b"num_requests_waiting": Quantity.WAITING,
        b"kv_cache_usage_perc": Quantity.KV_USAGE,
        b"gpu_cache_usage_perc": Quantity.KV_USAGE,
        b"cache_config_info": Quantity.CACHE_CONFIG,
        b"lora_requests_info": Quantity.ADAPTERS,
        b"engine_sleep_state": Quantity.SLEEP_STATE,
    },
    rank_label=b"engine",
    # With external or hybrid data parallelism, each pod has some of the ranks, and they keep their global numbers.
    global_ranks=True,
)
_LONGEST_LINE = 16_384
_GENERATION_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_ROUTES_WITH_PRIORITY = (*_GENERATION_ROUTES, "/v1/embeddings")
_PARAMS = "kv_transfer_params"
_ONE_TOKEN: dict[str, BodyChanges] = {
    "/v1/chat/completions": {"max_tokens": 1, "max_completion_tokens": 1},
    "/v1/completions": {"max_tokens": 1},
    "/v1/responses": {"max_output_tokens": 1, "store": False},
    "/v1/messages": {"max_tokens": 1},
}
# Options that rule out a split, each with the values, beside null, that ask for nothing.
_WHOLE_ONLY: dict[str, tuple[object, ...]] = {
    # The decode pod pulls once for each sequence, and the first pull frees the blocks.
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    # The decode pod does not compute the prompt, and so has no probabilities for it.
    "echo": (False,),
    "prompt_logprobs": (),
    # A prompt may be cut to what the output leaves, which differs between the legs.
    "truncate_prompt_tokens": (),
    "truncation": ("disabled",),
    # Only the decode pod has the earlier turns, and a background response would hide a failed transfer.
    "previous_response_id": (),
    "background": (False,),
    # Embeddings may be a list of prompts.
    "prompt_embeds": (),
}


def _rules(
    messages: Converter, responses: Converter, *, strips_billing_header: bool = True, skips_trial: bool = False
) -> RenderingRules:
    return RenderingRules(
        converters={Api.MESSAGES: messages, Api.RESPONSES: responses},
        template_input=partial(template_input, strips_billing_header=strips_billing_header),
        render_route_differs=lambda request: skips_trial and _disables_thinking(request),
        render_flag="--enable-scale-out (vLLM 0.30 or later)",
    )


def _disables_thinking(request: InferenceRequest) -> bool:
    """Up to 0.34, the render route then takes the effort `none` without trying whether the template knows it."""
    thinking = request.fields.get("thinking")
    return isinstance(thinking, dict) and thinking.get("type") in ("disabled", "between_tools")


_MESSAGES_0_34 = partial(messages_as_chat, references_share_message=True, thinking_off=("disabled", "between_tools"))
_MESSAGES_0_24 = partial(messages_as_chat, always_merges_system=True, thinking_off=())
_RESPONSES_0_27 = partial(responses_as_chat, unknown_tools=("custom",))
_RESPONSES_0_24 = partial(responses_as_chat, unknown_tools=("custom", "function", "namespace"))
# By the first release that each holds for. The oldest also stands for the releases before it.
_RULES = {
    (0, 35): _rules(_MESSAGES_0_34, partial(responses_as_chat, unknown_tools=("tool_search",))),
    (0, 34): _rules(_MESSAGES_0_34, responses_as_chat, skips_trial=True),
    (0, 32): _rules(messages_as_chat, responses_as_chat, skips_trial=True),
    (0, 31): _rules(messages_as_chat, _RESPONSES_0_27, strips_billing_header=False, skips_trial=True),
    (0, 27): _rules(_MESSAGES_0_24, _RESPONSES_0_27, strips_billing_header=False),
    (0, 24): _rules(_MESSAGES_0_24, _RESPONSES_0_24, strips_billing_header=False),
}


class _VersionPage(msgspec.Struct):
    version: str


class _EventSource(msgspec.Struct):
    endpoint: str
    publisher: str | None = "zmq"
    enable_kv_cache_events: bool = True
    replay_endpoint: str | None = None
    topic: str | None = None


class _BootstrapEntry(msgspec.Struct):
    engine_id: str


class _PrefillAnswer(msgspec.Struct):
    kv_transfer_params: dict[str, msgspec.Raw]


_decode_prefill_answer = msgspec.json.Decoder(_PrefillAnswer).decode


def _prefill_leg(route: str, **params: object) -> BodyChanges:
    params = {"do_remote_decode": True, "do_remote_prefill": False, **params}
    dropped = {"stream_options": msgspec.UNSET, "min_tokens": msgspec.UNSET}
    return {**_ONE_TOKEN[route], **dropped, "stream": False, _PARAMS: params}


class Nixl(Handshake):
    """The prefill pod's answer says where its blocks are. In push mode, the legs must also have one request id."""

    at_once = False

    def prefill_changes(self, split: Split) -> BodyChanges:
        return _prefill_leg(split.route)

    def decode_changes(self, split: Split, prefill_answer: bytes) -> BodyChanges | None:
        try:
            params = _decode_prefill_answer(prefill_answer).kv_transfer_params
        except (ValueError, RecursionError):
            return None
        return {_PARAMS: params} if bytes(params.get("do_remote_prefill", b"")) == b"true" else None


@dataclass(frozen=True)
class Mooncake(Handshake):
    """The router names the transfer, and tells the decode pod which engine to ask the bootstrap server for."""

    at_once = True
    port: int
    engine_ids: list[str]
    """By rank within the pod."""

    def prefill_changes(self, split: Split) -> BodyChanges:
        return _prefill_leg(split.route, transfer_id=split.id)

    def decode_changes(self, split: Split, prefill_answer: bytes) -> BodyChanges | None:
        if (rank := split.prefill_rank or 0) >= len(self.engine_ids):
            return None
        params = {"do_remote_prefill": True, "do_remote_decode": False, "transfer_id": split.id}
        address = f"http://{Address(split.prefill_host, self.port)}"
        return {_PARAMS: params | {"remote_bootstrap_addr": address, "remote_engine_id": self.engine_ids[rank]}}


@dataclass(frozen=True, kw_only=True)
class Vllm(Engine):
    name = "vllm"
    priority_header = "x-vllm-priority"
    own_routes = ("/version",)
    owner = "vllm"
    pages: ClassVar[tuple[str, ...]] = ("/version", "/kv_event_sources", "/metrics")
    metrics = _METRICS
    transfer_fields = (_PARAMS, "ec_transfer_params")
    # With the mode `full`, it announces cached blocks again with no second removal, so an index would list them for
    # ever. Transfer parameters in this field reach the connector unchecked, and are never the object that it expects.
    stripped_options: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "vllm_xargs": ("kv_cache_report_mode", *transfer_fields)
    }
    bootstrap_path = "/query"
    adapter_routes = AdapterApi(
        "/v1/load_lora_adapter",
        "/v1/unload_lora_adapter",
        "vLLM needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.",
    )
    failed_transfers_metric = "vllm:nixl_num_failed_transfers_total"
    advice = Advice(
        caching_on="Start the engine with --enable-prefix-caching, not --no-enable-prefix-caching.",
        cached_tokens_on="Start the engine with --enable-prompt-tokens-details.",
        load_on="Start the engine without --disable-log-stats.",
        upgrade="Upgrade to vLLM 0.19 or later.",
        salt_on="Upgrade to vLLM 0.27.1 or later.",
        transfer_on="""Start both with --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": ROLE}', """
        'where ROLE is "kv_producer" for prefill and "kv_consumer" for decode. '
        "With MooncakeConnector, give the prefill pod bootstrap-port=8998.",
        transfer_path="Set VLLM_NIXL_SIDE_CHANNEL_HOST to each pod's IP, and let the pods reach each other's "
        "VLLM_NIXL_SIDE_CHANNEL_PORT (5600) and UCX ports. Both need the same model, dtype and vLLM version.",
    )

    has_nixl: bool = False
    engine_ids: tuple[tuple[int, str], ...] = ()
    """Each rank's global number and id, from Mooncake's bootstrap server."""

    @property
    def rendering(self) -> RenderingRules:
        if self.at_least(0) is None:
            return _RULES[0, 32]
        return _RULES[next(filter(lambda release: self.at_least(*release), _RULES), min(_RULES))]

    @classmethod
    def serves(cls, pages: Mapping[str, bytes]) -> bool:
        return super().serves(pages) or b'"endpoint"' in pages.get("/kv_event_sources", b"")

    def read(self, path: str, page: bytes) -> Self:
        if path == "/version":
            return replace(self, version=printable_version(decode(page, _VersionPage).version))
        if path == "/kv_event_sources":
            return self._read_sources(decode(page, dict[int, _EventSource]))
        if path == self.bootstrap_path:
            entries = sorted(decode(page, dict[int, _BootstrapEntry]).items())[:MAX_RANKS]
            return replace(self, engine_ids=tuple((rank, entry.engine_id[:256]) for rank, entry in entries))
        start = page.index(b"\nvllm:cache_config_info{") + 1
        labels = page[start : start + _LONGEST_LINE].partition(b"\n")[0]
        caching = {"True": True, "False": False}.get(label(labels, b"enable_prefix_caching"))
        block_size = label_count(labels, b"block_size") or None
        return replace(self, prefix_caching=caching, block_size=block_size, has_nixl=b"\nvllm:nixl_" in page)

    def _read_sources(self, by_rank: dict[int, _EventSource]) -> Self:
        sources = [by_rank[rank] for rank in sorted(by_rank)[:MAX_RANKS]]
        if not sources or not sources[0].enable_kv_cache_events or sources[0].publisher != "zmq":
            return replace(self, publishes=False, events=None, ranks=None)
        first, (endpoint, *others) = sources[0], (endpoint_or_none(source.endpoint) for source in sources)
        # Rank r is dialled on port + r, so ranks on ports that the OS picked are out of reach.
        ranks = 1
        while endpoint and ranks < len(sources) and others[ranks - 1] == endpoint.for_rank(ranks):
            ranks += 1
        binds = "*" in first.endpoint or "::" in first.endpoint
        events = EventConfig(endpoint, endpoint_or_none(first.replay_endpoint), binds, first.topic, ranks)
        return replace(self, publishes=True, events=events, ranks=len(sources))

    def is_tree_tier(self, medium: str) -> bool:
        """Its connectors' tiers never are, whatever a connector calls them."""
        return False

    def adapter_model(self, base: str, adapter: str) -> str:
        return adapter

    def priority_value(self, priority: int, route: str) -> int | None:
        """Lower goes first. It does not tell its --scheduling-policy, and since 0.10 ignores a priority without one."""
        return -priority if route in _ROUTES_WITH_PRIORITY and self.at_least(0, 10) else None

    @classmethod
    def can_split(cls, request: InferenceRequest) -> bool:
        fields = request.fields
        if any(
            fields[name] is not None and fields[name] not in _WHOLE_ONLY[name] for name in fields.keys() & _WHOLE_ONLY
        ):
            return False
        if request.api is Api.RESPONSES and isinstance(tools := fields.get("tools"), list):
            # After a tool that it runs itself, the engine generates again, with the same parameters.
            return all(
                isinstance(tool, dict) and tool.get("type") in ("function", "custom", "namespace") for tool in tools
            )
        # The prefill pod's answer has the parameters of only the first prompt.
        return len(request.prompts) <= 1

    def transfer_rules(self, spec: PodSpec) -> TransferRules | None:
        """A pod without a role takes part only if it shows a connector. Without one, it would compute all again."""
        if (spec.role == "both" and not self.has_nixl) or (spec.role == "prefill" and not self.handshake(spec)):
            return None
        # Mooncake's parameters fail an assertion in NIXL's scheduler, which ends the engine.
        if spec.role == "prefill":
            connector: str | None = "nixl" if spec.bootstrap_port is None else "mooncake"
        else:
            connector = "nixl" if self.has_nixl else None
        routes = tuple(_ONE_TOKEN)[: 2 if self.at_least(0, 19) is False else None]
        return TransferRules(self.name, routes, connector=connector)

    def handshake(self, spec: PodSpec) -> Handshake | None:
        if spec.bootstrap_port is None:
            return Nixl()
        engine_ids = [name for rank, name in self.engine_ids if rank >= spec.first_rank]
        return Mooncake(spec.bootstrap_port, engine_ids) if engine_ids else None

    def _honours_salt(self, route: str) -> bool | None:
        if route in _GENERATION_ROUTES:
            return True
        if route == "/v1/messages":
            return self.at_least(0, 27, 1)
        # For the rest, earlier releases were not looked at.
        if route in ("/v1/chat/completions/batch", "/generative_scoring", "/inference/v1/generate"):
            return self.at_least(0, 32) or None
        return self.at_least(0, 25) or None
