import gzip
import json
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from tests.support import recordings
from tests.support.chats import (
    ENGINE_CHATS,
    PLAIN_CHATS,
    QUESTION,
    RENDERED_BY_VLLM,
    TEMPLATES,
    call,
    model_folder,
    said,
    smol_folder,
)
from tests.support.models import SMOLLM2
from warmpod_indexer.tokens.buffers import id_bytes
from warmpod_indexer.tokens.conversation import template_input
from warmpod_indexer.tokens.demo import demo_tokenizer
from warmpod_indexer.tokens.estimate import estimated_tokens
from warmpod_indexer.tokens.loading import TokenizerUnavailable, load_tokenizer
from warmpod_indexer.tokens.request import CannotRender, parse_request
from warmpod_indexer.tokens.sandbox import ChatEnvironment
from warmpod_indexer.tokens.template import ChatTemplate, ChatTemplates

SANDBOXES = ChatEnvironment(), ImmutableSandboxedEnvironment()


def request(**fields):
    return parse_request("/tokenize", json.dumps(fields).encode(), default_model="m")


def rendered(source, messages, **options):
    template, variables = template_input({"messages": messages}, ChatTemplates({"default": ChatTemplate(source, {})}))
    return template.render(variables, **options)


@pytest.fixture(scope="module")
def compiled():
    return Tokenizer.from_file(str(smol_folder() / "tokenizer.json")).compile()


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folders = {name: model_folder(tmp_path_factory.mktemp(name), template) for name, template in TEMPLATES.items()}
    return {"own": load_tokenizer(SMOLLM2)} | {name: load_tokenizer(str(folder)) for name, folder in folders.items()}


@pytest.mark.parametrize("name", ["server_chat", "server_bytes128_chat"])
def test_recorded_requests_give_the_recorded_ids(tokenizers, name):
    probes = [step for step in recordings.read(name)[1] if isinstance(step, recordings.Probe)]
    assert sum("messages" in probe.line["request"] for probe in probes) >= 10
    for probe in probes:
        assert tokenizers["own"].tokenize(request(**probe.line["request"])) == probe.prompt.tokens


@pytest.mark.parametrize("template", [*TEMPLATES, "own"])
def test_every_feature_renders_as_real_vllm_rendered_it(tokenizers, template):
    recorded, tokenizer = json.loads(gzip.decompress(RENDERED_BY_VLLM.read_bytes()))[template], tokenizers[template]
    for name, body in (PLAIN_CHATS | ENGINE_CHATS).items():
        ours = tokenizer.tokenize(request(**body), max_model_len=1024)
        assert tokenizer.decode(ours, False) == tokenizer.decode(recorded[name], False), name
        assert ours.tolist() == recorded[name], name


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [said("user", "STOP")]}, "takes no orders"),
        ({"messages": [said("user", [{"type": "input_audio"}])]}, "'input_audio' is not supported"),
        ({"messages": [said("assistant", "", tool_calls=[call("[" + "0," * 600_000)])]}, "over 100,000 JSON values"),
        ({"messages": [QUESTION], "chat_template": "{{ 1 }}"}, "its own chat template"),
        ({"messages": [QUESTION], "continue_final_message": True}, "needs `add_generation_prompt` false"),
        ({"messages": [QUESTION], "truncate_prompt_tokens": -1}, "context length is not known"),
        ({"messages": [QUESTION], "add_special_tokens": "yes"}, "must be true or false"),
    ],
)
def test_what_cannot_be_rendered_says_why(tokenizers, fields, cause):
    with pytest.raises(CannotRender, match=cause):
        tokenizers["tools_and_thinking"].tokenize(request(**fields))


WORDS = "role content type text user system developer assistant tool tool_calls function arguments name id reasoning"
words = st.sampled_from(WORDS.split())
junk = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=4),
    max_leaves=6,
)
OPTIONS = "tools documents chat_template_kwargs reasoning_effort truncate_prompt_tokens truncation_side echo"
odd_messages = st.fixed_dictionaries({"role": words}, optional=dict.fromkeys(("content", "tool_calls"), junk))


