"""Requests as the simulator takes them: shapes, with no text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from warmpod_router.scheduling.messages import TenantShare
from warmpod_router.tenants.file import DEFAULT


class Piece(NamedTuple):
    """A run of tokens. Pieces with the same id have the same content, and ids start at 1."""

    id: int
    length: int


class Arrival(NamedTuple):
    time: float
    prompt: tuple[Piece, ...]
    output: Piece
    adapter: str | None = None
    follows: int | None = None
    """The number of the turn before it. In a closed loop it comes `think_seconds` after that one ends."""
    think_seconds: float = 0.0
    tenant: str | None = None
    repeated_as: tuple[Piece, ...] = ()
    """Its prompt and the start of its answer, as the next turn's prompt has them."""

    @property
    def prompt_tokens(self) -> int:
        return sum(map(attrgetter("length"), self.prompt))


@dataclass(frozen=True)
class Traffic:
    name: str
    arrivals: Sequence[Arrival]
    """In order of time."""
    block_size: int
    """The largest block size that loses almost no hits."""
    tenants: Mapping[str, TenantShare] = field(default_factory=dict)
    """A tenant that is not listed gets the priority and weight of `default`."""
    measured: Mapping[str, Any] = field(default_factory=dict)
    """The fleet that a capture was made on, as fields of `Setup`."""

    @property
    def duration(self) -> float:
        return self.arrivals[-1].time - self.arrivals[0].time

    @property
    def has_sessions(self) -> bool:
        return any(arrival.follows is not None for arrival in self.arrivals)

    def shares(self) -> dict[str | None, TenantShare]:
        """By each arrival's `tenant`. Empty for traffic without tenants."""
        names, default = {arrival.tenant for arrival in self.arrivals}, self.tenants.get(DEFAULT, TenantShare(DEFAULT))
        if names == {None}:
            return {}
        return {
            name: self.tenants.get(name or DEFAULT) or TenantShare(name or DEFAULT, default.priority, default.weight)
            for name in names
        }

    def cut_to(self, tokens: int) -> tuple["Traffic", int]:
        """The traffic with no request over `tokens`, and how many were cut. A prompt loses its end."""
        arrivals, cut = list(self.arrivals), 0
        for number, arrival in enumerate(arrivals):
            if arrival.prompt_tokens + arrival.output.length > tokens + 1:
                output = min(arrival.output.length, max(tokens + 1 - arrival.prompt_tokens, tokens // 2, 1))
                prompt, left = [], tokens + 1 - output
                for piece in arrival.prompt:
                    prompt.append(Piece(piece.id, min(piece.length, left)))
                    left -= prompt[-1].length
                arrivals[number] = arrival._replace(
                    prompt=tuple(prompt), output=Piece(arrival.output.id, output), repeated_as=()
                )
                cut += 1
        return replace(self, arrivals=arrivals), cut
