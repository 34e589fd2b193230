"""The options of a generation request: those that the worker honours, and those that it refuses."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from warmpod_proto.runtime.errors import ApiError
from warmpod_worker.engine.sequence import Sampling
from warmpod_worker.transfer import TransferParams

_Count = Annotated[int, Meta(ge=1)]
_ShortText = Annotated[str, Meta(max_length=1024)]

# Options that would change an answer's shape, each with the values, beside null, that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "echo": (False,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "return_token_ids": (False,),
    "modalities": (["text"],),
}
# Options that would change only an answer's text. They are ignored where the text is filler.
_UNSUPPORTED_WITH_A_MODEL: dict[str, tuple[object, ...]] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "tool_choice": ("none", "auto", {"type": "none"}, {"type": "auto"}),
    "text": ({}, {"format": {"type": "text"}}),
    "function_call": ("none",),
    "functions": ([],),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(msgspec.Struct):
    kv_transfer_params: TransferParams | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    max_output_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None
    stop: _ShortText | Annotated[list[_ShortText], Meta(max_length=64)] | None = None
    stop_sequences: Annotated[list[_ShortText], Meta(max_length=64)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: _ShortText | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    request_id: _ShortText | None = None
    previous_response_id: _ShortText | None = None
    store: bool | None = None
    background: bool | None = None

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens or self.max_output_tokens

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or self.stop_sequences or ()))

    @property
    def sampling(self) -> Sampling:
        temperature = 1.0 if self.temperature is None else self.temperature
        return Sampling(temperature, self.top_p or 1.0, max(self.top_k or 0, 0), self.seed)


def read_options(fields: Mapping[str, Any], *, filler: bool) -> Options:
    """Fields that no engine defines are ignored, as vLLM ignores them."""
    for name, harmless in (_UNSUPPORTED if filler else _UNSUPPORTED | _UNSUPPORTED_WITH_A_MODEL).items():
        value = fields.get(name)
        # On a completion, `logprobs: 0` asks for the chosen tokens' probabilities, though 0 == False.
        if value is not None and (value not in harmless or (name == "logprobs" and value is not False)):
            raise ApiError(400, f"This worker does not support `{name}`.", code="unsupported_parameter", param=name)
    try:
        return msgspec.convert(fields, Options)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$.")
        name = path.rstrip("`")
        raise ApiError(400, f"Invalid `{name}`: {cause}.", param=name) from None
