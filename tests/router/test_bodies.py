"""The edits to a request, and the reading of an answer."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod_router.protocol.bodies import edited, form_model, tenant_salt
from warmpod_router.protocol.events import EventStream
from warmpod_router.protocol.usage import read_usage
from warmpod_router.scheduling.messages import Usage

values = st.recursive(
    st.none() | st.integers() | st.text(max_size=5), lambda inner: st.lists(inner, max_size=3), max_leaves=5
)
objects = st.dictionaries(st.text(max_size=5), values, max_size=4)


@given(objects, st.none() | st.text(max_size=5), st.sampled_from([None, 2]), st.booleans())
def test_a_salt_changes_nothing_else(fields, own_salt, indent, ensure_ascii):
    fields |= {} if own_salt is None else {"cache_salt": own_salt}
    body, salt = edited(json.dumps(fields, indent=indent, ensure_ascii=ensure_ascii).encode() + b"\n", "key")
    assert salt == tenant_salt("key", own_salt)
    assert json.loads(body) == fields | {"cache_salt": salt}


@given(objects)
def test_a_body_that_needs_no_edit_keeps_its_bytes(options):
    body = json.dumps({"vllm_xargs": options, "prompt": "kv_cache_report_mode"}, indent=1).encode()
    assert edited(body, None) == (body, None)


def test_no_spelling_of_a_field_escapes_an_edit():
    body = b'{"cache_salt": "a", "cache\\u005fsalt": "b", "vllm_x\\u0061rgs": {"kv_cache_report_m\\u006fde": "full"}}'
    sent, salt = edited(body, "key")
    assert json.loads(sent, object_pairs_hook=list) == [("cache_salt", salt), ("vllm_xargs", [])]


def test_a_derived_salt_is_the_same_on_every_replica_and_release():
    assert tenant_salt("key", None) == tenant_salt("key", "") == "yY13o9G4tdSssAwrSYVaqDxRmUQHXqBt"


@pytest.mark.parametrize(
    ("part", "model"),
    [
        (b'Content-Disposition: form-data; name="model"\r\n\r\nwhisper\r\n--b--', "whisper"),
        (b'Content-Disposition: form-data; name="model"\r\nContent-Type: text/plain\r\n\r\nw\r\n--b--', "w"),
        (b"Content-Disposition: form-data; name=model\r\n\r\nwhisper\r\n--b--", "whisper"),
        (b'Content-Disposition: form-data; name="file"; filename="model"\r\n\r\nRIFF\r\n--b--', None),
    ],
)
def test_the_model_of_a_form(part, model):
    assert form_model(b"--b\r\n" + part) == model


@pytest.mark.parametrize(
    ("answer", "usage"),
    [
        (
            {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 8}}},
            Usage(9, 2, 8),
        ),
        ({"usage": {"prompt_tokens": 9, "prompt_tokens_details": None}}, Usage(9, None, None)),
        (
            {
                "response": {
                    "usage": {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 8}}
                }
            },
            Usage(9, 2, 8),
        ),
        ({"usage": {"input_tokens": 1, "output_tokens": 2, "cache_read_input_tokens": 8}}, Usage(None, 2, 8)),
        ({"usage": {"prompt_tokens": -1}}, None),
        ({"usage": None}, None),
        ([], None),
    ],
)
def test_usage_in_each_shape(answer, usage):
    assert read_usage(json.dumps(answer).encode()) == usage


@given(st.lists(st.integers(0, 250)), st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_is_passed_on_in_whole_events_however_it_is_cut(cuts, newline):
    lines = [
        b'data: {"choices": [{"text": "\\"usage\\""}], "usage": null}',
        b'data: {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 8}}}',
        b"data: [DONE]",
    ]
    whole = b"".join(line + newline * 2 for line in lines)
    edges = sorted({0, len(whole), *(cut for cut in cuts if cut < len(whole))})
    events = EventStream()
    passed = [events.feed(whole[start:end]) for start, end in pairwise(edges)]
    assert b"".join(passed) == whole
    assert all(piece.endswith(newline * 2) for piece in passed if piece)
    assert (events.concluded(), events.usage()) == (True, Usage(9, 2, 8))


def test_an_event_without_end_is_not_held_for_ever():
    events = EventStream()
    assert sum(len(events.feed(b"x" * 2**16)) for _ in range(64)) >= 3 * 2**20


def test_transfer_parameters_among_vllms_extra_arguments_are_removed():
    body = json.dumps({"vllm_xargs": {"kv_transfer_params": "x", "ec_transfer_params": 1, "kept": 1}}).encode()
    assert json.loads(edited(body, None)[0]) == {"vllm_xargs": {"kept": 1}}
