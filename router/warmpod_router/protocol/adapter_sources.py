"""An adapter that the router loads when it is asked for, as `--adapter-source` gives it."""

import re
from dataclasses import dataclass
from typing import Self

_SOURCE = re.compile(r"([^\s=,]+)\s*=\s*([^\s,][^,]*?)\s*(?:,\s*model\s*=\s*([^\s,]+))?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class AdapterSource:
    name: str
    path: str
    """As the engines see it: a folder in their pods, or a name on a model hub."""
    model: str | None = None
    """Its base model. None in a fleet that serves only one."""

    METAVAR = "NAME=PATH"
    SEPARATOR = r"(?i)[\s,]+(?!model\s*=)(?=[^\s,=]+\s*=)"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _SOURCE.fullmatch(text.strip())):
            raise ValueError(f"expected NAME=PATH or NAME=PATH,model=BASE, such as sql=/adapters/sql, not {text!r}")
        return cls(found[1], found[2], found[3])
