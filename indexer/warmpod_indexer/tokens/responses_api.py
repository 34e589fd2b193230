"""Converts a body of OpenAI's Responses API into the chat that vLLM makes of it."""

from collections.abc import Iterator
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from warmpod_indexer.tokens.conversation import parsed_arguments
from warmpod_indexer.tokens.request import CannotRender, Fields, validated
from warmpod_indexer.tokens.template import ChatTemplates, Message

# The engine prints this into the prompt, so each word and the order of the keys count.
_CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


class InputItem(Struct, gc=False):
    type: str = "message"
    role: str | None = None
    content: str | list[dict[str, Any]] | None = None
    status: str | None = None
    phase: str | None = None
    summary: list[dict[str, Any]] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[dict[str, Any]] | None = None


class ResponsesTool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    tools: "list[ResponsesTool]" = []


class _Reasoning(Struct):
    effort: str | UnsetType | None = UNSET


class ResponsesBody(Struct):
    input: str | list[InputItem]
    instructions: str | None = None
    tools: list[ResponsesTool] | None = None
    reasoning: _Reasoning | None = None
    truncation: str | None = "disabled"

    @property
    def items(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input


def responses_as_chat(fields: Fields, _: ChatTemplates, *, unknown_tools: tuple[str, ...] = ()) -> Fields:
    """`unknown_tools` lists the types of tool that the engine shows to the model in a way that is not followed here."""
    body = validated(fields, ResponsesBody)
    items = body.items
    if any(tool.type in unknown_tools for tool in body.tools or ()):
        raise CannotRender("One of `tools` is of a type that is not supported.", "tools")
    messages: list[Message] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in items:
        _add_item(item, messages)
    continues = any(
        item.type in ("message", "reasoning") and item.status in ("in_progress", "incomplete") for item in items[-1:]
    )
    return {
        "messages": messages,
        "tools": list(_functions(body.tools)) if body.tools else None,
        "reasoning_effort": (body.reasoning.effort or None) if body.reasoning else None,
        "chat_template_kwargs": fields.get("chat_template_kwargs"),
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
        "add_special_tokens": True,
        "truncate_prompt_tokens": None if body.truncation == "disabled" else -1,
        "max_tokens": fields.get("max_output_tokens"),
    }


def _add_item(item: InputItem, messages: list[Message]) -> None:
    kind = item.type
    if kind in ("function_call", "custom_tool_call"):
        _assistant_message(messages).setdefault("tool_calls", []).append(_tool_call(item))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
    elif kind == "reasoning" and not item.encrypted_content:
        _assistant_message(messages, "reasoning")["reasoning"] = _first_text(item.content or item.summary or "")
    elif item.role == "assistant":
        _assistant_message(messages, "content")["content"] = _first_text(item.content)
    elif item.role:
        messages.append({"role": item.role, "content": item.content})
    else:
        raise CannotRender(f"An item of type {kind[:40]!r} is not supported.", "input")


def _assistant_message(messages: list[Message], without: str | None = None) -> Message:
    """The last message, if it is the assistant's and does not have the key `without` yet. Otherwise a new one."""
    if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _first_text(content: str | list[dict[str, Any]] | None) -> str:
    text = content[0].get("text") if content and isinstance(content, list) else content
    if not isinstance(text, str):
        raise CannotRender("An item from the assistant must start with a text.", "input")
    return text


def _tool_call(item: InputItem) -> Message:
    if item.type == "custom_tool_call":
        function = {"name": item.name, "arguments": {"input": item.input or ""}}
    else:
        name = f"{item.namespace}__{item.name}" if item.namespace else item.name
        function = {"name": name, "arguments": parsed_arguments(item.arguments)}
    return {"id": item.call_id, "function": function, "type": "function"}


def _functions(tools: list[ResponsesTool], prefix: str = "") -> Iterator[Message]:
    for tool in tools:
        if tool.type == "namespace":
            yield from _functions([inner for inner in tool.tools if inner.type == "function"], f"{tool.name}__")
        elif tool.type in ("function", "custom"):
            function: Message = {"name": prefix + tool.name, "description": tool.description}
            if tool.type == "custom":
                function["parameters"] = _CUSTOM_TOOL_PARAMETERS
            else:
                function |= {"parameters": tool.parameters, "strict": tool.strict, "defer_loading": tool.defer_loading}
            yield {"type": "function", "function": function}
