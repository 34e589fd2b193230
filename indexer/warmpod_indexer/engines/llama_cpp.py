"""llama.cpp's server. It publishes no events, and keeps one sequence in each of its slots."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Self

import msgspec

from warmpod_indexer.engines.base import Advice, Engine
from warmpod_indexer.engines.gauges import MetricNames, Quantity
from warmpod_indexer.engines.pages import decode, printable_version
from warmpod_indexer.engines.slots import SlotLayout
from warmpod_indexer.pods import EngineLoad
from warmpod_indexer.tokens.rules import RenderingRules

_METRICS = MetricNames(b"llamacpp:", {b"requests_processing": Quantity.RUNNING, b"requests_deferred": Quantity.WAITING})
# It answers 500 to whatever its JSON parser or its message parser raises, and in some builds the chat template.
_CLIENT_ERROR = re.compile(
    rb'"message": ?"(?:\[json\.exception\.|Failed to parse (?:messages|tools|tool call arguments)'
    rb"|(?:image|audio|video) input is not supported|[^{}]{0,60}While executing)"
)
_ERROR_BYTES = 1024
_DEFAULT_SLOTS, _MAX_SLOTS = 4, 256
# Its tokenizer and its template lie in the GGUF file, and it has a Jinja of its own, so it is asked for its tokens.
_RENDERING = RenderingRules(
    converters={},
    reads_cache=lambda request: request.fields.get("cache_prompt") is not False,
    ignored_fields=frozenset({"add_special_tokens", "truncate_prompt_tokens"}),
    uses_hub_tokenizer=False,
    rebuilds_tokenizer=False,
    uses_mistral_common=False,
    rendered_in_code=frozenset(),
    misread_by_tokenize={},
    has_render_routes=False,
    tokenize_text_body=lambda text, add_special: {"content": text, "add_special": add_special},
    tokenize_chat_body=lambda chat, _: {name: value for name, value in chat.items() if value is not None},
    template_route="/apply-template",
)


class _Props(msgspec.Struct):
    total_slots: Annotated[int, msgspec.Meta(ge=1, le=_MAX_SLOTS)]
    build_info: str | None = None


class _SlotState(msgspec.Struct):
    is_processing: bool


@dataclass(frozen=True, kw_only=True)
class LlamaCpp(Engine):
    name = "llama.cpp"
    owner = "llamacpp"
    pages = ("/props",)
    metrics = _METRICS
    load_path = "/slots"
    can_publish = False
    advice = Advice(
        caching_on="Start the server without --no-cache-prompt.",
        cached_tokens_on="Upgrade llama.cpp: recent builds report timings.cache_n.",
        load_on="Start the server with --metrics.",
        salt_on="llama.cpp has no setting for it. Give each tenant servers of its own.",
        hit_rule="A sliding-window or recurrent model resumes only from checkpoints. Start the server with --swa-full.",
    )

    @property
    def rendering(self) -> RenderingRules:
        return _RENDERING

    def read(self, path: str, page: bytes) -> Self:
        props = decode(page, _Props)
        # With no --parallel, the slots share one KV buffer, and idle ones are cleared. The page does not tell which.
        slots = SlotLayout(props.total_slots, clears_idle=props.total_slots == _DEFAULT_SLOTS)
        return replace(self, version=printable_version(props.build_info), slots=slots, block_size=1)

    def read_load(self, page: bytes, now: float) -> EngineLoad:
        return EngineLoad(now, running=sum(slot.is_processing for slot in decode(page, list[_SlotState])))

    def _honours_salt(self, route: str) -> bool:
        return False

    def is_client_error(self, status: int, body: bytes) -> bool:
        return status == 500 and _CLIENT_ERROR.search(body, 0, _ERROR_BYTES) is not None
