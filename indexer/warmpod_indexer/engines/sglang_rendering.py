"""How SGLang 1.0.1 turns a request into a prompt. A chat that raises `CannotRender` here is asked of its /tokenize."""

from itertools import groupby
from typing import Any, Literal

from msgspec import UNSET, Struct

from warmpod_indexer.tokens.conversation import parsed_arguments
from warmpod_indexer.tokens.messages_api import ContentBlock, MessagesBody, MessagesTool, result_items, tool_call
from warmpod_indexer.tokens.request import Api, CannotRender, Fields, InferenceRequest, validated
from warmpod_indexer.tokens.responses_api import InputItem, ResponsesBody
from warmpod_indexer.tokens.rules import DEFAULT_RULES, RenderingRules
from warmpod_indexer.tokens.template import ChatTemplates, Message, TemplateInput

_FUNCTION_KEYS, _OPTIONAL_FUNCTION_KEYS = ("description", "name", "parameters"), ("strict", "defer_loading")


class _ChatPart(Struct, gc=False):
    type: Literal["text", "input_text", "tool_reference"]
    text: str = ""
    name: str = ""


class _ChatFunction(Struct, gc=False):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ChatCall(Struct, gc=False):
    function: _ChatFunction
    id: str | None = None
    index: int | None = None


class _ChatMessage(Struct, gc=False):
    role: str
    content: str | list[_ChatPart] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    phase: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ChatCall] | None = None
    tools: None = None


class _ChatTool(Struct):
    function: dict[str, Any]
    defer_loading: bool | None = None


class _OfferedTools(Struct):
    tools: list[_ChatTool] | None = None


class _ChatBody(_OfferedTools, kw_only=True):
    """Here and above, a field of type None is one that only SGLang itself can render."""

    messages: list[_ChatMessage]
    tool_choice: str | _ChatCall | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    reasoning: None = None
    thinking: None = None


