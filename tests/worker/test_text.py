import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod_worker.text import TextStream


def decode_pieces(pieces):
    """Tokens here are bytes of any length. As in SentencePiece, a leading space is dropped."""
    return b"".join(pieces).decode(errors="replace").removeprefix(" ")


def stream(tokens, **options):
    text, pieces = TextStream(decode_pieces, **options), []
    for token in tokens:
        pieces.append(text.push(token))
        if text.stopped:
            break
    return [*pieces, text.finish()]


def split(data, sizes):
    tokens = []
    for size in sizes * len(data):
        tokens, data = [*tokens, data[:size]] if data else tokens, data[size:]
    return tokens


@given(st.text("ab é漢🙂"), st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_characters_that_span_tokens_come_out_whole(text, sizes):
    assert "".join(stream(split(text.encode(), sizes), context=[b"x"])) == text


@given(st.lists(st.binary(max_size=3)))
def test_any_bytes_stream_as_they_decode(tokens):
    assert "".join(stream(tokens)) == decode_pieces(tokens)


@given(
    st.text("abé", max_size=20),
    st.text("abé", min_size=1, max_size=4),
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
)
def test_text_ends_before_the_stop_string(text, stop, sizes):
    assert "".join(stream(split(text.encode(), sizes), stops=[stop])) == text.partition(stop)[0]


@pytest.mark.parametrize(
    ("tokens", "pieces"),
    [([b"a<", b"e", b"x"], ["a", "", "<ex", ""]), ([b"a<", b"e"], ["a", "", "<e"]), ([b"a<e", b"nd>b"], ["a", "", ""])],
)
def test_only_what_may_begin_a_stop_string_is_held_back(tokens, pieces):
    assert stream(tokens, stops=["<end>", "never"]) == pieces


def test_a_prompt_that_ends_inside_a_character_is_no_context():
    assert "".join(stream([b"ok"], context=["é".encode()[:1]])) == "ok"
