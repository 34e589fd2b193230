"""What warmpod asks of an engine, with the answers for an OpenAI-compatible server that it does not know."""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from warmpod_indexer.engines.gauges import MetricNames
from warmpod_indexer.engines.handshake import Handshake, TransferRules
from warmpod_indexer.engines.slots import SlotLayout
from warmpod_indexer.pods import Catalog, EngineLoad, PodSpec, Role
from warmpod_indexer.tokens.request import InferenceRequest
from warmpod_indexer.tokens.rules import DEFAULT_RULES, RenderingRules
from warmpod_proto.runtime.addresses import Address, Endpoint

ANY_HOST = ("*", "0.0.0.0", "::")
# A publisher that has not said what it is may be known only from its events. SGLang gives its tiers these names.
_TREE_TIERS = ("cpu_pinned", "disk", "external")
_ROUTES_WITHOUT_KV_CACHE = ("/tokenize", "/detokenize", "/v1/messages/count_tokens", "/v1/audio/", "/v1/images/")


@dataclass(frozen=True, slots=True)
class EventConfig:
    """Where an engine says that its first rank publishes. Endpoints are as the engine writes them."""

    endpoint: Endpoint | None
    replay: Endpoint | None = None
    binds: bool = False
    """False if it connects, or if its report does not tell."""
    topic: str | None = None
    ranks: int = 1
    """How many ranks publish on consecutive ports."""


class AdapterApi(NamedTuple):
    """Both take `lora_name`, and the first also `lora_path`."""

    load: str
    unload: str
    requirement: str
    """What turns them on, as a sentence."""


class Advice(NamedTuple):
    """What `warmpod doctor` prescribes."""

    caching_on: str = "Turn on the engine's prefix cache."
    cached_tokens_on: str = "Have the engine report usage.prompt_tokens_details.cached_tokens."
    load_on: str = "Serve vLLM's or SGLang's load metrics at /metrics."
    upgrade: str = "Use an engine whose events name salts and adapters, such as vLLM 0.19 or later."
    salt_on: str = "Use an engine that honours cache_salt, or give each tenant pods of its own."
    hit_rule: str = "With EAGLE or MTP, use vLLM 0.33 or later, whose events show their rule."
    bind_rule: str = "An endpoint with `*` binds, and any other connects."
    transfer_on: str = "Use vLLM, SGLang or warmpod worker for both roles, or remove the roles."
    transfer_path: str = "Let the decode pods reach the prefill pods' transfer ports."


