"""Requests such as coding agents send, in each of the three APIs, and real models' templates to render them with."""

import hashlib
import re
from pathlib import Path

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
ROOT = Path(__file__).parents[2]
PARITY_RECORDING = ROOT / "tests/indexer/tokens/parity_with_vllm.json.gz"
"""For each template and request, the digest of vLLM 0.32.0's prompt, or null where it refused."""
SPECIAL_TOKENS = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


def real_templates():
    """One template of each model that the package knows, with a fixed day in place of today."""
    folder = ROOT / ".venv-templates/trl/chat_templates"
    assert folder.is_dir(), "run `make templates`"
    paths = (path for path in sorted(folder.glob("*.jinja")) if not re.search(r"training|_v\d+$", path.stem))
    return {path.stem: re.sub(r"strftime_now\(.*?\)", "'a day'", path.read_text("utf-8")) for path in paths}


def digest(prompt):
    return hashlib.sha256(prompt.encode()).hexdigest()[:8]


def _user(content):
    return {"role": "user", "content": content}


def _assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def _text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


def _use(id, **arguments):
    return {"type": "tool_use", "id": id, "name": "read_log", "input": arguments}


def _result(id, content):
    return {"type": "tool_result", "tool_use_id": id, "content": content}


def _call(id, arguments):
    return {"type": "function_call", "call_id": id, "name": "read_log", "arguments": arguments}


def _output(id, output, kind="function_call_output"):
    return {"type": kind, "call_id": id, "output": output}


def _reasoning(words):
    return {"type": "reasoning", "summary": [], "content": [_text(words, "reasoning_text")]}


_ONE, _TWO = "call00001", "call00002"
_ASK = _user("Why did the Tórshavn ferry stay in?\n\n12 words at most.")
_BILLING = "x-anthropic-billing-header: cch=7a"
_SCHEMA = {"type": "object", "properties": {"day": {"type": "integer", "description": "Of the month"}}}
_NAMED = {"name": "read_log", "description": "Reads the harbour's log."}
CHAT_TOOL = {"type": "function", "function": _NAMED | {"parameters": _SCHEMA}}
MESSAGES_TOOL = _NAMED | {"input_schema": _SCHEMA}
RESPONSES_TOOL = {"type": "function", **_NAMED, "parameters": _SCHEMA, "strict": False}
_LATE_TOOL = {
    "name": "radio",
    "description": "Calls a boat.",
    "input_schema": {"properties": {}},
    "defer_loading": True,
}
_CHAT_CALL = {"id": _ONE, "type": "function", "function": {"name": "read_log", "arguments": '{"day": 3}'}}

