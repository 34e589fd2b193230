"""Options for reading and tokenizing requests."""

from dataclasses import dataclass
from typing import Annotated, Self

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.settings import Settings

# Deeper values would overflow Python's stack in a chat template.
_DEEPEST_JSON = 256


@dataclass(frozen=True, slots=True)
class TokenizerChoice:
    """`MODEL=NAME_OR_DIR`: where to get the tokenizer of a served model."""

    model: str
    source: str

    METAVAR = "MODEL=NAME_OR_DIR"

    @classmethod
    def parse(cls, text: str) -> Self:
        model, _, source = (side.strip() for side in text.partition("="))
        if not model or not source:
            raise ValueError(f"expected MODEL=NAME_OR_DIR, such as chat=Qwen/Qwen3-8B or chat=./qwen, not {text!r}")
        return cls(model, source)

    def __str__(self) -> str:
        return f"{self.model}={self.source}"


@dataclass(frozen=True, kw_only=True)
class RequestLimits(Settings):
    max_prompt_tokens: Annotated[int, "Refuse a longer prompt.", "positive"] = 2_000_000
    max_json_depth: Annotated[int, "Refuse a body whose arrays and objects nest deeper.", "positive"] = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_json_depth > _DEEPEST_JSON:
            raise UsageError(f"--max-json-depth is at most {_DEEPEST_JSON}, not {self.max_json_depth}")


@dataclass(frozen=True, kw_only=True)
class TokenSettings(RequestLimits):
    tokenizer: Annotated[
        tuple[TokenizerChoice, ...],
        "A model's tokenizer: a Hub name, a folder, or `engine` to ask its pods. Default: what the pods loaded.",
    ] = ()
    token_cache_bytes: Annotated[int, "Memory for the tokens of earlier turns. 0 turns the cache off."] = 128 * 2**20
    token_check_rate: Annotated[float, "The share of prompts whose tokens are checked against the engine's."] = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token_check_rate > 1:
            raise UsageError(f"--token-check-rate is a share from 0 to 1, not {self.token_check_rate:g}")
        models = [choice.model for choice in self.tokenizer]
        for model in models:
            if models.count(model) > 1:
                raise UsageError(f"--tokenizer is given twice for {model!r}")
