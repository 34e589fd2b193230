"""Reads an inference request. Only what no engine would accept is refused here: the rest is the engine's to judge."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar

import msgspec

from warmpod_indexer.keys import parse_token_ids
from warmpod_indexer.prompt import TokenIds
from warmpod_indexer.tokens import json_limits
from warmpod_indexer.tokens.settings import RequestLimits
from warmpod_proto.runtime.errors import ApiError, missing_model

_DEFAULT_LIMITS = RequestLimits()
_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_MAX_PROMPTS = 65536
_GENERATE, _TOKENIZE = "/generate", "/tokenize"
_GENERATE_MEDIA = ("image_data", "audio_data", "video_data", "input_embeds")
_MESSAGES_FIELDS = ("system", "stop_sequences", "thinking", "output_config")
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "image", "redacted_thinking")
# A small object with its slot in a list, or a key with its value.
_BYTES_PER_VALUE = 150

Fields = dict[str, Any]
"""A decoded JSON body."""
Text = str | msgspec.Raw
"""A text of many megabytes stays in its JSON form, here and in `Fields`. It can be counted or sent on."""
_Body = TypeVar("_Body")


class Api(Enum):
    """The kinds of request that hold a prompt, by their routes."""

    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"


_APIS = {api.value: api for api in Api} | {"/v1/messages/count_tokens": Api.MESSAGES, _GENERATE: Api.COMPLETIONS}


class CannotRender(ApiError):
    """The request cannot be turned into tokens here. An engine might still manage."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(400, message, param=param)


class TooLargeToRender(CannotRender):
    def __init__(self) -> None:
        super().__init__("The prompt is too large to tokenize.")


@dataclass(slots=True)
class InferenceRequest:
    api: Api
    model: str
    body: bytes = field(repr=False)
    fields: Fields = field(repr=False)
    """The decoded body, without a completion's `prompt`."""
    prompts: list[Text | TokenIds] = field(repr=False)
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
        sampling = self.fields.get("sampling_params")
        limits = [*map(self.fields.get, _OUTPUT_LIMITS), isinstance(sampling, dict) and sampling.get("max_new_tokens")]
        for limit in limits:
            if type(limit) is int and 0 <= limit < 2**31:
                return limit
        return None

    @property
    def parsed_bytes(self) -> int:
        """The most memory that `fields` and `prompts` take. One emoji makes Python keep a text in 4 bytes a letter."""
        return 4 * len(self.body) + _BYTES_PER_VALUE * self.values

    @property
    def continues_stored_response(self) -> bool:
        return self.api is Api.RESPONSES and self.fields.get("previous_response_id") is not None

    @property
    def may_be_truncated(self) -> bool:
        return self.fields.get("truncate_prompt_tokens") is not None or self.fields.get("truncation") == "auto"


def switch(fields: Fields, name: str, default: bool) -> bool:
    value = fields.get(name)
    if value is not None and not isinstance(value, bool):
        raise CannotRender(f"`{name}` must be true or false.", name)
    return default if value is None else value


def validated(fields: Fields, kind: type[_Body]) -> _Body:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise CannotRender(f"The body is not supported: {str(error)[:200]}.") from None


