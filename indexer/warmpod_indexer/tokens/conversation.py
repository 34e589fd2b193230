"""Reshapes a chat request as vLLM does before its template sees it."""

import json
from functools import lru_cache
from typing import Any

import msgspec

from warmpod_indexer.tokens.request import CannotRender, Fields, TooLargeToRender, switch
from warmpod_indexer.tokens.template import ChatTemplate, ChatTemplates, Message, TemplateInput

BILLING_HEADER = "x-anthropic-billing-header"
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
_PART_FIELDS = {"type", "closed", "uuid", "name", *_TEXT_FIELDS.values()}
_UNSET = (None, "auto")
# The parser holds the interpreter from start to end.
_MAX_ARGUMENT_VALUES = 100_000


def template_input(chat: Fields, templates: ChatTemplates, *, strips_billing_header: bool = True) -> TemplateInput:
    arguments = _template_arguments(chat)
    template = choose_template(templates, arguments["tools"] is not None)
    messages = _conversation(chat["messages"], template, strips_billing_header)
    return TemplateInput(template, arguments | {"messages": messages})


def choose_template(templates: ChatTemplates, has_tools: bool) -> ChatTemplate:
    """The processor's template is passed over for a chat with tools."""
    return templates.first("tool_use" if has_tools else "processor", "default")


def tokenize_chat_body(chat: Fields, templates: ChatTemplates) -> Fields:
    """The chat in the fewer fields that /tokenize has."""
    arguments = _template_arguments(chat)
    del arguments["tools"]
    body = {name: arguments.pop(name) for name in ("add_generation_prompt", "continue_final_message")}
    body["add_special_tokens"] = switch(chat, "add_special_tokens", False)
    body["chat_template_kwargs"] = {name: value for name, value in arguments.items() if value is not None}
    body["messages"] = [_for_tokenize(message, templates) for message in chat["messages"]]
    return body if chat.get("tools") is None else body | {"tools": chat["tools"]}


def has_media(messages: list[Any]) -> bool:
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    return any(_is_media(part) for content in contents if isinstance(content, list) for part in content)


def reasoning_of(message: Message) -> Any:
    return message.get("reasoning_content") if message.get("reasoning") is None else message["reasoning"]


def parsed_arguments(arguments: object) -> dict[str, Any]:
    """A tool call's arguments as an object. Whatever is no object counts as an empty one."""
    if isinstance(arguments, msgspec.Raw):
        raise TooLargeToRender
    if isinstance(arguments, str):
        if len(arguments) > _MAX_ARGUMENT_VALUES and sum(map(arguments.count, ",[{")) > _MAX_ARGUMENT_VALUES:
            raise CannotRender(f"A tool call's arguments hold over {_MAX_ARGUMENT_VALUES:,} JSON values.", "messages")
        try:
            arguments = json.loads(arguments)  # The engine's own parser, which takes NaN and any size of number.
        except (ValueError, RecursionError):
            return {}
    return arguments if isinstance(arguments, dict) else {}


def _template_arguments(fields: Fields) -> dict[str, Any]:
    """What the template gets beside the messages and special tokens."""
    given = fields.get("chat_template_kwargs") or {}
    if not isinstance(given, dict):
        raise CannotRender("`chat_template_kwargs` must be an object.", "chat_template_kwargs")
    if fields.get("chat_template") or given.get("chat_template"):
        raise CannotRender("A request may not bring its own chat template.", "chat_template")
    arguments = {"tools": shown_tools(fields.get("tools")), "documents": fields.get("documents")}
    if given:
        arguments |= {name: value for name, value in given.items() if value not in _UNSET}
    if fields.get("documents") is not None:
        arguments["documents"] = fields["documents"]
    if (effort := fields.get("reasoning_effort")) is not None:
        arguments["reasoning_effort"] = effort
        if "enable_thinking" not in given:
            arguments["enable_thinking"] = effort != "none"
    arguments["add_generation_prompt"] = switch(fields, "add_generation_prompt", True)
    arguments["continue_final_message"] = switch(fields, "continue_final_message", False)
    if arguments["add_generation_prompt"] and arguments["continue_final_message"]:
        raise CannotRender("`continue_final_message` needs `add_generation_prompt` false.", "continue_final_message")
    return arguments


def _conversation(messages: list[Any], template: ChatTemplate, strips_billing_header: bool) -> list[Message]:
    as_parts = template.wants_parts
    shaped = []
    has_developer = False
    for message in messages:
        if type(message) is not dict or type(role := message.get("role")) is not str:
            raise CannotRender("Each message must be an object with a `role`.", "messages")
        if role in ("user", "assistant") and len(message) == 2 and type(text := message.get("content")) is str:
            shaped.append({"role": role, "content": [{"type": "text", "text": text}] if as_parts else text})
        else:
            is_plain = type(text := message.get("content")) is str and not text.startswith(BILLING_HEADER)
            if role == "system" and strips_billing_header and not is_plain:
                message = message | {"content": _without_billing_header(_given_parts(message.get("content")))}
            shaped.append(_message(message, role, as_parts))
            has_developer |= role == "developer"
    return (
        _without_developer(shaped) if has_developer and not template.mentions("'developer'", '"developer"') else shaped
    )


