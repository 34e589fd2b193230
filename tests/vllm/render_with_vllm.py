"""Prints the digests of the prompts that vLLM's own code makes of the agents' requests under each real template.

It runs in vLLM's venv, with a model folder as its argument. A server would have to be started once for each template.
"""

import asyncio
import copy
import json
import logging
import sys
from types import SimpleNamespace

from vllm.config import ModelConfig
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import construct_input_messages, construct_tool_dicts
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.renderers.hf import _detect_content_format, safe_apply_chat_template
from vllm.tokenizers import get_tokenizer

from tests.support.agents import AGENT_REQUESTS, CHAT, MESSAGES, RESPONSES, digest, real_templates

logging.disable(logging.CRITICAL)
CONFIG, TOKENIZER = ModelConfig(sys.argv[1]), get_tokenizer(sys.argv[1])


def prompt(template, path, body):
    """None if the template refuses it. A body that vLLM itself refuses is an error."""
    body = copy.deepcopy(body)
    if path == RESPONSES:
        request = ResponsesRequest(**body)
        tools = construct_tool_dicts(request.tools, request.tool_choice)
        messages = construct_input_messages(request_instructions=request.instructions, request_input=request.input)
    else:
        request = as_chat(template, body) if path == MESSAGES else ChatCompletionRequest(**body)
        tools = None if request.tools is None else [tool.model_dump() for tool in request.tools]
        messages = request.messages
    conversation, *_ = parse_chat_messages(messages, CONFIG, _detect_content_format(template, default="string"))
    options = request.build_chat_params(template, "auto").with_defaults({"tools": tools, "tokenize": False})
    try:
        return safe_apply_chat_template(CONFIG, TOKENIZER, conversation, **options.get_apply_chat_template_kwargs())
    except Exception:
        return None


def as_chat(template, body):
    async def probe(effort):
        chat = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort}
        return prompt(template, CHAT, chat)

    server = SimpleNamespace(_render_probe_prompt=probe)
    try:
        merges = AnthropicServingMessages._detect_merge_inline_system(template)
    except TypeError:
        merges = True  # As from vLLM 0.35 on. Earlier releases do not start with such a template.
    return AnthropicServingMessages.to_chat_completion_request(
        AnthropicMessagesRequest(**body),
        merge_inline_system=merges,
        disabled_thinking_effort=asyncio.run(AnthropicServingMessages._probe_disabled_thinking_effort(server)),
    )


digests = {
    name: {case: (text := prompt(template, *request)) and digest(text) for case, request in AGENT_REQUESTS.items()}
    for name, template in real_templates().items()
}
print(json.dumps(digests))
