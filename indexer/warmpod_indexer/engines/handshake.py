"""What a router adds to the two legs of a split request, so that the decode pod finds the prefill pod's KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import msgspec

BodyChanges = Mapping[str, object]
"""New values for a body's fields. `msgspec.UNSET` removes a field."""


class TransferRules(msgspec.Struct, frozen=True, gc=False):
    """How a pod takes part in split requests."""

    engine: str
    """Only pods of one engine can exchange their caches."""
    routes: tuple[str, ...]
    is_required: bool = False
    """Whether the pod refuses a whole request on those routes."""
    connector: str | None = None
    """A decode pod that shows its connector is paired only with prefill pods that use the same one."""


class Split(NamedTuple):
    """One try at serving a request on two pods."""

    route: str
    id: str
    """Random, in hexadecimal."""
    prefill_host: str
    prefill_rank: int | None
    """None if the pod has one rank."""
    decode_rank: int | None


class Handshake(ABC):
    at_once: ClassVar[bool]
    """Whether both legs are sent together. Otherwise the decode leg follows the prefill pod's answer."""

    @abstractmethod
    def prefill_changes(self, split: Split) -> BodyChanges: ...

    @abstractmethod
    def decode_changes(self, split: Split, prefill_answer: bytes) -> BodyChanges | None:
        """None if the answer offers no transfer. It is empty for legs that are sent at once."""
