"""A model's chat template."""

from collections.abc import Collection, Mapping
from typing import Any

from jinja2 import nodes

from warmpod_indexer.tokens.conversation import Message, conversation
from warmpod_indexer.tokens.request import CannotRender
from warmpod_indexer.tokens.sandbox import ChatEnvironment

# Marks where the final message ends. The space shows whether the template trims it.
_END_MARK = "END_OF_THE_FINAL_MESSAGE "


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """Raises `jinja2.TemplateError` if the source is no template."""
        environment = ChatEnvironment()
        self.source = source
        self._special_tokens = special_tokens
        self._as_parts = _loops_over_content(environment.parse(source))
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._template = environment.from_string(source)
        self._template.globals = dict(self._template.globals)  # A ChainMap, which each rendering would flatten.

    def render(self, messages: list[Any], arguments: Mapping[str, Any]) -> str:
        shaped = conversation(messages, as_parts=self._as_parts, knows_developer=self._knows_developer)
        variables = {**self._special_tokens, **arguments, "messages": shaped}
        continues = variables.pop("continue_final_message", False)
        if continues:
            shaped[-1] = _marked(shaped[-1])
        try:
            text = self._template.render(variables)
        except Exception as error:  # A template can raise anything.
            raise CannotRender(f"The chat template refused the messages: {str(error)[:200]}", "messages") from None
        return _up_to_mark(text) if continues else text


def _marked(message: Message) -> Message:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": content + _END_MARK}
    if not content:
        raise CannotRender("The final message has no text to continue.", "continue_final_message")
    return message | {"content": [*content[:-1], content[-1] | {"text": content[-1]["text"] + _END_MARK}]}


def _up_to_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise CannotRender("The chat template leaves out the message to continue.", "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


def _loops_over_content(tree: nodes.Template) -> bool:
    """Whether vLLM would take the template for one that wants content as a list of parts."""
    lists = {"messages"}
    assignments = [(node.target, node.node) for node in tree.find_all(nodes.Assign)]
    while aliases := {to.name for to, of in assignments if isinstance(to, nodes.Name) and _names(of, lists)} - lists:
        lists |= aliases
    loops = list(tree.find_all(nodes.For))
    items = {loop.target.name for loop in loops if isinstance(loop.target, nodes.Name) and _names(loop.iter, lists)}

    # The variables that hold a message's content: in a macro, the parameters that it is passed to.
    holders: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        parameters = set()
        for call in tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
                passed = [*zip((name.name for name in macro.args), call.args, strict=False)]
                passed += [(keyword.key, keyword.value) for keyword in call.kwargs]
                parameters |= {name for name, value in passed if _is_content(value, items)}
        holders |= {id(loop): parameters for loop in macro.find_all(nodes.For)}
    return any(
        _is_content(loop.iter, items)
        or (isinstance(loop.iter, nodes.Name) and loop.iter.name in holders.get(id(loop), {"content"}))
        for loop in loops
    )


def _unwrapped(node: nodes.Node | None) -> nodes.Node | None:
    """`x` of `x | filter`, `x is test` and `x[1:]`."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def _names(node: nodes.Node, names: Collection[str]) -> bool:
    return isinstance(inner := _unwrapped(node), nodes.Name) and inner.name in names


def _is_content(node: nodes.Node, messages: Collection[str]) -> bool:
    match _unwrapped(node):
        case nodes.Getattr(node=nodes.Name(name=name), attr="content"):
            return name in messages
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value="content")):
            return name in messages
    return False
