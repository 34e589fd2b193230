"""A model's chat templates."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from warmpod_indexer.tokens.content_format import content_loops, loops_over_content
from warmpod_indexer.tokens.request import CannotRender, TooLargeToRender
from warmpod_indexer.tokens.sandbox import DEADLINE, ChatEnvironment, OutOfTime, bare_environment, strftime_now

Message = dict[str, Any]

# Python keeps up to 4 bytes a character, and a template copies its text several times.
MAX_CHARACTERS = 2**23
# Marks where the final message ends. The space shows whether the template trims it.
_END_MARK = "END_OF_THE_FINAL_MESSAGE "
_TRIAL_TEXT = "A_LATER_SYSTEM_MESSAGE"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """Raises `jinja2.TemplateError` if the source is no template. Compiling is slow, so all of it is done here."""
        environment = ChatEnvironment()
        tree = environment.parse(source)
        self.source = source
        self.wants_parts = loops_over_content(tree)
        self.content_loops = content_loops(tree)
        self._mentions: dict[tuple[str, ...], bool] = {}
        trial = _with_later_system_message(source)
        self.takes_later_system_messages = trial is not None
        self.prints_later_system_messages = _TRIAL_TEXT in (trial or "")
        self._globals = {**environment.globals, **special_tokens}
        self._template = environment.with_deadline(source)

    def mentions(self, *words: str) -> bool:
        """Whether its source holds any of the words. Callers pass a fixed few, so the answers are kept."""
        if words not in self._mentions:
            self._mentions[words] = any(word in self.source for word in words)
        return self._mentions[words]

    def render(self, variables: Mapping[str, Any], deadline: float = math.inf, days_ahead: int = 0) -> str:
        """Raises `CannotRender`, or `OutOfTime` once the monotonic clock passes `deadline`."""
        variables = {**self._globals, **variables, DEADLINE: deadline}
        if days_ahead:
            variables["strftime_now"] = partial(strftime_now, days_ahead=days_ahead)
        if continues := variables.pop("continue_final_message", False):
            variables["messages"] = _with_end_mark(variables["messages"])
        pieces, length = [], 0
        try:
            for piece in self._template.root_render_func(self._template.new_context(variables, shared=True)):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_CHARACTERS:
                    raise TooLargeToRender
        except (OutOfTime, TooLargeToRender):
            raise
        except Exception as error:  # A template can raise anything.
            raise CannotRender(f"The chat template refused the messages: {str(error)[:200]}", "messages") from None
        text = "".join(pieces)
        return _up_to_mark(text) if continues else text


class TemplateInput(NamedTuple):
    template: ChatTemplate
    variables: dict[str, Any]


class ChatTemplates:
    def __init__(self, named: Mapping[str, ChatTemplate]) -> None:
        """The names are `default` and `tool_use`, as on the Hub, and `processor` for that of chat_template.json."""
        self._named = named
        self.sources = "".join(template.source for template in named.values())
        self.print_date = "strftime_now" in self.sources

    def first(self, *names: str) -> ChatTemplate:
        """The first of them that the model has. Raises `CannotRender` if it has none."""
        for name in names:
            if template := self._named.get(name):
                return template
        raise CannotRender("This model has no chat template. Use /v1/completions.", "messages")


NO_TEMPLATES = ChatTemplates({})


def _with_later_system_message(source: str) -> str | None:
    """The trial by which engines find out whether a system message may follow a user's. None if it is refused."""
    turns = (("system", "t"), ("user", "t"), ("system", _TRIAL_TEXT), ("user", "t"))
    messages = [{"role": role, "content": text} for role, text in turns]
    try:
        return bare_environment().from_string(source).render(messages=messages, add_generation_prompt=False)
    except Exception:  # A template can raise anything.
        return None


def _with_end_mark(messages: list[Message]) -> list[Message]:
    content = messages[-1]["content"] if messages else None
    if isinstance(content, str):
        content += _END_MARK
    elif content and "text" in content[-1]:
        content = [*content[:-1], content[-1] | {"text": content[-1]["text"] + _END_MARK}]
    else:
        raise CannotRender("The final message has no text to continue.", "continue_final_message")
    return [*messages[:-1], messages[-1] | {"content": content}]


def _up_to_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise CannotRender("The chat template leaves out the message to continue.", "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()
