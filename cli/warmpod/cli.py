"""The `warmpod` command line, built from the commands' settings classes."""

import dataclasses
import io
import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NoReturn

from cyclopts import App, CycloptsError, Parameter

from warmpod.commands import COMMANDS, Command
from warmpod.config import Given, read_file, read_variables, resolve
from warmpod.logs import LogSettings, configure_logging
from warmpod.options import Option, options_of
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.tuning import collect_garbage_seldom

_USAGE_STATUS = 2
_INTERRUPTED_STATUS = 130
_CONFIG = Option("config", Path, "A YAML file with any of these options as keys.", None, False, frozenset())


def main() -> NoReturn:
    collect_garbage_seldom()
    # gRPC's core reads this on import, and would write lines in a format of its own at each failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's name may not fit the terminal's encoding.
    try:
        try:
            sys.exit(run(sys.argv[1:]))
        except ExceptionGroup as group:
            # A start-up failure inside a task group is still one line.
            raise _first_usage_error(group) or group from None
    except (UsageError, CycloptsError) as error:
        print(f"warmpod: {error}", file=sys.stderr)
        sys.exit(_USAGE_STATUS)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_STATUS)


def _first_usage_error(error: BaseException) -> UsageError | None:
    if isinstance(error, ExceptionGroup):
        return next(filter(None, map(_first_usage_error, error.exceptions)), None)
    return error if isinstance(error, UsageError) else None


def run(arguments: Sequence[str]) -> int:
    app = App(
        name="warmpod",
        help="A KV-cache-aware router and indexer for LLM fleets.",
        version=lambda: version("warmpod"),
        help_format="plaintext",
    )
    commands: dict[object, Command] = {}
    for position, (name, command) in enumerate(COMMANDS.items()):
        # Only the chosen command's settings are imported.
        chosen = name in arguments[:1] or (name in arguments and arguments[0].startswith("-"))
        options = [*command_options(command), _CONFIG] if chosen else []
        flags_class = _flags_class(options)
        commands[flags_class] = command
        app.command(flags_class, name=name, help=command.summary, sort_key=position)
        arguments = _with_dash_as_value(arguments, options)
    handler, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False, verbose=False)
    if handler in commands:
        return _start(commands[handler], bound.arguments)
    handler(*bound.args, **bound.kwargs)  # --help or --version.
    return 0


def _with_dash_as_value(arguments: Sequence[str], options: Sequence[Option]) -> list[str]:
    """cyclopts takes a lone `-` for a flag. Were leading hyphens allowed, a misspelt flag would pass for a value."""
    words = list(arguments)
    flag = next((option.flag for option in options if "stdin" in option.markers), None)
    if flag and "-" in words and "--" not in words[: (at := words.index("-"))]:
        start = at - 1 if words[at - 1] == flag else at
        words[start : at + 1] = [f"{flag}=-"]
    return words


def load_settings(command: Command, flags: Mapping[str, Given], environment: Mapping[str, str]) -> tuple[Any, Any]:
    """The command's own settings, and its log settings."""
    options = command_options(command)
    sources = [flags, read_variables([_CONFIG, *options], environment)]
    if path := resolve([_CONFIG], *sources).get("config"):
        other = COMMANDS.get(command.shares_config_with or "")
        tolerated = {option.key for option in command_options(other)} if other else ()
        sources.append(read_file(path, options, tolerated, command.unshared_keys))
    values = resolve(options_of(kind := command.settings_class()), *sources)
    if hasattr(kind, "given"):
        values["given"] = frozenset(values)
    return kind(**values), LogSettings(**resolve(options_of(LogSettings), *sources))


def command_options(command: Command) -> list[Option]:
    return [*options_of(command.settings_class()), *options_of(LogSettings)]


def _flags_class(options: Sequence[Option]) -> type:
    """A dataclass that shows `options` to cyclopts. It takes every value as text."""
    return dataclasses.make_dataclass("Flags", [_field(option) for option in options])


def _start(command: Command, typed: Mapping[str, object]) -> int:
    flags = {
        option.name: Given(value if isinstance(value, list) else [str(value)], option.flag)
        for option in [*command_options(command), _CONFIG]
        if (value := typed.get(option.name)) is not None
    }
    load = partial(load_settings, command, flags, os.environ)
    settings, log_settings = load()
    configure_logging(log_settings)
    return command.serve(load) if command.server else command.run(settings)


def _field(option: Option) -> tuple[str, Any, Any]:
    notes = [
        "[required]" if option.required else "",
        f"[default: {option.default_text}]" if option.default_text else "",
    ]
    described = Parameter(
        name=option.flag,
        help=" ".join(filter(None, [option.description, *notes])),
        metavar=option.metavar or None,
        negative=f"--no-{option.key}" if option.kind is bool else (),
        show_default=False,
        json_list=False,
    )
    text_type: Any = bool if option.kind is bool else list[str] if option.repeated else str
    field = dataclasses.field(default=None, kw_only=not option.positional)
    return option.name, Annotated[text_type | None, described], field
