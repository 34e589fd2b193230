"""Converts a body of Anthropic's Messages API into the chat that vLLM makes of it."""

from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct

from warmpod_indexer.tokens.conversation import BILLING_HEADER, choose_template, template_input
from warmpod_indexer.tokens.request import CannotRender, Fields, validated
from warmpod_indexer.tokens.template import ChatTemplates, Message

_EFFORTS = ("low", "medium", "high", "xhigh", "max")


class MessagesTool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        return self.input_schema if "type" in self.input_schema else self.input_schema | {"type": "object"}


class _ToolChange(Struct):
    name: str = ""
    definition: MessagesTool | None = None


class ContentBlock(Struct, gc=False):
    """Images are left out, since only the engine knows how many tokens one becomes."""

    type: Literal[
        "text",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
        "tool_addition",
        "tool_removal",
    ]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[dict[str, Any]] | None = None
    tool: _ToolChange | None = None


class MessageParam(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class _Thinking(Struct):
    type: str = "enabled"


class _OutputConfig(Struct):
    effort: str | None = None


class MessagesBody(Struct):
    messages: list[MessageParam]
    system: str | list[ContentBlock] | None = None
    tools: list[MessagesTool] | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None


def messages_as_chat(
    fields: Fields,
    templates: ChatTemplates,
    *,
    always_merges_system: bool = False,
    references_share_message: bool = False,
    thinking_off: tuple[str, ...] = ("disabled",),
) -> Fields:
    """The options are what releases differ in.

    With `always_merges_system`, later system messages join the first even if the template takes them.
    With `references_share_message`, a tool result's references and its text are one message instead of two.
    `thinking_off` lists the types of `thinking` that turn it off.
    """
    body = validated(fields, MessagesBody)
    system = body.system if isinstance(body.system, str) else _system_text(body.system or [])
    messages: list[Message] = []
    changes: list[ContentBlock] = []
    for message in body.messages:
        content = message.content
        if message.role == "system":
            changes += [] if isinstance(content, str) else [block for block in content if block.tool]
            if not (text := _system_text(content)):
                continue
            if not always_merges_system and _takes_later_system_messages(templates):
                messages.append({"role": "system", "content": text})
            else:
                system += text
        elif isinstance(content, str):
            messages.append({"role": message.role, "content": content})
        else:
            messages += _from_blocks(message.role, content, references_share_message)
    effort = body.output_config.effort if body.output_config else None
    if body.thinking and body.thinking.type in thinking_off:
        effort = _effort_without_thinking(templates)
    tools = _changed_tools(body.tools or [], changes) if changes else body.tools
    return {
        "messages": [{"role": "system", "content": system}, *messages] if system else messages,
        "tools": None if tools is None else list(map(_function, tools)),
        "reasoning_effort": effort,
        "chat_template_kwargs": fields.get("chat_template_kwargs"),
    }


def result_items(block: ContentBlock) -> list[Message]:
    """The texts and tool references of a `tool_result`, as a chat's content parts."""
    if not isinstance(block.content, list):
        return [{"type": "text", "text": block.content or ""}]
    parts = []
    for item in block.content:
        kind, text = item.get("type"), item.get("text", "")
        if kind == "image" or not isinstance(text, str):
            raise CannotRender("A tool result may hold only text here.", "messages")
        if kind == "text":
            parts.append({"type": "text", "text": text})
        elif kind == "tool_reference" and (name := item.get("tool_name") or item.get("name")):
            parts.append({"type": "tool_reference", "name": name})
    return parts


def tool_call(block: ContentBlock) -> Message:
    if not block.id:
        raise CannotRender("A `tool_use` block needs an `id`.", "messages")
    return {"id": block.id, "function": {"arguments": block.input or {}, "name": block.name or ""}, "type": "function"}


def _takes_later_system_messages(templates: ChatTemplates) -> bool:
    return all(choose_template(templates, has_tools).takes_later_system_messages for has_tools in (False, True))


def _system_text(content: str | list[ContentBlock]) -> str:
    texts = [content] if isinstance(content, str) else [block.text for block in content if block.type == "text"]
    return "".join([text for text in texts if text and not text.startswith(BILLING_HEADER)])


def _from_blocks(role: str, blocks: list[ContentBlock], references_share_message: bool) -> list[Message]:
    """A user's tool results become messages of their own, ahead of the rest of what the user said."""
    message: Message = {"role": role}
    results, texts, thoughts = [], [], []
    for block in blocks:
        kind = block.type
        if kind == "text" and block.text:
            texts.append(block.text)
        elif kind == "tool_use":
            message.setdefault("tool_calls", []).append(tool_call(block))
        elif kind == "tool_result" and role == "user":
            for content in _result_contents(block, references_share_message):
                results.append({"role": "tool", "tool_call_id": block.tool_use_id or "", "content": content})
        elif kind == "tool_result":
            texts.append(f"Tool result: {block.content or ''}")
        elif kind == "thinking" and block.thinking is not None:
            thoughts.append(block.thinking)
    if thoughts:
        message["reasoning"] = "".join(thoughts)
    if texts:
        message["content"] = texts[0] if len(texts) == 1 else [{"type": "text", "text": text} for text in texts]
    if texts or role == "assistant":
        results.append(message)
    return results


def _result_contents(block: ContentBlock, references_share_message: bool) -> list[str | list[Message]]:
    if isinstance(block.content, str):
        return [block.content]
    parts = result_items(block)
    text = "\n".join([part["text"] for part in parts if "text" in part])
    if not (references := [part for part in parts if "name" in part]):
        return [text]
    if references_share_message:
        return [[*references, {"type": "text", "text": text}] if text else references]
    return [text, references]


def _changed_tools(declared: list[MessagesTool], changes: list[ContentBlock]) -> list[MessagesTool]:
    """A tool that is removed and then added again keeps its place."""
    tools, removed = {tool.name: tool for tool in declared}, {}
    for block in changes:
        change = block.tool or _ToolChange()
        if (tool := change.definition or tools.get(change.name)) is None:
            raise CannotRender(f"A `{block.type}` block names a tool that is not in `tools`.", "messages")
        if block.type == "tool_addition" and change.definition is None:
            tool.defer_loading = None
        tools[tool.name], removed[tool.name] = tool, block.type == "tool_removal"
    return [tool for name, tool in tools.items() if not removed.get(name)]


def _function(tool: MessagesTool) -> Message:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function | {"strict": tool.strict, "defer_loading": tool.defer_loading}}


@lru_cache(maxsize=64)
def _effort_without_thinking(templates: ChatTemplates) -> str:
    """`none` if the template takes it and tells it from every other effort, else `low`."""

    def rendered(effort: str) -> str | None:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort}
        template, variables = template_input(chat, templates)
        try:
            return template.render(variables)
        except CannotRender:
            return None

    return "low" if rendered("none") in (None, *map(rendered, _EFFORTS)) else "none"
