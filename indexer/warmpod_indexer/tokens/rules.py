"""What engines differ in on the way from a request to its tokens. Each engine's file holds its own values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from warmpod_indexer.tokens.conversation import template_input, tokenize_chat_body
from warmpod_indexer.tokens.messages_api import messages_as_chat
from warmpod_indexer.tokens.request import Api, CannotRender, Fields, InferenceRequest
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


def _tokenize_text_body(text: str, add_special_tokens: bool) -> Fields:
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
    truncates: bool = True
    """Whether the engine knows `truncate_prompt_tokens`."""

    uses_hub_tokenizer: bool = True
    """False if the engine has a tokenizer of its own, which is then asked unless --tokenizer names another."""
    rebuilds_tokenizer: bool = True
    """Whether `transformers` may replace the splitting rules of tokenizer.json."""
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
    misread_by_tokenize: frozenset[str] = frozenset({"gpt_oss"})
    """Those of them for which /tokenize uses the template all the same."""

    has_render_routes: bool = True
    render_flag: str | None = None
    """The engine's flag that turns those routes on, if they are off by default."""
    tokenize_text_body: Callable[[str, bool], Fields] = _tokenize_text_body
    tokenize_chat_body: Callable[[Fields], Fields] = tokenize_chat_body
    template_route: str | None = None
    """The route that turns a chat into text, for an engine whose /tokenize takes only text."""

    def as_chat(self, request: InferenceRequest, templates: ChatTemplates) -> InferenceRequest:
        """A chat or a completion is returned as it is. Raises `CannotRender`."""
        if request.api is Api.CHAT or request.api is Api.COMPLETIONS:
            return request
        if request.continues_stored_response:
            raise CannotRender("Only the pod that stored the previous response has its text.", "previous_response_id")
        if (convert := self.converters.get(request.api)) is None:
            raise CannotRender(f"How this engine renders {request.api.value} is not known.")
        return replace(request, api=Api.CHAT, fields=convert(request.fields, templates))


DEFAULT_RULES = RenderingRules()
