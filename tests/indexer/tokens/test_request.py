import json
from codecs import BOM_UTF8

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod_indexer.tokens import json_limits
from warmpod_indexer.tokens.request import Api, parse_model, parse_request
from warmpod_indexer.tokens.rules import DEFAULT_RULES
from warmpod_indexer.tokens.settings import RequestLimits, TokenizerChoice, TokenSettings
from warmpod_proto.runtime.errors import ApiError, UsageError

CHAT, COMPLETIONS = Api.CHAT.value, Api.COMPLETIONS.value
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def parse(path, limits=RequestLimits(), **fields):  # noqa: B008
    return parse_request(path, json.dumps({"model": "m", **fields}, indent=1).encode(), limits)


def refusal(read, *arguments, **fields):
    with pytest.raises(ApiError) as caught:
        read(*arguments, **fields)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), ("", [""]), (["a", "[b"], ["a", "[b"]), ([1, 2], [[1, 2]]), ([[1], [2, 2**40]], [[1], [2, 2**40]])],
)
def test_every_form_of_prompt(prompt, prompts):
    read = parse(COMPLETIONS, prompt=prompt).prompts
    assert [item if isinstance(item, str) else item.tolist() for item in read] == prompts


@pytest.mark.parametrize(
    "prompt",
    [None, [], [[]], 7, [-1], [1.5], [1, "a"], [True], {"a": 1}, [[[1]]], [[1], 2], ["a", 1], [[1], "]"], [2**64]],
)
def test_what_is_no_prompt_is_refused(prompt):
    assert refusal(parse, COMPLETIONS, prompt=prompt).param == "prompt"


def test_embeddings_in_place_of_a_prompt_pass():
    assert parse(COMPLETIONS, prompt_embeds="AAAA").prompts == []


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": "m",}', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"model": "\xff", "prompt": "a"}', "UTF-8"),
        (b'{"prompt": "a"}', "`model`"),
        (b'{"model": 3, "prompt": "a"}', "`model`"),
        (b'{"model": "m", "prompt": "a", "messages": [{}], "cache_salt": 1}', "`cache_salt`"),
        (b'{"a":' * 100_000, "over 64 deep"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_bad_body_is_refused_with_its_cause(path, body, cause):
    assert cause in refusal(parse_request, path, body).message


@given(
    st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", '"'])),
    st.sampled_from([b"", BOM_UTF8]),
    st.integers(1, 99),
)
def test_half_an_emoji_and_a_byte_order_mark_are_read_as_engines_read_them(pieces, mark, slice_bytes):
    text = "".join(pieces)
    body = mark + json.dumps({"model": "m", "prompt": text, "messages": [text]}).encode()
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLICE", slice_bytes)
        assert parse_request(COMPLETIONS, body).prompts == parse_request(CHAT, body).fields["messages"] == [whole]


@pytest.mark.parametrize("messages", [None, [], "Hello"])
def test_a_chat_needs_messages(messages):
    assert refusal(parse, CHAT, messages=messages).param == "messages"


def test_other_paths_tell_the_kind_from_the_body():
    assert parse("/tokenize", **HELLO).api is Api.CHAT
    assert parse("/tokenize", prompt="a").api is Api.COMPLETIONS
    assert parse_request("/tokenize", b'{"prompt": "a"}', default_model="own").model == "own"


@pytest.mark.parametrize(
    ("fields", "api"),
    [
        ({"input": "a"}, Api.RESPONSES),
        (HELLO | {"system": "a"}, Api.MESSAGES),
        (HELLO | {"tools": [{"input_schema": {}}]}, Api.MESSAGES),
        ({"messages": [{"content": [{"type": "tool_result"}]}]}, Api.MESSAGES),
        (HELLO | {"api": "messages"}, Api.MESSAGES),
        (HELLO | {"thinking": {}, "tools": [{"function": {}}]}, Api.CHAT),
        (HELLO, Api.CHAT),
    ],
)
def test_a_body_to_score_shows_its_api(fields, api):
    assert parse("/v1/score", **fields).api is api


def test_engines_own_routes():
    request = parse("/generate", text=["a", "b"], sampling_params={"max_new_tokens": 3})
    assert (request.api, request.prompts, request.max_tokens) == (Api.COMPLETIONS, ["a", "b"], 3)
    assert parse("/generate", input_ids=[1, 2]).prompts[0].tolist() == [1, 2]
    assert parse("/generate", text="a", image_data="x").prompts == []
    assert parse("/tokenize", content="a").prompts == ["a"]


def test_what_the_router_reads():
    request = parse(CHAT, **HELLO, stream=True, max_tokens=9, max_completion_tokens=5, cache_salt="secret")
    assert (request.model, request.stream, request.max_tokens, request.salt) == ("m", True, 5, "secret")
    assert "secret" not in repr(request)
    assert "Hello" not in repr(request)
    odd = parse(CHAT, **HELLO, stream=[], max_tokens="many", cache_salt="")
    assert (odd.stream, odd.max_tokens, odd.salt) == (False, None, None)
    assert parse("/v1/responses", input="a", max_output_tokens=3).max_tokens == 3


@pytest.mark.parametrize(
    ("fields", "reads"),
    [
        ({}, True),
        ({"logprobs": 1}, True),
        ({"echo": True}, True),
        ({"echo": True, "logprobs": 0}, False),
        ({"prompt_logprobs": 0}, False),
    ],
)
def test_prompt_logprobs_skip_the_cache(fields, reads):
    assert DEFAULT_RULES.reads_cache(parse(COMPLETIONS, prompt="a", **fields)) is reads


def test_the_model_alone():
    assert parse_model(b'{"input": [[1, 2]], "model": "\\u006d"}') == "m"
    assert parse_model(b"{}") is None
    assert refusal(parse_model, b'{"model": []}').param == "model"


def test_the_token_limit_is_exact_for_ids():
    limits = RequestLimits(max_prompt_tokens=10)
    assert len(parse(COMPLETIONS, limits, prompt=[7] * 10).prompts[0]) == 10
    for prompt in ([7] * 11, [[7], [7] * 11]):
        assert "over the limit of 10 tokens" in refusal(parse, COMPLETIONS, limits, prompt=prompt).message


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, children), default=0) if isinstance(value, dict | list) else 0


