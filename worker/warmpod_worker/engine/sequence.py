"""One request inside the engine."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from warmpod_indexer.prompt import TokenIds

FinishReason = Literal["stop", "length", "abort"]


class Adapter(NamedTuple):
    name: str
    id: int
    """New with every load, so that a name reloaded with other weights never hits the old blocks."""


@dataclass(slots=True, eq=False)
class Block:
    """Room for `block_size` tokens' keys and values. The fields after `users` describe what it has cached."""

    id: int
    users: int = 0
    hash: int | None = None
    parent: int = 0
    content: bytes = field(default=b"", repr=False)
    adapter: Adapter | None = None


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None


@dataclass(slots=True, eq=False)
class Sequence:
    tokens: TokenIds = field(repr=False)
    """The prompt. Output is appended to it."""
    max_tokens: int
    adapter: Adapter | None = None
    salt: str | None = field(default=None, repr=False)
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    script: TokenIds | None = field(default=None, repr=False)
    """The output, for `Scheduler.fast_forward`, which runs no model. Zeros, where it is missing or too short."""
    keeps_blocks: bool = False
    """For the prefill leg of a split request: its blocks stay pinned after its end, until `Scheduler.unpin`."""
    is_remote: bool = False
    """For the decode leg: its prompt's keys and values come from another pod. It is False once they have."""

    prompt_length: int = field(init=False)
    max_length: int = field(init=False)
    computed: int = field(init=False, default=0)
    """How many tokens have their keys and values in the cache."""
    cached_tokens: int | None = field(init=False, default=None)
    """The hit that the prompt had when it first ran."""
    finish_reason: FinishReason | None = field(init=False, default=None)

    blocks: list[Block] = field(init=False, default_factory=list, repr=False)
    sealed: int = field(init=False, default=0)
    """How many of `blocks` other sequences can hit."""
    hashes: list[int] = field(init=False, default_factory=list, repr=False)
    """The chain so far: its root, then one hash per full block."""
    copy_from: Block | None = field(init=False, default=None)
    """For one step in the per-sequence layout: the first block of the slot that the hit is copied from."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + self.max_tokens

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length
