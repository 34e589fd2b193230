"""What engines differ in on the way from a request to its tokens. Each engine's file holds its own values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from warmpod_indexer.tokens.conversation import template_input, tokenize_chat_body
from warmpod_indexer.tokens.messages_api import messages_as_chat
from warmpod_indexer.tokens.request import Api, CannotRender, Fields, InferenceRequest, Text
from warmpod_indexer.tokens.responses_api import responses_as_chat
from warmpod_indexer.tokens.template import ChatTemplates, TemplateInput

Converter = Callable[[Fields, ChatTemplates], Fields]

MISTRAL_FORMAT = "mistral-format"
"""The kind of model whose repository holds Mistral's own tokenizer and weights."""


def _reads_cache(request: InferenceRequest) -> bool:
    """The cache is skipped when the answer must hold the prompt's own log probabilities."""
    fields = request.fields
    if fields.get("prompt_logprobs") is not None:
        return False
    if not fields.get("echo"):
        return True
    # A chat takes their number from `top_logprobs`, which is 0 when left out.
    return (fields.get("top_logprobs", 0) if request.api is Api.CHAT else fields.get("logprobs")) is None


def _tokenize_text_body(text: Text, add_special_tokens: bool) -> Fields:
    return {"prompt": text, "add_special_tokens": add_special_tokens}


@dataclass(frozen=True, eq=False, kw_only=True)
class RenderingRules:
    """The defaults are vLLM 0.32's, which the built-in worker follows too. Pods with one object share their tokens."""

    converters: Mapping[Api, Converter] = field(
        default_factory=lambda: {Api.MESSAGES: messages_as_chat, Api.RESPONSES: responses_as_chat}
    )
    """How the body of another API becomes that of a chat."""
    template_input: Callable[[Fields, ChatTemplates], TemplateInput] = template_input
    """Which template a chat gets, and what that template sees."""
    reads_cache: Callable[[InferenceRequest], bool] = _reads_cache
    ignored_fields: frozenset[str] = frozenset()
    """Fields that change a prompt elsewhere, and that this engine does not know."""

    uses_hub_tokenizer: bool = True
    """False if the engine has a tokenizer of its own, which is then asked unless --tokenizer names another."""
    rebuilds_tokenizer: bool = True
    """Whether `transformers` may replace the splitting rules of tokenizer.json."""
    uses_mistral_common: bool = True
    """Whether it hands the chats of a Mistral repository to that library as they come."""
    rendered_in_code: frozenset[str] = frozenset(
        {
            MISTRAL_FORMAT,
            "gpt_oss",
            "DeepseekV32ForCausalLM",
            "DeepseekV4ForCausalLM",
            "DeepseekV4ForConditionalGeneration",
            "DeepseekV41ForCausalLM",
            "InklingForCausalLM",
            "InklingForConditionalGeneration",
            "KimiK3ForConditionalGeneration",
            "MoonshotKimiaForCausalLM",
        }
    )
    """The model types and architectures whose chats the engine builds without their template."""
    misread_by_tokenize: Mapping[Api, frozenset[str]] = field(
        default_factory=lambda: dict.fromkeys((Api.CHAT, Api.MESSAGES, Api.RESPONSES), frozenset({"gpt_oss"}))
    )
    """For each API, those of them whose prompts /tokenize does not give either."""

    has_render_routes: bool = True
    render_route_differs: Callable[[InferenceRequest], bool] = lambda _: False
    """Whether the render route can give other tokens for a request than the route that answers it."""
    render_flag: str | None = None
    """The engine's flag that turns those routes on, if they are off by default."""
    tokenize_text_body: Callable[[Text, bool], Fields] = _tokenize_text_body
    tokenize_chat_body: Converter = tokenize_chat_body
    template_route: str | None = None
    """The route that turns a chat into text, for an engine whose /tokenize takes only text."""

    def convert(self, request: InferenceRequest, templates: ChatTemplates) -> InferenceRequest:
        """The request as the engine reads it: a completion, or else a chat. Raises `CannotRender`."""
        if not self.ignored_fields.isdisjoint(request.fields):
            request = replace(request, fields=request.fields | dict.fromkeys(self.ignored_fields))
        if request.api is Api.CHAT or request.api is Api.COMPLETIONS:
            return request
        if request.continues_stored_response:
            raise CannotRender("Only the pod that stored the previous response has its text.", "previous_response_id")
        if (converter := self.converters.get(request.api)) is None:
            raise CannotRender(f"How this engine renders {request.api.value} is not known.")
        return replace(request, api=Api.CHAT, fields=converter(request.fields, templates))


DEFAULT_RULES = RenderingRules()
