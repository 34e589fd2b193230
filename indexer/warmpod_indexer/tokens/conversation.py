"""Reshapes a chat request as vLLM does before its template sees it."""

import json
from typing import Any

from warmpod_indexer.tokens.json_limits import MAX_VALUES
from warmpod_indexer.tokens.request import CannotRender, InferenceRequest

Message = dict[str, Any]

BILLING_HEADER = "x-anthropic-billing-header"
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
_PART_FIELDS = {"type", "closed", "uuid", *_TEXT_FIELDS.values()}
_UNSET = (None, "auto")


def template_arguments(request: InferenceRequest) -> dict[str, Any]:
    """What the template gets beside the messages and special tokens."""
    fields = request.fields
    given = fields.get("chat_template_kwargs") or {}
    if not isinstance(given, dict):
        raise CannotRender("`chat_template_kwargs` must be an object.", "chat_template_kwargs")
    if fields.get("chat_template") or given.get("chat_template"):
        raise CannotRender("A request may not bring its own chat template.", "chat_template")
    arguments = {"tools": _tools(fields.get("tools")), "documents": fields.get("documents")}
    if given:
        arguments |= {name: value for name, value in given.items() if value not in _UNSET}
    if fields.get("documents") is not None:
        arguments["documents"] = fields["documents"]
    if (effort := fields.get("reasoning_effort")) is not None:
        arguments["reasoning_effort"] = effort
        if "enable_thinking" not in given:
            arguments["enable_thinking"] = effort != "none"
    arguments["add_generation_prompt"] = request.switch("add_generation_prompt", True)
    arguments["continue_final_message"] = request.switch("continue_final_message", False)
    if arguments["add_generation_prompt"] and arguments["continue_final_message"]:
        raise CannotRender("`continue_final_message` needs `add_generation_prompt` false.", "continue_final_message")
    return arguments


def conversation(messages: list[Any], *, as_parts: bool, knows_developer: bool) -> list[Message]:
    """With `as_parts`, each message's content is a list of text parts. Otherwise it is one text."""
    shaped = []
    has_developer = False
    for message in messages:
        if type(message) is not dict or type(role := message.get("role")) is not str:
            raise CannotRender("Each message must be an object with a `role`.", "messages")
        if role in ("user", "assistant") and len(message) == 2 and type(text := message.get("content")) is str:
            shaped.append({"role": role, "content": [{"type": "text", "text": text}] if as_parts else text})
        else:
            shaped.append(_message(message, role, as_parts))
            has_developer |= role == "developer"
    return _without_developer(shaped) if has_developer and not knows_developer else shaped


def has_media(messages: list[Any]) -> bool:
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    return any(_is_media(part) for content in contents if isinstance(content, list) for part in content)


def reasoning_of(message: Message) -> Any:
    return message.get("reasoning_content") if message.get("reasoning") is None else message["reasoning"]


def _message(message: Message, role: str, as_parts: bool) -> Message:
    parts = _parts(message.get("content"))
    if role == "system":
        parts = _without_billing_header(parts)
    shaped: Message = {"role": role, "content": parts if as_parts and role != "tool" else _joined(parts)}
    if role == "assistant":
        if calls := message.get("tool_calls"):
            shaped["tool_calls"] = list(map(_tool_call, _listed(calls, "tool_calls")))
        if (reasoning := reasoning_of(message)) is not None:
            shaped = {"thinking": reasoning, **shaped, "reasoning": reasoning, "reasoning_content": reasoning}
    elif role == "tool" and message.get("tool_call_id") is not None:
        shaped["tool_call_id"] = message["tool_call_id"]
    shaped |= {name: message[name] for name in ("name", "task") if isinstance(message.get(name), str)}
    if role == "developer" and message.get("tools") is not None:
        shaped["tools"] = message["tools"]
    return shaped


def _is_media(part: object) -> bool:
    return isinstance(part, dict) and str(part.get("type")) not in _TEXT_FIELDS and part.get("type") != "tool_reference"


def _parts(content: object) -> list[Message]:
    parts = []
    for part in [] if content is None else [content] if isinstance(content, str) else _listed(content, "content"):
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        elif _is_media(part):
            # Only the engine knows how many tokens an image, a clip or a sound becomes.
            raise CannotRender(f"Content of type {str(part.get('type'))[:40]!r} is not supported.", "messages")
        elif isinstance(part, dict) and isinstance(text := part.get(_TEXT_FIELDS.get(part["type"])), str):
            parts.append({"type": "text", "text": text} | {key: part[key] for key in part if key not in _PART_FIELDS})
        else:
            raise CannotRender("Each content part must be an object with a `type` and its text.", "messages")
    return parts


def _joined(parts: list[Message]) -> str:
    return "\n".join(part["text"] for part in parts if part["text"])


def _without_billing_header(parts: list[Message]) -> list[Message]:
    """Some clients start the system prompt with a line that differs on every request."""
    kept = []
    for part in parts:
        if not part["text"].startswith(BILLING_HEADER):
            kept.append(part)
        elif rest := part["text"].partition("\n")[2]:
            kept.append(part | {"text": rest})
    return kept


def _without_developer(messages: list[Message]) -> list[Message]:
    """Developer messages become system messages, and those become one, in front."""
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
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        if len(arguments) > MAX_VALUES and arguments.count(",") + arguments.count("[") > MAX_VALUES:
            raise CannotRender(f"A tool call's arguments hold over {MAX_VALUES:,} JSON values.", "messages")
        try:
            arguments = json.loads(arguments)  # The engine's own parser, which takes NaN and any size of number.
        except (ValueError, RecursionError):
            arguments = None
    parsed = {"arguments": arguments if isinstance(arguments, dict) else {}}
    if "id" in call and "type" in call and "name" in function and isinstance(function.get("arguments"), str):
        # A call with all that OpenAI requires comes out of vLLM's validation in the order of OpenAI's types.
        call, function = dict.fromkeys(("id", "function", "type")) | call, parsed | function
    return call | {"function": function | parsed}


def _tools(tools: object) -> list[Message] | None:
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
