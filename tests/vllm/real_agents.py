"""Agents' APIs before real vLLM. `make test-vllm` runs this; its name keeps it out of the usual suite.

The model is tiny and its weights are random, since a cache hit does not depend on them. So the tool calls are scripted.
"""

import gzip
import json
import subprocess
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from anthropic import Anthropic
from openai import OpenAI

from tests.support.agents import CHAT_TOOL, MESSAGES_TOOL, PARITY_RECORDING, RESPONSES_TOOL, ROOT, real_templates
from tests.support.calls import metric_sum
from tests.support.chats import model_folder, said
from tests.support.processes import free_address, free_endpoint, warmpod
from tests.vllm.servers import VLLM_PYTHON, Vllm

pytestmark = pytest.mark.timeout(1800)

TURNS = 20
_CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 49152, "eos_token_id": 2}
_CONFIG |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("model"), real_templates()["qwen3"])
    (folder / "config.json").write_text(json.dumps(_CONFIG | {"max_position_embeddings": 8192}))
    return str(folder)


@pytest.fixture(scope="module")
def fleet(model):
    """Without --enable-scale-out, so the servers have no render routes."""
    flags = ["--load-format", "dummy", "--max-model-len", 8192, "--num-gpu-blocks-override", 1024]
    flags += ["--enable-prompt-tokens-details", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    events, replays, listen, admin = free_endpoint(), [free_endpoint(), free_endpoint()], free_address(), free_address()
    with ExitStack() as stack:
        engines = [stack.enter_context(Vllm(*flags, model=model, events=events, replay=replay)) for replay in replays]
        pods = [f"--pod={engine.ready().url},replay={replay}" for engine, replay in zip(engines, replays, strict=True)]
        options = [*pods, "--events", events, "--admin", admin]
        router = stack.enter_context(warmpod("router", *options, "--listen", listen, "--token-check-rate", 1))
        router.wait_for(f"http://{admin}/readyz")
        yield SimpleNamespace(url=f"http://{listen}", admin=f"http://{admin}", options=options)


def script():
    """Each turn's call id, arguments, result, and what the user adds on every third turn."""
    for turn in range(TURNS):
        result = f"Day {turn}: wind {turn % 9}, Tórshavn ferry {'out' if turn % 2 else 'in'}.\n\n{turn * 7} boats."
        yield f"call_{turn}", {"day": turn}, result, None if turn % 3 else f"And on day {turn + 1}?"


def chat_agent(url, model):
    client = OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0).chat.completions.with_raw_response
    messages = [said("system", "You answer chats."), said("user", "When did the ferry stay in?")]
    for id, arguments, result, question in script():
        raw = client.create(model=model, messages=messages, tools=[CHAT_TOOL], max_tokens=2)
        answer = raw.parse()
        yield raw.headers, getattr(answer.usage.prompt_tokens_details, "cached_tokens", 0), answer.usage.prompt_tokens
        call = {"id": id, "type": "function", "function": {"name": "read_log", "arguments": json.dumps(arguments)}}
        messages += [
            answer.choices[0].message.to_dict() | {"tool_calls": [call]},
            said("tool", result, tool_call_id=id),
        ]
        messages += [said("user", question)] if question else []


def messages_agent(url, model):
    client = Anthropic(base_url=url, api_key="none", max_retries=0).messages.with_raw_response
    system = [{"type": "text", "text": "You answer messages.", "cache_control": {"type": "ephemeral"}}]
    messages = [said("user", "When did the ferry stay in?")]
    for id, arguments, result, question in script():
        raw = client.create(model=model, system=system, messages=messages, tools=[MESSAGES_TOOL], max_tokens=2)
        answer = raw.parse()
        read, written = answer.usage.cache_read_input_tokens or 0, answer.usage.cache_creation_input_tokens or 0
        yield raw.headers, read, answer.usage.input_tokens + read + written
        thought = {"type": "thinking", "thinking": f"I need {arguments}.", "signature": "s"}
        use = {"type": "tool_use", "id": id, "name": "read_log", "input": arguments}
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": result}]
        blocks += [{"type": "text", "text": question}] if question else []
        messages += [said("assistant", [thought, *answer.content, use]), said("user", blocks)]


def responses_agent(url, model):
    client = OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0).responses.with_raw_response
    options = {"instructions": "You give responses.", "tools": [RESPONSES_TOOL], "max_output_tokens": 2, "store": False}
    items = [said("user", "When did the ferry stay in?")]
    for id, arguments, result, question in script():
        raw = client.create(model=model, input=items, **options)
        answer = raw.parse()
        yield raw.headers, answer.usage.input_tokens_details.cached_tokens, answer.usage.input_tokens
        call = {"type": "function_call", "call_id": id, "name": "read_log", "arguments": json.dumps(arguments)}
        items += [*answer.output, call, {"type": "function_call_output", "call_id": id, "output": result}]
        items += [said("user", question)] if question else []


@pytest.mark.parametrize("agent", [chat_agent, messages_agent, responses_agent])
def test_every_prediction_of_a_tool_using_conversation_is_right(fleet, model, agent):
    turns = list(agent(fleet.url, model))
    predicted = [int(headers["x-warmpod-cached-tokens"]) for headers, _, _ in turns]
    print(f"\n{agent.__name__}: hits {predicted}, by pod {Counter(headers['x-warmpod-pod'] for headers, *_ in turns)}")
    assert predicted == [cached for _, cached, _ in turns]
    assert min(predicted[1:]) > 0
    assert predicted[-1] > turns[-1][2] * 0.75
    for way in ("engine", "estimated"):
        assert metric_sum(fleet.admin, f'warmpod_prompts_tokenized_total{{way="{way}"}}') == 0
    assert metric_sum(fleet.admin, 'warmpod_token_checks_total{result="match"}') > 0
    assert metric_sum(fleet.admin, 'warmpod_token_checks_total{result="match"}') == metric_sum(
        fleet.admin, "warmpod_token_checks_total"
    )


def test_the_doctor_calls_every_api_exact(fleet):
    with warmpod("doctor", *fleet.options, "--json") as doctor:
        assert doctor.wait(300) == 0
        report = json.loads(doctor.output())
    assert [list(pod["apis"].values()) for pod in report["pods"]] == [["exact"] * 4] * 2


def test_the_parity_recording_is_vllm_s(model):
    """The usual suite holds our rendering to this recording. Delete the file to have it made anew."""
    command = [VLLM_PYTHON, "-m", "tests.vllm.render_with_vllm", model]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]
    if not PARITY_RECORDING.exists():
        PARITY_RECORDING.write_bytes(gzip.compress(printed, mtime=0))
    assert json.loads(printed) == json.loads(gzip.decompress(PARITY_RECORDING.read_bytes()))