def _template_input(fields: Fields, templates: ChatTemplates) -> TemplateInput:
    chat = validated(fields, _ChatBody)
    tools = (
        []
        if chat.tool_choice == "none"
        else [_shown_tool(tool.function, tool.defer_loading) for tool in chat.tools or ()]
    )
    if isinstance(chat.tool_choice, _ChatCall):
        tools = [tool for tool in tools if tool["function"]["name"] == chat.tool_choice.function.name]
    template = templates.first("tool_use" if tools else "default", "default")
    if chat.continue_final_message or (fields.get("response_format") and template.mentions("response_format")):
        raise CannotRender("Only SGLang can render this chat.")
    as_parts = template.mentions("image", "audio", "video", "vision") or bool(
        template.content_loops & {"message", "msg", "m"}
    )
    messages = [_shown_message(message, as_parts) for message in chat.messages]
    for last in messages[-1:]:
        if last["role"] == "assistant" and isinstance(last["content"], str) and "reasoning_content" not in last:
            messages[-1] = {"role": "user", "content": last["content"]}
    variables: Fields = {"documents": None}
    if (effort := chat.reasoning_effort) is not None:
        thinks = effort not in ("none", "off")
        variables |= {"reasoning_effort": effort if thinks else "none", "thinking": thinks, "enable_thinking": thinks}
    variables |= chat.chat_template_kwargs or {}
    variables |= {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
    return TemplateInput(template, variables)


def _shown_tool(given: Message, defer_loading: bool | None = None) -> Message:
    """Its keys stay in the client's order, and those that are missing follow as nulls."""
    shown = {
        key: value
        for key, value in given.items()
        if key in _FUNCTION_KEYS or (key in _OPTIONAL_FUNCTION_KEYS and value is not None)
    }
    shown |= {key: given.get(key) for key in _FUNCTION_KEYS}
    deferred = {} if defer_loading is None else {"defer_loading": defer_loading}
    return {"type": "function", "function": shown | deferred | shown} | deferred


def _shown_message(message: _ChatMessage, as_parts: bool) -> Message:
    role = message.role.lower()
    content: str | list[Message]
    if not isinstance(parts := message.content, list):
        content = parts or ""
    elif as_parts and (role != "tool" or any(part.type == "tool_reference" for part in parts)):
        content = [
            {"type": part.type, "name": part.name} if part.type == "tool_reference" else _text_part(part.text)
            for part in parts
        ]
    else:
        content = " ".join(part.text for part in parts if part.type != "tool_reference")
    if role == "user":
        return {"role": role, "content": content}
    reasoning = message.reasoning_content
    shown = {
        "role": role,
        "content": content,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
        "phase": message.phase,
        "reasoning_content": message.reasoning if reasoning is None and role == "assistant" else reasoning,
        "tool_calls": None if message.tool_calls is None else list(map(_shown_call, message.tool_calls)),
    }
    return {key: value for key, value in shown.items() if value is not None}


def _shown_call(call: _ChatCall) -> Message:
    function = {"name": call.function.name, "arguments": parsed_arguments(call.function.arguments)}
    return {"id": call.id, "index": call.index, "type": "function", "function": function}


def _text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def _tool_choice(kind: object, name: object) -> str | Message:
    if name is not None:
        return {"type": "function", "function": {"name": name}}
    return "none" if kind == "none" else "auto"


def _messages_as_chat(fields: Fields, templates: ChatTemplates) -> Fields:
    body = validated(fields, MessagesBody)
    system = [body.system] if isinstance(body.system, str) and body.system.strip() else []
    system += [block.text for block in body.system if block.text] if isinstance(body.system, list) else []
    messages: list[Message] = []
    for message in body.messages:
        content = message.content
        if message.role == "system" and not templates.first("default").prints_later_system_messages:
            texts = [content] if isinstance(content, str) else [block.text or "" for block in content]
            text = "\n".join(filter(None, map(str.strip, texts)))
            if text and messages:
                _add_system_note(text, messages)
            elif text:
                system.append(text)
        elif isinstance(content, str):
            messages.append({"role": message.role, "content": content})
        else:
            messages += _from_blocks(message.role, content)
    arguments = _settle_thinking(body, messages, templates)
    if body.output_config and (effort := body.output_config.effort):
        arguments["reasoning_effort"] = "max" if effort == "xhigh" else effort
    choice = fields["tool_choice"] if isinstance(fields.get("tool_choice"), dict) else {}
    return {
        "messages": [{"role": "system", "content": "\n".join(system)}, *messages] if system else messages,
        "tools": list(map(_messages_tool, body.tools)) if body.tools else None,
        "tool_choice": _tool_choice(choice.get("type"), choice.get("name")),
        "chat_template_kwargs": arguments,
    }


def _settle_thinking(body: MessagesBody, messages: list[Message], templates: ChatTemplates) -> Fields:
    """Returns the template's arguments for thinking, and drops the thoughts of a model that does not think.

    Both depend on the server's --reasoning-parser. Only a request that turns thinking on proves that it has one.
    """
    thoughtful = [message for message in messages if "reasoning_content" in message]
    if body.thinking and body.thinking.type != "disabled":
        if not thoughtful or templates.first("default").mentions("reasoning_content"):
            return {"thinking": True, "enable_thinking": True}
    elif not (thoughtful or body.thinking) or not templates.first("default").mentions("think"):
        for message in thoughtful:
            del message["reasoning_content"]
        return {}
    raise CannotRender("What SGLang does with `thinking` here depends on its --reasoning-parser.", "thinking")


def _from_blocks(role: str, blocks: list[ContentBlock]) -> list[Message]:
    """A user's texts and tool results stay in their order."""
    messages: list[Message] = []
    parts: list[Message] = []
    rest: Message = {}
    for block in blocks:
        if block.type == "text" and block.text is not None:
            parts.append(_text_part(block.text))
        elif block.type == "tool_use":
            rest.setdefault("tool_calls", []).append(tool_call(block))
        elif block.type == "tool_result" and role == "user":
            messages += [{"role": role, "content": _content(parts)}] if parts else []
            parts, items = [], [item for item in result_items(block) if item.get("text") != ""]
            for content in [_content(list(run)) for _, run in groupby(items, lambda item: item["type"])] or [""]:
                messages.append({"role": "tool", "tool_call_id": block.tool_use_id or "", "content": content})
        elif block.type not in ("text", "thinking", "tool_reference"):
            raise CannotRender(f"A block of type {block.type!r} is not supported.", "messages")
    if role == "assistant" and (thoughts := [block.thinking for block in blocks if block.thinking]):
        rest["reasoning_content"] = "\n".join(thoughts)
    if parts or role != "user":
        messages.append({"role": role, "content": _content(parts) if parts else ""} | rest)
    return messages


def _content(parts: list[Message]) -> str | list[Message]:
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts


def _add_system_note(text: str, messages: list[Message]) -> None:
    note, last = f"<system>{text}</system>", messages[-1]
    if last["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": note})
    elif isinstance(last["content"], list):
        last["content"].append(_text_part(note))
    else:
        last["content"] = f"{last['content']}\n\n{note}" if last["content"] else note


def _messages_tool(tool: MessagesTool) -> Message:
    described = {} if tool.description is None else {"description": tool.description}
    function = {"name": tool.name, **described, "parameters": tool.parameters, "strict": bool(tool.strict)}
    return {"type": "function", "function": function, "defer_loading": tool.defer_loading}


