"""The fields of a settings class, seen as options: their names, their help, and how their text is read."""

import dataclasses
import difflib
import math
import re
import types
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from warmpod_proto.runtime.settings import SWITCHES

_METAVARS = {int: "N", float: "X", Path: "PATH", str: "TEXT", bool: ""}
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    kind: Any
    """The type of one value."""
    help: str
    default: Any
    repeated: bool
    markers: frozenset[str]

    @property
    def key(self) -> str:
        return self.name.replace("_", "-")

    @property
    def flag(self) -> str:
        return f"--{self.key}"

    @property
    def variable(self) -> str:
        return f"WARMPOD_{self.name.upper()}"

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def positional(self) -> bool:
        return "positional" in self.markers

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    @property
    def separator(self) -> str | None:
        """A pattern for what stands between two values in one text, if their type has one."""
        return getattr(self.kind, "SEPARATOR", None)

    @property
    def description(self) -> str:
        choices = f" One of: {', '.join(self.choices)}." if self.choices else ""
        return self.help + choices + (" May be repeated." if self.repeated else "")

    @property
    def metavar(self) -> str:
        return "NAME" if self.choices else getattr(self.kind, "METAVAR", _METAVARS.get(self.kind, "TEXT"))

    @property
    def default_text(self) -> str:
        if self.required or self.default is None:
            return ""
        values = self.default if self.repeated else (self.default,)
        return " ".join(str(value).lower() if self.kind is bool else str(value) for value in values)

    def read(self, texts: Sequence[str]) -> Any:
        """The option's value. Raises `ValueError` with the cause."""
        if self.repeated:
            if self.separator:
                texts = [part for text in texts for part in re.split(self.separator, text.strip().rstrip(","))]
            return tuple(map(self._read_one, texts))
        if len(texts) != 1:
            raise ValueError(f"expected one value, not {len(texts)}")
        return self._read_one(texts[0])

    def _read_one(self, text: str) -> Any:
        if self.kind is str:
            if text and text[0] in _CURLY_QUOTES and text[-1] in _CURLY_QUOTES and not self.positional:
                raise ValueError("the value stands in curly quotes; use straight ones, or none")
            return text
        text = text.strip()
        if self.kind is bool:
            if text.lower() not in SWITCHES:
                raise ValueError(f"expected true or false, not {text!r}")
            return SWITCHES[text.lower()]
        if self.kind in (int, float):
            return self._read_number(text)
        if self.choices:
            if (choice := text.lower().replace("_", "-")) not in self.choices:
                raise ValueError(f"{text!r} is not one of {', '.join(self.choices)}.{suggestion(choice, self.choices)}")
            return choice
        return Path(text).expanduser() if self.kind is Path else self.kind.parse(text)

    def _read_number(self, text: str) -> float:
        try:
            number = int(text) if text.isdecimal() else float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or (self.kind is int and number != int(number)):
            raise ValueError(f"expected {'a whole number' if self.kind is int else 'a number'}, not {text!r}")
        if number < 0 or (number == 0 and "positive" in self.markers):
            raise ValueError(f"must be {'above 0' if 'positive' in self.markers else '0 or more'}, not {text}")
        return int(number) if self.kind is int else float(number)


def options_of(settings: type[Any]) -> list[Option]:
    """A class's options, its own before those of the groups that it inherits."""
    hints = typing.get_type_hints(settings, include_extras=True)
    fields = {
        field.name: field for field in dataclasses.fields(settings) if field.init and field.metadata.get("option", True)
    }
    declared = (name for base in settings.__mro__ for name in vars(base).get("__annotations__", ()) if name in fields)
    return [_option(fields[name], hints[name]) for name in dict.fromkeys(declared)]


def _option(field: dataclasses.Field[Any], hint: Any) -> Option:
    kind, help_text, *markers = typing.get_args(hint)
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        (kind,) = (member for member in typing.get_args(kind) if member is not types.NoneType)
    repeated = typing.get_origin(kind) is tuple
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return Option(
        field.name, typing.get_args(kind)[0] if repeated else kind, help_text, default, repeated, frozenset(markers)
    )


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