tricky = st.text('[]{}",\\a', max_size=6)
values = st.recursive(
    tricky | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(tricky, inner), max_leaves=12
)


@given(values, st.integers(1, 5), st.integers(1, 9))
def test_the_depth_limit_is_exact_on_every_route(value, limit, slice_bytes):
    fields = {"model": "m", "prompt": "a", "messages": [0], "extra": value}
    body, limits = json.dumps(fields).encode(), RequestLimits(max_json_depth=limit)
    readers = [lambda: parse_request(CHAT, body, limits), lambda: parse_request(COMPLETIONS, body, limits)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLICE", slice_bytes)
        for read in [*readers, lambda: parse_model(body, limits)]:
            if depth_of(fields) > limit:
                assert refusal(read).code == "json_too_deep"
            else:
                assert read()


@given(values, st.integers(1, 9))
def test_a_body_of_many_values_is_decoded_in_pieces_to_the_same_value(value, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLICE", slice_bytes)
        patch.setattr(json_limits, "_VALUES_AT_ONCE", 0)
        assert json_limits.decode(b" " + json.dumps(value, indent=1).encode(), 64).value == value


@given(st.text(st.sampled_from('a"\\\n\u6f6e'), min_size=20), st.booleans(), st.integers(6, 9))
def test_a_very_long_string_stays_json_and_is_read_in_pieces(text, escaped, slice_bytes):
    body = json.dumps({"model": "m", "prompt": text}, ensure_ascii=escaped).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLICE", slice_bytes)
        patch.setattr(json_limits, "_LONGEST_STRING", 20)
        (prompt,) = parse_request(COMPLETIONS, body).prompts
        assert "".join(json_limits.text_pieces(prompt)) == json.loads(bytes(prompt)) == text


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_flood_of_fields_is_refused(path):
    assert refusal(parse, path, **HELLO, prompt="a", **dict.fromkeys(map(str, range(20_000)))).code == "too_many_values"


def test_a_flood_of_values_is_refused_but_long_texts_and_id_lists_are_not():
    assert refusal(parse, CHAT, messages=[{}] * 600_000).code == "too_many_values"
    assert refusal(parse, COMPLETIONS, prompt="a", extra=[1] * 600_000).code == "too_many_values"
    assert "A batch holds at most" in refusal(parse, COMPLETIONS, prompt=["a"] * 70_000).message
    assert parse(CHAT, messages=[{"content": '{"a":[1],' * 300_000}]).model == "m"
    assert len(parse(COMPLETIONS, prompt=[1] * 600_000).prompts[0]) == 600_000


@pytest.mark.parametrize(
    "options",
    [{"max_json_depth": 1000}, {"token_check_rate": 1.5}, {"tokenizer": (TokenizerChoice("a", "b"),) * 2}],
)
def test_senseless_settings_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options)).replace("_", "-")):
        TokenSettings(**options)


def test_a_tokenizer_choice_names_a_model_and_a_source():
    assert TokenizerChoice.parse("org/chat = ./a=b") == TokenizerChoice("org/chat", "./a=b")
    with pytest.raises(ValueError, match="MODEL=NAME_OR_DIR"):
        TokenizerChoice.parse("org/chat")