@dataclass(frozen=True, kw_only=True)
class Engine:
    """One pod's engine. The class holds the engine's rules, and the fields hold what the pod has said of itself.

    A field is None until the pod has said.
    """

    name: ClassVar[str] = "openai"
    owner: ClassVar[str | None] = None
    """Its `owned_by` in `/v1/models`."""
    pages: ClassVar[tuple[str, ...]] = ()
    """The routes on which it describes itself, for `read`."""
    health_paths: ClassVar[tuple[str, ...]] = ("/health", "/v1/models")
    """The first of these that the pod has is its health check. Ollama has no `/health`."""
    own_routes: ClassVar[tuple[str, ...]] = ()
    """Inference routes that other engines lack. In a mixed fleet they go to this engine's pods."""
    priority_header: ClassVar[str | None] = None
    """A header with which a client could set its own priority."""
    metrics: ClassVar[MetricNames | None] = None
    load_path: ClassVar[str | None] = None
    """A route for `read_load`, which is asked when the pod has no `/metrics`."""
    can_publish: ClassVar[bool] = True
    """False if no setting makes it publish KV events."""
    event_delay_steps: ClassVar[int] = 0
    """How many decode steps a change to its cache can wait before it is published."""
    stripped_options: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Request options that would corrupt its events or its state: their names, by the field that holds them."""
    transfer_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of a body that name another pod to dial. On a fleet with roles, only the router may set them."""
    transfer_headers: ClassVar[tuple[str, ...]] = ()
    """The same for headers."""
    bootstrap_path: ClassVar[str | None] = None
    """One more page for `read`, which a prefill pod serves on its `bootstrap_port`."""
    adapter_routes: ClassVar[AdapterApi | None] = None
    failed_transfers_metric: ClassVar[str | None] = None
    """A counter of the KV caches that a decode pod could not fetch."""
    advice: ClassVar[Advice] = Advice()

    version: str | None = None
    prefix_caching: bool | None = None
    block_size: int | None = None
    max_prompt_tokens: int | None = None
    """Set where the longest prompt is shorter than `max_model_len` less one."""
    ranks: int | None = None
    adapter_seats: int | None = None
    """How many adapters it keeps, where its metrics do not say."""
    publishes: bool | None = None
    events: EventConfig | None = None
    unannounced_state: str | None = None
    """What a hit needs that its events do not show. Scores are then upper bounds."""
    slots: SlotLayout | None = None
    """Set if its cache is made of slots, and not of blocks."""
    role: Role | None = None
    """Set if it can run in no other."""

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name

    @property
    def rendering(self) -> RenderingRules:
        """How it turns a request into tokens. Pods whose engines return the same object are tokenized for once."""
        return DEFAULT_RULES

    @classmethod
    def serves(cls, pages: Mapping[str, bytes]) -> bool:
        """Whether these pages, by path, are this engine's."""
        return cls.metrics is not None and cls.metrics.are_on(pages)

    def read(self, path: str, page: bytes) -> Self:
        """This engine with the facts on one of its `pages`. Raises `ValueError` if it is not such a page."""
        return self

    def read_load(self, page: bytes, now: float) -> EngineLoad:
        """Reads the answer of `load_path`. Raises `ValueError` if it is not such a page."""
        raise ValueError("no load page")

    def is_tree_tier(self, medium: str) -> bool:
        """Whether an offload tier is a level of the engine's own radix tree, rather than a connector's store.

        Such a tier is announced and hit page by page, like the GPU. Its events name an owner only for others' caches.
        """
        return medium in _TREE_TIERS

    def is_emptied_by_clear(self, medium: str) -> bool:
        """Whether an offload tier is known to be empty after `AllBlocksCleared`. A radix tree's host memory is."""
        return medium == _TREE_TIERS[0] and self.is_tree_tier(medium)

    def adapter_model(self, base: str, adapter: str) -> str | None:
        """The `model` that selects an adapter which `/v1/models` lists as `adapter`. None leaves the client's."""
        return None

    def applies_adapters(self, route: str) -> bool:
        """False if the base model would answer a request for an adapter on `route`."""
        return True

    @classmethod
    def selected_adapter(cls, model: str, fields: Mapping[str, object], catalog: Catalog) -> str | None:
        """The adapter that a request selects in a way of this engine's own, by its name in `/v1/models`."""
        return None

    def priority_value(self, priority: int, route: str) -> int | None:
        """A tenant's priority, higher first, as the body's `priority`. None if the pod does not schedule by it."""
        return None

    def isolates(self, route: str) -> bool | None:
        """Whether requests on `route` with different `cache_salt`s share no cache. None if that is not known."""
        if self.prefix_caching is False or route.startswith(_ROUTES_WITHOUT_KV_CACHE):
            return True
        return self._honours_salt(route)

    def _honours_salt(self, route: str) -> bool | None:
        return None

    def is_client_error(self, status: int, body: bytes) -> bool:
        """Whether an answer with a 5xx status reports a mistake in the request. `body` may be only its start."""
        return False

    @classmethod
    def can_split(cls, request: InferenceRequest) -> bool:
        """False if the request, when split, could get another answer than when served whole."""
        return True

    def transfer_rules(self, spec: PodSpec) -> TransferRules | None:
        """None if the pod can take neither leg of a split request."""
        return None

    def handshake(self, spec: PodSpec) -> Handshake | None:
        """For the requests that this pod prefills."""
        return None

    def at_least(self, *release: int) -> bool | None:
        """None if the version is not known. A build from source without a release number has none."""
        found = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", self.version or "")
        numbers = tuple(int(number or 0) for number in found.groups()) if found else ()
        return numbers >= release if numbers > (0, 1, 0) else None

    def with_rank_ports(self, spec: PodSpec) -> PodSpec:
        """A rank adds its global number to the ports in its flags, which `spec` may give without that number."""

        def moved(given: Endpoint | None, reported: Endpoint | None) -> Endpoint | None:
            lacks_number = given and reported and reported.address.port == given.address.port + spec.first_rank
            return given.for_rank(spec.first_rank) if given and lacks_number else given

        config = self.events or EventConfig(None)
        return replace(spec, events=moved(spec.events, config.endpoint), replay=moved(spec.replay, config.replay))

    def with_event_sources(self, spec: PodSpec) -> PodSpec:
        """`spec` with the endpoints that the engine binds. One that was given is kept."""
        config = self.events
        if spec.events or config is None or (events := _on_pod(spec, config.endpoint)) is None:
            return spec
        return replace(spec, events=events, replay=spec.replay or _on_pod(spec, config.replay), ranks=config.ranks)

    def event_flags(self, endpoint: str, binds: bool, replay_port: int, topic: str) -> str:
        """The flags that make it publish at `endpoint`, which has the pod's host if it `binds`."""
        config = self._event_options() | {
            "publisher": "zmq",
            "endpoint": f"tcp://*:{endpoint.rpartition(':')[2]}" if binds else endpoint,
            "replay_endpoint": f"tcp://*:{replay_port}",
        }
        return f"--kv-events-config {shlex.quote(json.dumps(config if binds else config | {'topic': topic}))}"

    def replay_flags(self, endpoint: Endpoint) -> str:
        return f'"replay_endpoint": "tcp://*:{endpoint.address.port}" in --kv-events-config'

    def _event_options(self) -> dict[str, object]:
        return {"enable_kv_cache_events": True}


def _on_pod(spec: PodSpec, reported: Endpoint | None) -> Endpoint | None:
    """The reported port on the pod's own host. None for another host, since the engine connects to that one."""
    if reported is None or reported.address.port == 0 or reported.address.host not in (*ANY_HOST, spec.address.host):
        return None
    return Endpoint(Address(spec.address.host, reported.address.port))
