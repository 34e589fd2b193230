"""What engines and their releases differ in. The expected values are those of their source and of real servers."""

import json
import shutil
from importlib import resources

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support.agents import AGENT_REQUESTS, CHAT, MESSAGES, RESPONSES
from tests.support.chats import TOOL, call, model_folder, said, smol_folder, text
from tests.support.engines import front, worker
from warmpod_indexer.engines.sglang import Sglang
from warmpod_indexer.engines.vllm import Vllm
from warmpod_indexer.tokens.loading import load_tokenizer
from warmpod_indexer.tokens.request import CannotRender, parse_request
from warmpod_indexer.tokens.template import ChatTemplate, ChatTemplates
from warmpod_proto.runtime.errors import ApiError

SGLANG = Sglang(version="1.0.1")
HI = [said("user", "Hi")]
TEMPLATES = ChatTemplates(
    {"default": ChatTemplate("{% for m in messages %}{{ m.content }}{% endfor %}{{ enable_thinking }}", {})}
)


def request(path, **fields):
    return parse_request(path, json.dumps(fields).encode(), default_model="m")


def seen(engine, path=CHAT, **fields):
    """What the template gets."""
    rules = engine.rendering
    return rules.template_input(rules.convert(request(path, **fields), TEMPLATES).fields, TEMPLATES).variables


def turns(engine, path=CHAT, **fields):
    return [(message["role"], message["content"]) for message in seen(engine, path, **fields)["messages"]]


def listing(owner):
    return {"/v1/models": {"data": [{"id": "demo", "owned_by": owner}]}}


@pytest.mark.parametrize(("version", "later"), [("0.26.0", False), ("0.30.0", False), ("0.31.0", True), (None, True)])
def test_vllm_leaves_later_system_messages_and_turns_thinking_off_since_0_31(version, later):
    body = {"system": "A", "messages": [*HI, said("system", "B")], "thinking": {"type": "disabled"}}
    wanted = [("system", "A"), ("user", "Hi"), ("system", "B")] if later else [("system", "AB"), ("user", "Hi")]
    assert turns(Vllm(version=version), MESSAGES, **body) == wanted
    assert seen(Vllm(version=version), MESSAGES, **body).get("enable_thinking") is (False if later else None)


@pytest.mark.parametrize(("version", "system"), [("0.31.0", "x-anthropic-billing-header: 1\nA"), ("0.32.0", "A")])
def test_vllm_strips_the_billing_line_since_0_32(version, system):
    assert turns(Vllm(version=version), messages=[said("system", "x-anthropic-billing-header: 1\nA")])[0][1] == system


@pytest.mark.parametrize(("version", "results"), [("0.33.0", ["Found:", "radio"]), ("0.34.0", ["radio\nFound:"])])
def test_vllm_puts_tool_references_into_their_result_since_0_34(version, results):
    result = {"type": "tool_result", "content": [text("Found:"), {"type": "tool_reference", "tool_name": "radio"}]}
    assert turns(Vllm(version=version), MESSAGES, messages=[said("user", [result])]) == [("tool", r) for r in results]


def test_sglang_s_chats():
    assert turns(SGLANG, messages=[said("user", [text("a"), text("b")])]) == [("user", "a b")]
    assert turns(SGLANG, messages=[*HI, said("assistant", "Ho")]) == [("user", "Hi"), ("user", "Ho")]
    tools = [{"type": "function", "function": {"parameters": {}, "name": "a"}}, TOOL]
    assert list(seen(SGLANG, messages=HI, tools=tools)["tools"][0]["function"]) == ["parameters", "name", "description"]
    assert seen(SGLANG, messages=HI, tools=tools, tool_choice="none")["tools"] is None
    assert seen(SGLANG, messages=HI, tools=tools, tool_choice={"function": {"name": "tide"}})["tools"] == [TOOL]
    assert SGLANG.rendering.reads_cache(request(CHAT, messages=HI, echo=True, prompt_logprobs=1))


def test_tokenize_is_not_asked_what_it_would_answer_in_another_order():
    bare = {"messages": HI, "tools": [{"function": {"name": "a", "description": None, "strict": False}}]}
    with pytest.raises(CannotRender, match="another order"):
        SGLANG.rendering.tokenize_chat_body(bare, TEMPLATES)
    rules, (path, body) = Vllm().rendering, AGENT_REQUESTS[f"{RESPONSES}: a call"]
    chat = rules.convert(request(path, **body), TEMPLATES).fields
    assert rules.tokenize_chat_body(chat, TEMPLATES)["add_special_tokens"]
    with pytest.raises(CannotRender, match="another order"):
        rules.tokenize_chat_body(chat, ChatTemplates({"default": ChatTemplate("{{ messages }}", {})}))


def test_sglang_s_messages_and_responses():
    blocks = [text("Hurry."), {"type": "tool_result", "tool_use_id": "c", "content": [text("a"), text("b")]}]
    assert turns(SGLANG, MESSAGES, system=[text("A"), text("B")], messages=[said("user", blocks)]) == [
        ("system", "A\nB"),
        ("user", "Hurry."),
        ("tool", "a b"),
    ]
    assert turns(
        SGLANG, RESPONSES, input=[said("developer", "A"), said("assistant", "B"), said("assistant", "C"), *HI]
    ) == [
        ("system", "Developer instructions:\nA"),
        ("assistant", "B\n\nC"),
        ("user", "Hi"),
    ]
    with pytest.raises(CannotRender, match="--reasoning-parser"):
        seen(SGLANG, MESSAGES, messages=HI, thinking={"type": "disabled"})