def _for_tokenize(message: Any, templates: ChatTemplates) -> Any:
    if not isinstance(message, dict):
        return message
    if (reasoning := reasoning_of(message)) is not None:
        message = message | {"reasoning": reasoning}  # Only the chat route reads `reasoning_content`.
    if isinstance(calls := message.get("tool_calls"), list):
        message = message | {"tool_calls": [_with_text_arguments(call, templates) for call in calls]}
    return message


def _with_text_arguments(call: Any, templates: ChatTemplates) -> Any:
    """A call from another API has its arguments parsed already, and /tokenize takes them only as text."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), dict):
        return call
    if next(iter(function)) != "arguments" and _shows_order_of_call_keys(templates):
        raise CannotRender("/tokenize would put the keys of a tool call in another order.", "messages")
    return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}


@lru_cache(maxsize=64)
def _shows_order_of_call_keys(templates: ChatTemplates) -> bool:
    def rendered(function: Message) -> str:
        call = {"id": "call00001", "function": function, "type": "function"}
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
        template, variables = template_input({"messages": messages, "tools": [{"function": {"name": "f"}}]}, templates)
        return template.render(variables)

    try:
        return rendered({"name": "f", "arguments": {}}) != rendered({"arguments": {}, "name": "f"})
    except CannotRender:
        return False


def _message(message: Message, role: str, as_parts: bool) -> Message:
    shaped: Message = {"role": role, "content": _content(message.get("content"), role, as_parts)}
    if role == "assistant":
        if calls := message.get("tool_calls"):
            shaped["tool_calls"] = list(map(_tool_call, _listed(calls, "tool_calls")))
        if (reasoning := reasoning_of(message)) is not None:
            shaped["reasoning"] = shaped["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in message:
        shaped["tool_call_id"] = message["tool_call_id"]
    for name in ("name", "task"):
        if isinstance(message.get(name), str):
            shaped[name] = message[name]
    if role == "developer":
        shaped["tools"] = message.get("tools")
    return shaped


def _content(content: object, role: str, as_parts: bool) -> str | list[Message]:
    if isinstance(content, str) and (role == "tool" or not as_parts):
        return content
    parts = list(map(_part, _given_parts(content)))
    if not as_parts:
        return "\n".join(filter(None, (part["text" if "text" in part else "name"] for part in parts)))
    return _joined(parts) if role == "tool" and all("text" in part for part in parts) else parts


def _is_media(part: object) -> bool:
    return isinstance(part, dict) and str(part.get("type")) not in _TEXT_FIELDS and part.get("type") != "tool_reference"


def _given_parts(content: object) -> list[Any]:
    return [] if content is None else [content] if isinstance(content, str) else _listed(content, "content")


def _part(part: object) -> Message:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if _is_media(part) and isinstance(part, dict):
        # Only the engine knows how many tokens an image, a clip or a sound becomes.
        raise CannotRender(f"Content of type {str(part.get('type'))[:40]!r} is not supported.", "messages")
    if not isinstance(part, dict) or not isinstance(text := part.get(_TEXT_FIELDS.get(part["type"], "name")), str):
        raise CannotRender("Each content part must be an object with a `type` and its text.", "messages")
    if part["type"] == "tool_reference":
        return {"type": "tool_reference", "name": text}
    return {"type": "text", "text": text} | {key: part[key] for key in part if key not in _PART_FIELDS}


def _joined(parts: list[Message]) -> str:
    return "\n".join(part["text"] for part in parts if "text" in part)


def _without_billing_header(parts: list[Any]) -> list[Any]:
    """Some clients start the system prompt with a line that differs on every request."""
    kept = []
    for part in parts:
        text = part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part
        if not isinstance(text, str) or not text.startswith(BILLING_HEADER):
            kept.append(part)
        elif rest := text.partition("\n")[2]:
            kept.append(part | {"text": rest} if isinstance(part, dict) else rest)
    return kept


def _without_developer(messages: list[Message]) -> list[Message]:
    """For a template without that role, all developer and system messages become one system message, in front."""
    system = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(system) == 1 and system[0] is messages[0]:
        return [{key: value for key, value in system[0].items() if key != "tools"} | {"role": "system"}, *others]
    contents = (message["content"] for message in system)
    texts = (content if isinstance(content, str) else _joined(content) for content in contents)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _tool_call(call: object) -> Message:
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        raise CannotRender("Each of `tool_calls` must be an object with a `function`.", "messages")
    parsed = {"arguments": parsed_arguments(function.get("arguments"))}
    if "id" in call and "type" in call and "name" in function and isinstance(function.get("arguments"), str):
        # A call with all that OpenAI requires comes out of vLLM's validation in the order of OpenAI's types.
        call, function = dict.fromkeys(("id", "function", "type")) | call, parsed | function
    return call | {"function": function | parsed}


def shown_tools(tools: object) -> list[Message] | None:
    return None if tools is None else list(map(_tool, _listed(tools, "tools")))


def _tool(tool: object) -> Message:
    """Templates print tools as JSON, so the keys and their order count."""
    if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
        raise CannotRender("Each of `tools` must be an object with a `function`.", "tools")
    shaped = {key: function.get(key) for key in ("name", "description", "parameters")}
    deferred = {} if tool.get("defer_loading") is None else {"defer_loading": tool["defer_loading"]}
    shaped |= {key: function[key] for key in ("strict", "defer_loading") if function.get(key) is not None}
    return {"type": "function", "function": shaped | deferred | shaped} | deferred


def _listed(value: object, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise CannotRender(f"`{name}` must be a list.", "tools" if name == "tools" else "messages")
    return value