def parse_request(
    path: str, body: bytes, limits: RequestLimits = _DEFAULT_LIMITS, default_model: str | None = None
) -> InferenceRequest:
    """On a path that is no `Api`, such as /v1/score, the body tells which API it is of."""
    api, prompts = _APIS.get(path), []
    if api is None or api is Api.COMPLETIONS:
        raw = json_limits.raw_fields(body, limits.max_json_depth)
        names = ("text", "input_ids") if path == _GENERATE else ("prompt", "content") if api is None else ("prompt",)
        given = [text for name in names if (text := bytes(raw.pop(name, b"null"))) != b"null"]
        fields, values = json_limits.decode(msgspec.json.encode(raw), limits.max_json_depth)
        api = api or _api_of(fields, path, has_prompt=bool(given))
        unreadable = _GENERATE_MEDIA if path == _GENERATE else ("prompt_embeds",)
        if api is Api.COMPLETIONS and all(fields.get(name) is None for name in unreadable):
            prompts = _prompts(given[0] if given else b"", limits)
    else:
        fields, values = json_limits.decode(body, limits.max_json_depth)
        if not isinstance(fields, dict):
            raise json_limits.not_an_object()
        json_limits.check_field_count(fields)
    model = _model(fields.get("model"), default_model)
    if api in (Api.CHAT, Api.MESSAGES) and not (isinstance(fields.get("messages"), list) and fields["messages"]):
        raise ApiError(400, "`messages` must be a list of at least one message.", param="messages")
    if not isinstance(salt := fields.get("cache_salt"), str | None):
        raise ApiError(400, "`cache_salt` must be a text.", param="cache_salt")
    return InferenceRequest(api, model, body, fields, prompts, salt or None, values + len(prompts))


def parse_model(body: bytes, limits: RequestLimits = _DEFAULT_LIMITS) -> str | None:
    """The model, if any, of a JSON body whose prompt is not read."""
    model = bytes(json_limits.raw_fields(body, limits.max_json_depth).get("model", b"null"))
    return None if model == b"null" else _model(json_limits.decode(model, limits.max_json_depth).value, None)


def check_length(tokens: int, limits: RequestLimits) -> None:
    if tokens > limits.max_prompt_tokens:
        raise too_long(limits.max_prompt_tokens)


def too_long(limit: int) -> ApiError:
    return ApiError(400, f"The prompt is over the limit of {limit:,} tokens.", code="context_length_exceeded")


def _api_of(fields: Fields, path: str, has_prompt: bool) -> Api:
    if path == _TOKENIZE:
        return Api.COMPLETIONS if fields.get("messages") is None else Api.CHAT
    if (named := fields.get("api")) is not None:
        if not isinstance(named, str) or named.upper() not in Api.__members__:
            raise ApiError(400, "`api` must be chat, completions, messages or responses.", param="api")
        return Api[named.upper()]
    if fields.get("messages") is not None:
        return Api.MESSAGES if _is_messages_body(fields) else Api.CHAT
    return Api.COMPLETIONS if has_prompt or fields.get("input") is None else Api.RESPONSES


def _is_messages_body(fields: Fields) -> bool:
    """Whether it has something that only the Messages API has, and nothing that only a chat has."""
    tools, messages = _objects(fields.get("tools")), _objects(fields["messages"])
    if any("function" in tool for tool in tools) or any(
        "tool_calls" in message or message.get("role") in ("tool", "developer") for message in messages
    ):
        return False
    blocks = (block for message in messages for block in _objects(message.get("content")))
    return (
        any(fields.get(name) is not None for name in _MESSAGES_FIELDS)
        or any("input_schema" in tool for tool in tools)
        or any(block.get("type") in _MESSAGES_BLOCKS or "signature" in block for block in blocks)
    )


def _objects(value: object) -> list[Fields]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _model(model: object, default: str | None) -> str:
    if model in (None, "") and default is not None:
        return default
    if not model or not isinstance(model, str):
        raise missing_model()
    return model


def _prompts(raw: bytes, limits: RequestLimits) -> list[Text | TokenIds]:
    """`raw` is valid JSON. Token ids go from its text straight into buffers."""
    first = raw[1:].lstrip()[:1] if raw.startswith(b"[") else b""
    if first == b"[":
        *lists, rest = raw[1:-1].split(b"]", _MAX_PROMPTS + 1)
        _check_batch(len(lists), well_formed=not rest.strip())
        return [_token_ids(text.lstrip(b", \t\r\n") + b"]", limits) for text in lists]
    if first == b'"':
        texts: list[Text | TokenIds] = json_limits.decode(raw, limits.max_json_depth).value
        _check_batch(len(texts), well_formed=all(isinstance(text, str | msgspec.Raw) for text in texts))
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
