"""Reads `--tenants-file`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.yaml_files import is_null, key_of, read_entries
from warmpod_router.scheduling.messages import TenantShare

DEFAULT = "default"
LONGEST_NAME = 128
_BOOLEANS = yaml.SafeLoader.bool_values


@dataclass(frozen=True, kw_only=True)
class Tenant:
    name: str
    line: int = 0
    key_file: Path | None = None
    priority: int = 0
    weight: float = 1.0
    max_in_flight: int | None = None
    tokens_per_minute: int | None = None
    models: frozenset[str] | None = None
    isolate_cache: bool = False

    @cached_property
    def share(self) -> TenantShare:
        return TenantShare(self.name, self.priority, self.weight)

    def may_use(self, model: str | None) -> bool:
        return self.models is None or model in self.models


def read_tenants(path: Path) -> dict[str, Tenant]:
    """By name. Raises `UsageError` with the line and the cause."""
    tenants: dict[str, Tenant] = {}
    for key, value in _unique(path, read_entries(path), key_of):
        if key_of(key) == "tenants":
            for name, fields in _unique(path, _mapping(path, value, "a name, a colon and its fields"), _text):
                tenants[_text(name)] = _tenant(path, name, fields)
        elif not key_of(key).startswith("x-"):  # Such a key may hold anchors.
            raise _mistake(path, key, f"unknown key {_text(key)!r}. Tenants stand, indented, under `tenants:`")
    if not tenants:
        raise UsageError(f"{path} names no tenant. List them under `tenants:`")
    return tenants


def _tenant(path: Path, name: yaml.Node, node: yaml.Node) -> Tenant:
    if not (0 < len(_text(name)) <= LONGEST_NAME and _text(name).isprintable() and isinstance(name, yaml.ScalarNode)):
        raise _mistake(path, name, f"a tenant's name is 1 to {LONGEST_NAME} printable characters")
    fields: dict[str, Any] = {}
    for key, value in _fields(path, node):
        if (read := _READERS.get(key_of(key))) is None:
            raise _mistake(path, key, f"unknown field {_text(key)!r}. A tenant has {', '.join(_READERS)}")
        try:
            fields[key_of(key).replace("-", "_")] = None if is_null(value) else read(value)
        except ValueError as error:
            raise _mistake(path, key, f"{_text(key)} of {_text(name)!r}: {error}") from None
    if key_file := fields.get("key_file"):
        fields["key_file"] = path.parent / key_file
    given = {field: value for field, value in fields.items() if value is not None}
    return Tenant(name=_text(name), line=name.start_mark.line + 1, **given)


def _fields(path: Path, node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
    """Those that `<<` merges in come first, so that the tenant's own replace them."""
    entries = list(_unique(path, _mapping(path, node, "fields such as `priority: 10`"), key_of))
    merged = yaml.MappingNode("", [(key, value) for key, value in entries if key_of(key) == "<<"])
    try:
        yaml.SafeLoader("").flatten_mapping(merged)
    except (yaml.YAMLError, RecursionError):
        raise _mistake(path, node, "`<<` takes an anchor of fields") from None
    return [*merged.value, *((key, value) for key, value in entries if key_of(key) != "<<")]


def _mapping(path: Path, node: yaml.Node, expected: str) -> list[tuple[yaml.Node, yaml.Node]]:
    if not (is_null(node) or isinstance(node, yaml.MappingNode)):
        raise _mistake(path, node, f"expected {expected}, with a space after each colon")
    return [] if is_null(node) else list(node.value)


def _unique(
    path: Path, entries: list[tuple[yaml.Node, yaml.Node]], name_of: Callable[[yaml.Node], str]
) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    lines: dict[str, int] = {}
    for key, value in entries:
        if name_of(key) in lines:
            raise _mistake(path, key, f"{_text(key)!r} is already set on line {lines[name_of(key)]}")
        lines[name_of(key)] = key.start_mark.line + 1
        yield key, value


def _mistake(path: Path, node: yaml.Node, cause: str) -> UsageError:
    return UsageError(f"{path}, line {node.start_mark.line + 1}: {cause}")


def _text(node: yaml.Node) -> str:
    return node.value.strip() if isinstance(node.value, str) else "..."


def _number(node: yaml.Node, expected: str, holds: Callable[[float], bool]) -> float:
    try:
        number = float(_text(node))
    except ValueError:
        number = math.nan
    if not (math.isfinite(number) and holds(number)):
        raise ValueError(f"expected {expected}, not {_text(node)!r}")
    return number


def _priority(node: yaml.Node) -> int:
    return int(_number(node, "a whole number", lambda number: number.is_integer() and abs(number) < 2**31))


def _limit(node: yaml.Node) -> int:
    return int(_number(node, "a whole number from 1", lambda number: number.is_integer() and 1 <= number < 2**40))


def _weight(node: yaml.Node) -> float:
    return _number(node, "a number from 0.001 to 1000000", lambda number: 1e-3 <= number <= 1e6)


def _switch(node: yaml.Node) -> bool:
    if (value := _BOOLEANS.get(_text(node).lower())) is None:
        raise ValueError(f"expected true or false, not {_text(node)!r}")
    return value


def _file(node: yaml.Node) -> Path:
    if not isinstance(node, yaml.ScalarNode) or not _text(node):
        raise ValueError("expected the path of a file of keys")
    return Path(_text(node)).expanduser()


def _models(node: yaml.Node) -> frozenset[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError("expected a list of names, such as [qwen, llama]")
    if not (names := frozenset(name for item in items for name in _text(item).replace(",", " ").split())):
        raise ValueError("an empty list would allow no model. To allow all, leave the field out")
    return names


_READERS: dict[str, Callable[[yaml.Node], object]] = {
    "key-file": _file,
    "priority": _priority,
    "weight": _weight,
    "max-in-flight": _limit,
    "tokens-per-minute": _limit,
    "models": _models,
    "isolate-cache": _switch,
}