async def test_sglang_s_pods_split_text_as_tokenizer_json_says(tokens, start):
    url = await start(worker())
    other = await start(front(url, answers=listing("sglang")))
    reader = await tokens(url, other, source=smol_folder(), token_check_rate=0)
    files = {url: load_tokenizer(str(smol_folder())), other: load_tokenizer(str(smol_folder()), rebuild=False)}
    wanted = {frozenset([pod]): tokenizer.encode("a\n\n1").tolist() for pod, tokenizer in files.items()}
    before = 0
    while reader.way("local") - before < len(files):  # A pod is asked while its own tokenizer is still loading.
        before = reader.way("local")
        found = await reader.groups("/v1/completions", prompt="a\n\n1")
    assert found == wanted


async def test_llama_cpp_is_asked_for_a_chat_s_text_and_then_for_its_tokens(tokens, start):
    answers = listing("llamacpp") | {"/apply-template": {"prompt": "<u>Hi"}, "/tokenize": {"tokens": [1, 5]}}
    reader = await tokens(await start(front(await start(worker()), answers=answers, seen=(calls := []))))
    assert await reader.groups(messages=HI) == {None: [1, 5]}
    assert calls == [
        ("/apply-template", {"model": "demo", "messages": HI}),
        ("/tokenize", {"model": "demo", "content": "<u>Hi", "add_special": True}),
    ]


async def test_without_a_render_route_other_apis_reach_tokenize_as_chats(tokens, start):
    url = await start(worker())
    local = await tokens(url)
    asking = await tokens(await start(front(url, hidden=("/render",), seen=(calls := []))), source="engine")
    path, body = AGENT_REQUESTS[f"{MESSAGES}: a call"]
    assert await asking.groups(path, **body | {"model": "demo"}) == await local.groups(path, **body | {"model": "demo"})
    assert calls[-1][1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"day": 3.5}'


@pytest.mark.parametrize("status", [401, 403, 404])
async def test_a_refused_route_is_asked_again(tokens, start, status):
    replies = [web.Response(status=status), web.json_response({"tokens": [7]})]
    url = await start(front(await start(worker()), hidden=("/render",), answers={"/tokenize": lambda: replies.pop(0)}))
    reader = await tokens(url, source="engine")
    assert [(await reader.prompt(messages=HI)).estimated for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": '{"architectures": ["DeepseekV32ForCausalLM"]}'},
        {"config.json": '{"architectures": ["DeepseekV4ForCausalLM"]}'},
        {"config.json": '{"architectures": ["KimiK3ForConditionalGeneration"]}'},
        {"tekken.json": "{}", "consolidated.safetensors": ""},
        {"tokenizer.model.v3": "", "params.json": "{}"},
    ],
)
def test_a_model_that_engines_render_in_code_is_not_trusted_to_its_template(tmp_path, files):
    for name, content in files.items():
        (model_folder(tmp_path) / name).write_text(content)
    tokenizer = load_tokenizer(str(tmp_path))
    for path, fields in ((CHAT, {"messages": HI}), (MESSAGES, {"messages": HI}), (RESPONSES, {"input": HI})):
        with pytest.raises(CannotRender, match="without a template"):
            tokenizer.tokenize(request(path, **fields))


async def test_a_mistral_repository_is_rendered_by_its_maker_s_library(tokens, tmp_path):
    file = shutil.copy(
        resources.files("mistral_common") / "data/tekken_240911.json", model_folder(tmp_path) / "tekken.json"
    )
    (tmp_path / "params.json").write_text("{}")
    reader, use = await tokens(source=tmp_path), {"type": "tool_use", "id": "toolu_123456789", "name": "tide"}
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": "6"}
    while not reader.way("local"):
        prompt = await reader.prompt(MESSAGES, messages=[*HI, said("assistant", [use]), said("user", [result])])
    assert MistralTokenizer.from_file(file).decode(prompt.tokens.tolist(), SpecialTokenPolicy.KEEP) == (
        '<s>[INST]Hi[/INST][TOOL_CALLS][{"name": "tide", "arguments": {}, "id": "123456789"}]</s>'
        '[TOOL_RESULTS]{"content": 6, "call_id": "123456789"}[/TOOL_RESULTS]'
    )
    assert (await reader.prompt(messages=[said("user", [{"type": "image_url", "image_url": {"url": "x"}}])])).estimated


def test_the_processor_s_template_is_passed_over_for_a_chat_with_tools(tmp_path):
    (model_folder(tmp_path, chat_template="tokenizer") / "chat_template.json").write_text(
        '{"chat_template": "processor"}'
    )
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.render(request(CHAT, messages=HI)) == "processor"
    assert (
        tokenizer.render(request(CHAT, messages=[said("assistant", "", tool_calls=[call("")])], tools=[]))
        == "tokenizer"
    )


junk = st.sampled_from([None, True, 7, "", "text", "system", "assistant", [], [None], [{}], {}, {"type": []}])


def spoiled(value, data):
    """`value` with one part of it replaced."""
    if not value or not isinstance(value, dict | list) or data.draw(st.integers(0, 4)) == 0:
        return data.draw(junk)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = spoiled(value[key], data)
    return copy


@given(st.sampled_from(list(AGENT_REQUESTS.values())), st.data())
def test_a_spoiled_body_is_rendered_or_declined_by_every_engine_s_rules(case, data):
    path, body = case
    body = json.dumps(spoiled(body, data)).encode()
    for rules in (Vllm().rendering, SGLANG.rendering):
        try:
            chat = rules.convert(parse_request(path, body), TEMPLATES).fields
            json.dumps(rules.tokenize_chat_body(chat, TEMPLATES))
            template, variables = rules.template_input(chat, TEMPLATES)
            assert isinstance(template.render(variables), str)
        except ApiError as refusal:
            assert refusal.status == 400
