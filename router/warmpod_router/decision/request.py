"""What the dispatcher is asked, and what it is told of the answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodScore


@dataclass(slots=True, kw_only=True)
class Request:
    prompt: Prompt | None
    """None for a request that cannot be scored. It goes by load."""
    scores: Sequence[PodScore] | None
    """Best first. None if the indexer did not answer, or was not asked."""
    candidates: Collection[str]
    """The ids of the pods that may serve it. A set or a dict, so that membership is cheap."""
    base_model: str = ""
    adapter: str | None = None
    rank: int | None = None
    """The data-parallel rank, if the client chose one."""
    stream: bool = False
    """Whether the first byte of the answer will mark the end of the prefill."""
    max_tokens: int | None = None
    size_hint: int = 0
    """A guess at the number of prompt tokens, for a request without a prompt."""
    retry: bool = False
    """A retry is never held."""


class Usage(NamedTuple):
    """The token counts that an engine reported."""

    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
