"""The Jinja dialect of chat templates, as `transformers` defines it. Templates are not trusted."""

import json
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

DEADLINE = "warmpod_deadline"
"""The variable that holds the time, on the monotonic clock, at which a rendering gives up."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(("first", "last", "index", "index0", "length", "revindex", "revindex0"))
_KEY_OF_DICT = "{value}[{name!r}]", "is dict and {name!r} in {value}"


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


class _InliningGenerator(CodeGenerator):
    """`message.role`, `message["role"]` and `loop.first` are most of what a template does.

    They are plain data, so the compiled template reads them itself, and asks the sandbox for anything else. A test
    holds this to the sandbox's own answers.
    """

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in _LOOP_COUNTERS:
            self._inline(node.node, frame, "getattr", node.attr, "{value}.{name}", "is LoopContext")
        elif node.attr in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._inline(node.node, frame, "getattr", node.attr, *_KEY_OF_DICT)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(node.arg.value) is str:
            self._inline(node.node, frame, "getitem", node.arg.value, *_KEY_OF_DICT)
        else:
            super().visit_Getitem(node, frame)

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        """A template cannot write such a statement, so this is a check of the deadline."""
        self.writeline("if environment.clock() > ", node)
        self.visit(node.node, frame)
        self.write(": environment.give_up()")

    def _inline(self, owner: nodes.Expr, frame: Frame, method: str, name: str, access: str, condition: str) -> None:
        value = self.temporary_identifier()
        self.write(f"({access.format(value=value, name=name)} if type({value} := ")
        self.visit(owner, frame)
        self.write(f") {condition.format(value=value, name=name)} else environment.{method}({value}, {name!r}))")


class ChatEnvironment(ImmutableSandboxedEnvironment):
    code_generator_class = _InliningGenerator
    clock = time.monotonic

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_raise_exception, strftime_now=strftime_now)

    def with_deadline(self, source: str) -> Template:
        """Compiles a template whose loops and macros read the clock: some take time by the square of the messages."""
        tree = self.parse(source)
        for node in [*tree.find_all(nodes.For), *tree.find_all(nodes.Macro)]:
            check = nodes.ExprStmt(nodes.Name(DEADLINE, "load")).set_lineno(node.lineno)
            node.body.insert(0, check)  # type: ignore[attr-defined]
        return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Templates often ask for a key that a message lacks, which the sandbox finds out through two exceptions.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def give_up(self) -> NoReturn:
        raise OutOfTime


def bare_environment() -> ImmutableSandboxedEnvironment:
    """Without the functions and tags of `transformers`. Engines try a template out in this one."""
    return ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])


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