@given(st.lists(odd_messages | junk, min_size=1, max_size=3), st.dictionaries(st.sampled_from(OPTIONS.split()), junk))
def test_any_json_is_rendered_or_declined_and_can_be_estimated(tokenizers, messages, options):
    odd = request(messages=messages, **options)
    assert len(estimated_tokens(odd, limit=5)) <= 5
    for tokenizer in tokenizers.values():
        try:
            assert tokenizer.tokenize(odd, max_model_len=1024).typecode == "Q"
        except CannotRender as refusal:
            assert refusal.status == 400


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[0].__class__.__mro__ }}",
        "{{ raise_exception.__globals__.json }}",
        "{% for message in messages %}{{ loop._iterator.x }}{% endfor %}",
        "{{ messages[0].update(role='x') }}",
        "{{ messages.append(1) }}",
        "{{ range(10**9) | list }}",
        "{% include 'LICENSE' %}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(CannotRender):
        rendered(source, [QUESTION])


@pytest.mark.parametrize(
    ("source", "as_parts"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", False),
        ("{% for m in messages %}{% for p in m['content'] | list %}{{ p }}{% endfor %}{% endfor %}", True),
        (
            "{% for m in messages %}{% set content = m.content %}{% for p in content %}{{ p }}{% endfor %}{% endfor %}",
            True,
        ),
        ("{% for m in messages %}{% for p in m.role %}{% endfor %}{{ m.content }}{% endfor %}", False),
    ],
)
def test_content_comes_as_parts_only_to_a_template_that_loops_over_it(source, as_parts):
    wanted = "{'type': 'text', 'text': 'Hi'}" if as_parts else "Hi"
    assert rendered(source, [said("user", "Hi")]) == wanted


def test_the_shortcut_for_plain_attributes_answers_as_the_sandbox_does():
    """It assumes that the sandbox allows a dict's keys and a loop's counters, and does nothing else with them."""
    message = {"role": "user", "_private": 1, "items": 2, "first": 3, "{value}'": 4}
    names = [*dir(dict), *dir(LoopContext), "role", "missing", "_private"]
    reads = [
        f"{owner}{read}" for owner in ("m", "loop", "m.role") for name in names for read in (f".{name}", f"[{name!r}]")
    ]
    # The address of a method differs from one rendering to the next.
    shown = "".join(
        f"{{{{ {read} is defined, {read} is callable or {read} }}}}\n" for read in [*reads, 'm["{value}\'"]']
    )
    source = f"{{% for m in messages %}}{shown}{{% endfor %}}"
    ours, theirs = (sandbox.from_string(source).render(messages=[message] * 2) for sandbox in SANDBOXES)
    assert ours == theirs
    assert "(True, 'user')" in ours and "(True, 4)" in ours and "(False, True)" in ours


@given(st.text(max_size=200))
def test_ids_taken_through_dlpack_equal_the_library_s_own_list(compiled, text):
    """`id_bytes` assumes contiguous 64-bit ids in this process's memory."""
    encoding = compiled.encode(text)
    assert array("Q", id_bytes(encoding)).tolist() == encoding.ids


@given(st.text(st.characters(codec="utf-8")))
def test_the_demo_tokenizer_gives_bytes(text):
    tokenizer = demo_tokenizer()
    assert tokenizer.encode(text).tolist() == list(text.encode())
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_tokens_that_only_the_config_lists_are_added(tmp_path):
    listed = {"49152": {"content": "<think>", "special": False, "normalized": False}}
    (model_folder(tmp_path, added_tokens_decoder=listed) / "generation_config.json").write_text('{"eos_token_id": [0]}')
    tokenizer = load_tokenizer(str(tmp_path))
    assert (tokenizer.encode("<think>").tolist(), tokenizer.eos_ids) == ([49152], {0, 2})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", '{"model": {"ty', "cannot load the tokenizer of"),
        ("tokenizer_config.json", "[1]", "tokenizer_config.json is not a JSON object"),
        ("chat_template.jinja", "{% for %}", "not valid Jinja"),
    ],
)
def test_a_broken_folder_is_named_with_its_fault(tmp_path, name, content, cause):
    file = model_folder(tmp_path) / name
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(TokenizerUnavailable, match=cause):
        load_tokenizer(str(tmp_path))
