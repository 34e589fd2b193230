"""One name that several models serve by weight, as `--alias` gives it."""

import math
import re
from dataclasses import dataclass
from typing import Self

import xxhash

_WEIGHTED = re.compile(r"(.+?)\s*:\s*([-+]?[\d.]*)\s*%?")


@dataclass(frozen=True, slots=True)
class Alias:
    name: str
    weights: tuple[tuple[str, float], ...]
    """Each model that pods list, with its weight."""

    METAVAR = "NAME=MODEL[:WEIGHT],..."
    SEPARATOR = r"[\s,]+(?=[^\s,=]+\s*=)"

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, listed = (side.strip() for side in text.partition("="))
        weights = tuple(_weighted(part.strip()) for part in listed.split(",") if part.strip())
        if not (name and weights):
            raise ValueError(f"expected {cls.METAVAR}, such as chat=qwen-v1:90,qwen-v2:10, not {text!r}")
        if len(dict(weights)) < len(weights):
            raise ValueError(f"the alias {name!r} names a model twice")
        if not any(weight for _, weight in weights):
            raise ValueError(f"the alias {name!r} needs a weight above 0")
        return cls(name, weights)

    def ranked(self, conversation: int) -> list[str]:
        """The models with a weight, in a conversation's order of preference.

        This is weighted rendezvous hashing. It needs no state, so all replicas agree, and a new weight moves
        conversations only to or from its own model.
        """

        def distance(entry: tuple[str, float]) -> float:
            drawn = xxhash.xxh3_64_intdigest(f"{self.name}={entry[0]}".encode(errors="replace"), conversation)
            return -math.log((drawn + 1) / 2**64) / entry[1]

        return [model for model, _ in sorted((entry for entry in self.weights if entry[1]), key=distance)]


def _weighted(text: str) -> tuple[str, float]:
    """Only a number after the last colon is a weight, since a model may be named `llama3:8b`."""
    model, number = found.groups() if (found := _WEIGHTED.fullmatch(text)) else (text, "1")
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", number) or re.search(r":[\d.]+[\s;]+\S|^:", model):
        raise ValueError(f"expected MODEL or MODEL:WEIGHT with a weight of 0 or more, parted by commas, not {text!r}")
    return model, float(number)
