"""The Jinja dialect of chat templates, as `transformers` defines it. Templates are not trusted."""

import json
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

DEADLINE = "warmpod_deadline"
"""The variable that holds the time, on the monotonic clock, at which a rendering gives up."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(("first", "last", "index", "index0", "length", "revindex", "revindex0"))


class OutOfTime(Exception):
    """A rendering has passed its deadline."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


class ChatEnvironment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _to_json
        self.filters["check_deadline"] = _check_deadline
        self.globals.update(raise_exception=_raise_exception, strftime_now=strftime_now)

    def with_deadline(self, source: str) -> Template:
        """Compiles a template whose loops and macros read the clock: some take time by the square of the messages."""
        tree = self.parse(source)
        for node in [*tree.find_all(nodes.For), *tree.find_all(nodes.Macro)]:
            check = nodes.Filter(nodes.Name(DEADLINE, "load"), "check_deadline", [], [], None, None)
            node.body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))  # type: ignore[attr-defined]
        return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` and `loop.first` are most of what a template does. They are plain data, so the sandbox's
        # slow checks are skipped for them. A test holds this to the sandbox's own answers.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def bare_environment() -> ImmutableSandboxedEnvironment:
    """Without the functions and tags of `transformers`. Engines try a template out in this one."""
    return ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise OutOfTime


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would sort keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def strftime_now(pattern: str, days_ahead: int = 0) -> str:
    return (datetime.now() + timedelta(days_ahead)).strftime(pattern)
