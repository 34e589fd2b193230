"""Reads an inference request. Only what no engine would accept is refused here: the rest is the engine's to judge."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import msgspec

from warmpod_indexer.keys import parse_token_ids
from warmpod_indexer.prompt import TokenIds
from warmpod_indexer.tokens import json_limits
from warmpod_indexer.tokens.settings import RequestLimits
from warmpod_proto.runtime.errors import ApiError

_DEFAULT_LIMITS = RequestLimits()
_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_MAX_PROMPTS = 65536


class Api(Enum):
    """The kinds of request that hold a prompt, by their routes."""

    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"


_APIS = {api.value: api for api in Api}


class CannotRender(ApiError):
    """The request cannot be turned into tokens here. An engine might still manage."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(400, message, param=param)


@dataclass(slots=True)
class InferenceRequest:
    api: Api
    model: str
    body: bytes = field(repr=False)
    fields: dict[str, Any] = field(repr=False)
    """The decoded body, without a completion's `prompt`."""
    prompts: list[str | TokenIds] = field(repr=False)
    """A completion's prompts: one, or a batch. Empty for the other kinds, and for a prompt of embeddings."""
    salt: str | None = field(repr=False)
    values: int
    """How many JSON values `fields` holds: a measure of the work that rendering takes."""

    @property
    def stream(self) -> bool:
        return self.fields.get("stream") in (True, "true")

    @property
    def max_tokens(self) -> int | None:
        """The limit on the output, under any of its names."""
        limits = map(self.fields.get, _OUTPUT_LIMITS)
        return next((limit for limit in limits if type(limit) is int and 0 <= limit < 2**31), None)

    @property
    def reads_cache(self) -> bool:
        """Engines skip their cache when they owe the prompt's own log probabilities."""
        fields = self.fields
        if fields.get("prompt_logprobs") is not None:
            return False
        if not fields.get("echo"):
            return True
        # On a chat, vLLM takes them from `top_logprobs`, which is 0 when left out.
        return (fields.get("top_logprobs", 0) if self.api is Api.CHAT else fields.get("logprobs")) is None

    def switch(self, name: str, default: bool) -> bool:
        value = self.fields.get(name)
        if value is not None and not isinstance(value, bool):
            raise CannotRender(f"`{name}` must be true or false.", name)
        return default if value is None else value


def parse_request(
    path: str, body: bytes, limits: RequestLimits = _DEFAULT_LIMITS, default_model: str | None = None
) -> InferenceRequest:
    """On a path that is no `Api`, such as /tokenize, a body with `messages` is a chat and any other a completion."""
    api, prompts = _APIS.get(path), []
    if api is None or api is Api.COMPLETIONS:
        raw = json_limits.raw_fields(body, limits.max_json_depth)
        prompt = bytes(raw.pop("prompt", b"null"))
        fields, values = json_limits.decode(msgspec.json.encode(raw), limits.max_json_depth)
        api = api or (Api.COMPLETIONS if fields.get("messages") is None else Api.CHAT)
        if api is Api.COMPLETIONS and fields.get("prompt_embeds") is None:
            prompts = _prompts(prompt, limits)
    else:
        fields, values = json_limits.decode(body, limits.max_json_depth)
        if not isinstance(fields, dict):
            raise json_limits.not_an_object()
    model = _model(fields.get("model"), default_model)
    if api in (Api.CHAT, Api.MESSAGES) and not (isinstance(fields.get("messages"), list) and fields["messages"]):
        raise ApiError(400, "`messages` must be a list of at least one message.", param="messages")
    if not isinstance(salt := fields.get("cache_salt"), str | None):
        raise ApiError(400, "`cache_salt` must be a text.", param="cache_salt")
    return InferenceRequest(api, model, body, fields, prompts, salt or None, values)


def parse_model(body: bytes, limits: RequestLimits = _DEFAULT_LIMITS) -> str | None:
    """The model, if any, of a JSON body whose prompt is not read."""
    model = bytes(json_limits.raw_fields(body, limits.max_json_depth).get("model", b"null"))
    return None if model == b"null" else _model(json_limits.decode(model, limits.max_json_depth).value, None)


def check_length(tokens: int, limits: RequestLimits) -> None:
    if tokens > limits.max_prompt_tokens:
        raise too_long(limits.max_prompt_tokens)


def too_long(limit: int) -> ApiError:
    return ApiError(400, f"The prompt is over the limit of {limit:,} tokens.", code="context_length_exceeded")


def _model(model: object, default: str | None) -> str:
    if model in (None, "") and default is not None:
        return default
    if not model or not isinstance(model, str):
        raise ApiError(400, "`model` must name a model.", param="model")
    return model


def _prompts(raw: bytes, limits: RequestLimits) -> list[str | TokenIds]:
    """`raw` is valid JSON. Token ids go from its text straight into buffers."""
    first = raw[1:].lstrip()[:1] if raw.startswith(b"[") else b""
    if first == b"[":
        *lists, rest = raw[1:-1].split(b"]", _MAX_PROMPTS + 1)
        _check_batch(len(lists), well_formed=not rest.strip())
        return [_token_ids(text.lstrip(b", \t\r\n") + b"]", limits) for text in lists]
    if first == b'"':
        texts: list[str | TokenIds] = json_limits.decode(raw, limits.max_json_depth).value
        _check_batch(len(texts), well_formed=all(isinstance(text, str) for text in texts))
        return texts
    return [json_limits.decode(raw, 1).value if raw.startswith(b'"') else _token_ids(raw, limits)]


def _check_batch(size: int, well_formed: bool) -> None:
    if size > _MAX_PROMPTS:
        raise ApiError(400, f"A batch holds at most {_MAX_PROMPTS:,} prompts.", param="prompt")
    if not well_formed:
        raise _no_prompt()


def _token_ids(raw: bytes, limits: RequestLimits) -> TokenIds:
    if len(raw) > 2 * limits.max_prompt_tokens:
        check_length(raw.count(b",") + 1, limits)
    try:
        tokens = parse_token_ids(raw)
    except ValueError:
        raise _no_prompt() from None
    if not tokens:
        raise _no_prompt()
    return tokens


def _no_prompt() -> ApiError:
    return ApiError(400, "`prompt` must be a text, a list of token ids, or a list of either.", param="prompt")
