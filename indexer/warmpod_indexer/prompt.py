"""A request, reduced to what decides its cache hits."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

# Always of type code "Q": SGLang pads media positions with ids of up to 62 bits.
if TYPE_CHECKING:
    TokenIds: TypeAlias = array[int]
else:
    TokenIds = array


class MediaSpan(NamedTuple):
    """The placeholder tokens of one image, clip or sound, and the engine's hash of its content."""

    identifier: str
    offset: int
    length: int


@dataclass(slots=True)
class Prompt:
    model: str
    """The name that the request used: a base model, one of its aliases, or an adapter."""
    tokens: TokenIds = field(repr=False)
    salt: str | None = field(default=None, repr=False)
    media: tuple[MediaSpan, ...] = ()
    estimated: bool = False
    """The ids stand for pieces of text, not for the engine's tokens. They give affinity, and match no event."""
    reads_cache: bool = True
    """False where the engine skips its cache, as it does for prompt logprobs."""
    keys: dict[tuple[int, int, int], bytes] = field(default_factory=dict, init=False, repr=False, compare=False)
    """What `keys.packed_keys` has made of it. The fields above must not change afterwards."""
