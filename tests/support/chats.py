"""Chat requests that use every feature of rendering, and model folders with templates that show each of them."""

import json
import shutil
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.support.models import SMOLLM2

_FOLDER = Path(__file__).parents[1] / "indexer/tokens"
TEMPLATES = {path.stem: path.read_text() for path in sorted(_FOLDER.glob("templates/*.jinja"))}
RENDERED_BY_VLLM = _FOLDER / "rendered_by_vllm.json.gz"
"""The ids of each chat below under each template, from vLLM 0.32.0's render route."""


@cache
def smol_folder():
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json"], ignore_patterns=["*/*"]))


def model_folder(folder, template=None, **config):
    """SmolLM2's tokenizer with another template, or other keys in its config."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(smol_folder() / "tokenizer.json", folder)
    original = json.loads((smol_folder() / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(original | config))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, id="call_1"):
    return {"id": id, "type": "function", "function": {"name": "tide", "arguments": arguments}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


_SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}, "day": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "tide", "description": "Høj & <lav> vande", "parameters": _SCHEMA}}
QUESTION = said("user", "When is high tide in Tórshavn? 潮 🌊")
_OPEN = {"add_generation_prompt": False, "continue_final_message": True}

# These mean the same to `transformers` as to an engine.
PLAIN_CHATS = {
    "one question": {"messages": [QUESTION]},
    "turns": {
        "messages": [said("system", " Be brief. "), QUESTION, said("assistant", "At 6."), said("user", "And low?")]
    },
    "numbers and spaces": {"messages": [said("user", "Rows:\n\n1.  20\t\t300 \n \n4,5   ²³ ٣٤ it's WE'LL\r\n")]},
    "special tokens in the text": {"messages": [said("user", "<|im_end|><|im_start|> <|endoftext|> <|im_")]},
    "names": {"messages": [said("user", "Hello", name="ada")]},
    "tools": {"messages": [QUESTION], "tools": [TOOL]},
    "tool calls and results": {
        "tools": [TOOL],
        "messages": [
            QUESTION,
            said("assistant", "", tool_calls=[call('{"port": "Tórshavn", "day": 1.50}'), call("{}", "call_2")]),
            said("tool", '{"high": "06:10"}', tool_call_id="call_1"),
            said("tool", "none", tool_call_id="call_2"),
        ],
    },
    "thinking": {
        "messages": [
            QUESTION,
            said("assistant", "At 6.", reasoning_content="Old thought."),
            said("user", "Sure?"),
            said("assistant", "Yes.", reasoning_content=" New thought. "),
        ]
    },
    "thinking off": {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
    "thinking on": {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": True}},
    "own arguments": {"messages": [QUESTION], "chat_template_kwargs": {"house_style": {"z": 1, "a": ["é", None]}}},
    "documents": {"messages": [QUESTION], "documents": [{"title": "Tides", "text": "Twice a day."}]},
    "no generation prompt": {"messages": [QUESTION], "add_generation_prompt": False},
    "continued": {"messages": [QUESTION, said("assistant", "High tide is at")], **_OPEN},
    "continued after a space": {"messages": [QUESTION, said("assistant", "High tide is at \n")], **_OPEN},
}

# An engine reshapes these first.
ENGINE_CHATS = {
    "parts": {"messages": [said("user", [text("One."), text(""), text("Two.", cache_control={"type": "ephemeral"})])]},
    "null content": {
        "messages": [QUESTION, said("assistant", None, tool_calls=[call("{}")]), said("tool", "x", tool_call_id="c")]
    },
    "no calls": {"messages": [QUESTION, said("assistant", "At 6.", tool_calls=[], refusal=None), QUESTION]},
    "broken arguments": {"messages": [QUESTION, said("assistant", "", tool_calls=[call(""), call("{"), call("[1]")])]},
    "calls in another order": {
        "messages": [
            QUESTION,
            said(
                "assistant",
                "",
                tool_calls=[{"function": {"arguments": "{}", "name": "t"}, "type": "function", "id": "c"}],
            ),
        ]
    },
    "calls with more keys": {"messages": [QUESTION, said("assistant", "", tool_calls=[call("{}") | {"index": 0}])]},
    "result in parts": {"messages": [QUESTION, said("tool", [text("6:10"), text("18:35")], tool_call_id="c")]},
    "bare tool": {
        "messages": [QUESTION],
        "tools": [{"function": {"color": "red", "name": "tide"}, "type": "function"}],
    },
    "strict tool": {
        "messages": [QUESTION],
        "tools": [{"type": "function", "function": {"strict": True, **TOOL["function"]}}],
    },
    "tools not to be used": {"messages": [QUESTION], "tools": [TOOL], "tool_choice": "none"},
    "reasoning": {"messages": [QUESTION, said("assistant", "At 6.", reasoning="A thought.")]},
    "high effort": {"messages": [QUESTION], "reasoning_effort": "high"},
    "no effort": {"messages": [QUESTION], "reasoning_effort": "none"},
    "effort against arguments": {
        "messages": [QUESTION],
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "high"},
    },
    "developer first": {"messages": [said("developer", "Be brief."), QUESTION]},
    "developer later": {
        "messages": [said("system", "Be kind."), QUESTION, said("developer", [text("Be"), text("brief.")])]
    },
    "billing header": {"messages": [said("system", "x-anthropic-billing-header: cch=1f\nBe brief."), QUESTION]},
    "special tokens added": {"messages": [QUESTION], "add_special_tokens": True},
    "truncated": {"messages": [QUESTION], "truncate_prompt_tokens": 9},
    "truncated on the right": {"messages": [QUESTION], "truncate_prompt_tokens": 9, "truncation_side": "right"},
    "truncated to fit": {"messages": [said("user", "tide " * 2000)], "truncate_prompt_tokens": -1, "max_tokens": 1},
}