def _responses_as_chat(fields: Fields, templates: ChatTemplates) -> Fields:
    body = validated(fields, ResponsesBody)
    if any(tool.type == "custom" for tool in body.tools or ()):
        raise CannotRender("Custom tools are not supported.", "tools")
    messages: list[Message] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for message in filter(None, map(_from_item, body.items)):
        if messages and messages[-1]["role"] == message["role"] == "assistant":
            _merge(message, messages[-1])
        else:
            messages.append(message)
    system = [message["content"] for message in messages if message["role"] == "system"]
    if system and not templates.first("default").prints_later_system_messages:
        texts = [part["text"] for content in system for part in _as_parts(content)]
        others = [message for message in messages if message["role"] != "system"]
        messages = [{"role": "system", "content": "\n\n".join(texts)}, *others]
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters, "strict": bool(tool.strict)}
        for tool in body.tools or ()
        if tool.type == "function"
    ]
    choice, effort = fields.get("tool_choice"), body.reasoning and body.reasoning.effort
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": function} for function in functions] or None,
        "tool_choice": _tool_choice(choice, choice.get("name") if isinstance(choice, dict) else None),
        "reasoning_effort": "medium" if effort is UNSET else effort,
        "chat_template_kwargs": fields.get("chat_template_kwargs"),
    }


def _from_item(item: InputItem) -> Message | None:
    if item.type == "function_call":
        function = {"name": item.name, "arguments": parsed_arguments(item.arguments)}
        return {"role": "assistant", "tool_calls": [{"id": item.call_id, "type": "function", "function": function}]}
    if item.type == "function_call_output":
        return {"role": "tool", "tool_call_id": item.call_id, "content": "".join(_texts(item.output))}
    if item.type == "reasoning":
        if texts := list(filter(None, _texts(item.summary))) or list(filter(None, _texts(item.content))):
            return {"role": "assistant", "reasoning_content": "\n".join(texts)}
        if not item.encrypted_content:
            return None
    if item.type != "message" or item.phase:
        raise CannotRender(f"An item of type {item.type[:40]!r} is not supported in this form.", "input")
    texts = _texts(item.content)
    if item.role == "developer":
        texts[:1] = ["\n".join(["Developer instructions:", *texts[:1]])]
    content = texts[0] if isinstance(item.content, str) else list(map(_text_part, texts))
    return {"role": "system" if item.role == "developer" else item.role, "content": content}


def _texts(content: str | list[Message] | None) -> list[str]:
    texts: list[Any] = [content] if isinstance(content, str) else [part.get("text") for part in content or ()]
    if not all(isinstance(text, str) for text in texts):
        raise CannotRender("Only text is supported.", "input")
    return texts


def _as_parts(content: str | list[Message]) -> list[Message]:
    return [_text_part(content)] if isinstance(content, str) else content


def _merge(message: Message, into: Message) -> None:
    """Items from the assistant that follow each other are one message."""
    before, new = into.get("content"), message.get("content")
    if before and new:
        both_texts = isinstance(before, str) and isinstance(new, str)
        into["content"] = f"{before}\n\n{new}" if both_texts else _as_parts(before) + _as_parts(new)
    elif new:
        into["content"] = new
    if calls := message.get("tool_calls"):
        into.setdefault("tool_calls", []).extend(calls)
    if thought := message.get("reasoning_content"):
        into["reasoning_content"] = "\n".join(filter(None, (into.get("reasoning_content"), thought)))


def _reads_cache(request: InferenceRequest) -> bool:
    """Only a completion that returns its prompt's log probabilities skips the cache."""
    return not (request.api is Api.COMPLETIONS and request.fields.get("echo") and request.fields.get("logprobs"))


def _tokenize_chat_body(chat: Fields, _: ChatTemplates) -> Fields:
    """Its /tokenize reads a chat as its chat route does, except that it moves a tool's null values to the end."""
    for tool in validated(chat, _OfferedTools).tools or ():
        without_nulls = {key: value for key, value in tool.function.items() if value is not None}
        if list(_shown_tool(tool.function)["function"]) != list(_shown_tool(without_nulls)["function"]):
            raise CannotRender("/tokenize would put the keys of a tool in another order.", "tools")
    return {name: value for name, value in chat.items() if value is not None}


RENDERING = RenderingRules(
    converters={Api.MESSAGES: _messages_as_chat, Api.RESPONSES: _responses_as_chat},
    template_input=_template_input,
    reads_cache=_reads_cache,
    ignored_fields=frozenset({"add_generation_prompt", "add_special_tokens", "truncate_prompt_tokens"}),
    rebuilds_tokenizer=False,
    uses_mistral_common=False,
    rendered_in_code=DEFAULT_RULES.rendered_in_code | {"ErgoForCausalLM", "ernie5_5_moe"},
    misread_by_tokenize={Api.RESPONSES: frozenset({"gpt_oss"})},
    has_render_routes=False,
    tokenize_chat_body=_tokenize_chat_body,
)
