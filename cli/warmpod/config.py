"""Where settings come from: flags beat `WARMPOD_*` variables, which beat the YAML file."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from warmpod.options import Option, suggestion
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.text_files import lines_without_comments
from warmpod_proto.runtime.yaml_files import is_null, key_of, read_entries


class Given(NamedTuple):
    """An option's value as the user wrote it, and where."""

    texts: Sequence[str]
    where: str


def resolve(options: Sequence[Option], *sources: Mapping[str, Given]) -> dict[str, Any]:
    """The value of each option that was given, from the first source that has it."""
    values = {}
    for option in options:
        given = next((source[option.name] for source in sources if option.name in source), None)
        if given is not None:
            try:
                values[option.name] = option.read(given.texts)
            except ValueError as error:
                raise UsageError(f"{given.where}: {error}") from None
        elif option.required:
            raise UsageError(f"{option.name.upper() if option.positional else option.flag} is required. {option.help}")
    return values


def read_variables(options: Sequence[Option], environment: Mapping[str, str]) -> dict[str, Given]:
    # Other WARMPOD_* names are ignored: Kubernetes sets some for every Service whose name starts with warmpod.
    return {
        option.name: Given(_values(text, option), option.variable)
        for option in options
        if (text := environment.get(option.variable, "")).strip()
    }


def _values(text: str, option: Option) -> list[str]:
    """Spaces part a variable's values, unless their type knows where one ends."""
    if not option.repeated:
        return [text if option.positional else text.strip()]
    return _lines(text) if option.separator else [word for line in _lines(text) for word in line.split()]


def _lines(text: str) -> list[str]:
    """The values in a block of lines, which may have comments, and the dashes of a YAML list."""
    return [line.removeprefix("- ").strip() for line in lines_without_comments(text)]


def read_file(
    path: Path, options: Sequence[Option], tolerated: Collection[str] = (), unshared: Collection[str] = ()
) -> dict[str, Given]:
    """Reads a YAML file. Keys in `tolerated` belong to another command that shares the file.

    A key that only that command has shows that the file is its own. The `unshared` keys are then left to it too.
    """
    known, entries = {option.key: option for option in options}, read_entries(path)
    if any(key_of(key_node) not in known for key_node, _ in entries):
        known = {key: option for key, option in known.items() if key not in unshared}
    given: dict[str, Given] = {}
    first_lines: dict[str, int] = {}
    for key_node, value_node in entries:
        line = key_node.start_mark.line + 1
        written = str(key_node.value).strip()
        key, where = key_of(key_node), f"{path}, line {line}"
        if key in first_lines:
            raise UsageError(f"{where}: {written!r} is already set on line {first_lines[key]}")
        first_lines[key] = line
        if key in known:
            if not is_null(value_node):
                where = f"{where}, {written}"
                given[known[key].name] = Given(_texts(value_node, known[key], where), where)
        elif key not in tolerated:
            raise UsageError(f"{where}: unknown key {written!r}.{suggestion(key, [*known, *tolerated], cutoff=0)}")
    return given


def _texts(node: yaml.Node, option: Option, where: str) -> list[str]:
    def scalar(item: yaml.Node) -> str:
        if not isinstance(item, yaml.ScalarNode):
            raise UsageError(f"{where}: expected {option.metavar or 'true or false'}, written as after {option.flag}")
        return str(item.value).strip()

    if option.repeated and isinstance(node, yaml.SequenceNode):
        return [scalar(item) for item in node.value if not is_null(item)]
    if option.repeated and isinstance(node, yaml.ScalarNode) and node.style in ("|", ">"):
        return _lines(scalar(node))
    return [scalar(node)]