_CHATS = {
    "empty parts": {"messages": [_user([_text("Fog?"), _text(""), _text("Wind?")])]},
    "a result in parts": {
        "tools": [CHAT_TOOL],
        "messages": [
            _ASK,
            _assistant(None, tool_calls=[_CHAT_CALL], reasoning_content="The log will say."),
            {"role": "tool", "tool_call_id": _ONE, "content": [_text("Gale"), _text(""), _text("Fog")]},
        ],
    },
    "a tool reference": {
        "tools": [CHAT_TOOL],
        "messages": [
            _ASK,
            _assistant("", tool_calls=[_CHAT_CALL]),
            {"role": "tool", "tool_call_id": _ONE, "content": [{"type": "tool_reference", "name": "read_log"}]},
        ],
    },
    "a developer": {"messages": [{"role": "developer", "content": [_text(""), _text("Be brief.")]}, _ASK]},
}
_MESSAGES = {
    "a question": {"messages": [_ASK]},
    "a system list": {
        "system": [_text(_BILLING), _text("Be brief."), _text("Be kind.", cache_control={"type": "ephemeral"})],
        "messages": [_user([_text("Fog?"), _text(""), _text("Wind?")])],
    },
    "a billing line": {"system": f"{_BILLING}\nBe brief.", "messages": [_ASK]},
    "a later system message": {
        "system": "Be brief.",
        "messages": [_ASK, _assistant("Fog."), {"role": "system", "content": "It is noon."}, _user("And now?")],
    },
    "a call": {
        "tools": [MESSAGES_TOOL],
        "messages": [
            _ASK,
            _assistant([{"type": "thinking", "thinking": "See the log.", "signature": "s"}, _use(_ONE, day=3.50)]),
            _user([_text("Hurry."), _result(_ONE, [_text("Gale"), _text("Fog")])]),
        ],
    },
    "two calls": {
        "tools": [MESSAGES_TOOL],
        "messages": [
            _ASK,
            _assistant([_text("Looking."), _use(_ONE, day=3), _use(_TWO)]),
            _user([_result(_ONE, "Gale"), _result(_TWO, [])]),
        ],
    },
    "a tool search": {
        "tools": [MESSAGES_TOOL, _LATE_TOOL],
        "messages": [
            _ASK,
            _assistant([_use(_ONE)]),
            _user([_result(_ONE, [_text("Found:"), {"type": "tool_reference", "tool_name": "radio"}])]),
        ],
    },
    "changed tools": {
        "tools": [MESSAGES_TOOL, _LATE_TOOL],
        "messages": [
            _ASK,
            {
                "role": "system",
                "content": [
                    {"type": change, "tool": {"type": "tool_reference", "name": name}}
                    for change, name in (("tool_removal", "read_log"), ("tool_addition", "radio"))
                ],
            },
        ],
    },
    "no tools": {"tools": [], "messages": [_ASK]},
    "thinking off": {"thinking": {"type": "disabled"}, "messages": [_ASK]},
    "an effort": {"output_config": {"effort": "high"}, "messages": [_ASK]},
    "a last answer": {"messages": [_ASK, _assistant("Because")]},
}
_RESPONSES = {
    "a text": {"input": "Fog?", "instructions": "Be brief."},
    "a developer": {"instructions": "Be brief.", "input": [{"role": "developer", "content": "Be kind."}, _ASK]},
    "a call": {
        "tools": [RESPONSES_TOOL, {"type": "web_search"}],
        "input": [
            _user([_text("Fog?", "input_text"), _text("Wind?", "input_text")]),
            _reasoning("See the log."),
            {"type": "message", **_assistant([_text("Looking.", "output_text")])},
            _call(_ONE, '{"day": 3}'),
            _output(_ONE, [_text("Gale", "input_text"), _text("Fog", "input_text")]),
        ],
    },
    "two calls": {
        "tools": [{"type": "namespace", "name": "port", "description": "The port.", "tools": [RESPONSES_TOOL]}],
        "input": [
            _ASK,
            _call(_ONE, "{") | {"namespace": "port"},
            _call(_TWO, "{}"),
            _output(_ONE, ""),
            _output(_TWO, ""),
        ],
    },
    "a custom tool": {
        "tools": [{"type": "custom", "name": "shell", "description": "Runs a command."}],
        "input": [
            _ASK,
            {"type": "custom_tool_call", "call_id": _ONE, "name": "shell", "input": "cat log"},
            _output(_ONE, "Gale", "custom_tool_call_output"),
        ],
    },
    "two answers": {"input": [_ASK, _assistant("Fog."), _assistant("And wind."), _user("Sure?")]},
    "an effort": {"input": "Fog?", "reasoning": {"effort": "none"}},
    "an unfinished answer": {
        "input": [_ASK, {"type": "message", "status": "incomplete", **_assistant([_text("Because", "output_text")])}]
    },
}
AGENT_REQUESTS = {
    f"{path}: {name}": (path, {"model": "m", **limit, **body})
    for path, bodies, limit in (
        (CHAT, _CHATS, {}),
        (MESSAGES, _MESSAGES, {"max_tokens": 1}),
        (RESPONSES, _RESPONSES, {}),
    )
    for name, body in bodies.items()
}
