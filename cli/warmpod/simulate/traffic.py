"""Requests as the simulator takes them: shapes, with no text."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple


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

    @property
    def duration(self) -> float:
        return self.arrivals[-1].time - self.arrivals[0].time

    @property
    def has_sessions(self) -> bool:
        return any(arrival.follows is not None for arrival in self.arrivals)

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
                arrivals[number] = arrival._replace(prompt=tuple(prompt), output=Piece(arrival.output.id, output))
                cut += 1
        return Traffic(self.name, arrivals, self.block_size), cut
