import json
from array import array

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from tests.support.chats import smol_folder
from warmpod_indexer.tokens.boundaries import safe_marks
from warmpod_indexer.tokens.cache import TokenCache
from warmpod_indexer.tokens.demo import demo_tokenizer
from warmpod_indexer.tokens.loading import load_tokenizer
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.template import ChatTemplate, ChatTemplates
from warmpod_proto.runtime.errors import ApiError

LETTERS = "ab<>| \nA▁é"
MERGES = [["▁", "a"], ["a", "b"], ["▁", "▁"], ["a", "<"], [">", "a"], [" ", "<"], ["\n", "\n"], ["b", " "]]
MARKS = ["<a>", "<b>", "<a>b", "<a><b>", "b<", "><", "<", " <a>", "a", "ab", "|", "<|", "\n<", "<a> "]
FAMILIES = {
    "plain": {},
    "lower case": {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]}},
    "stripped": {"normalizer": {"type": "Strip", "strip_left": True, "strip_right": True}},
    "words": {"pre_tokenizer": {"type": "Whitespace"}},
    "old SentencePiece": {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        }
    },
    **{
        f"SentencePiece, {scheme}": {
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        }
        for scheme in ("first", "always")
    },
}
rarely = st.sampled_from([False, False, False, True])
added_tokens = st.builds(
    AddedToken, st.sampled_from(MARKS), single_word=rarely, lstrip=rarely, rstrip=rarely, normalized=rarely
)


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(str(smol_folder()))


def tiny_tokenizer(family, added):
    vocabulary = {token: number for number, token in enumerate([*LETTERS, *map("".join, MERGES)])}
    description = {"version": "1.0", "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGES}, **family}
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_tokens(added)
    template = ChatTemplate("".join(token.content for token in added), {})
    return ModelTokenizer(tokenizer.compile(), ChatTemplates({"default": template}), ())


def through(cache, tokenizer, text, salt=None):
    return array("Q", b"".join(cache.encode(tokenizer, text, salt)))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=60)
@given(
    st.lists(added_tokens, min_size=1, max_size=4, unique_by=lambda token: token.content),
    st.randoms(use_true_random=True),
)
def test_cached_equals_uncached_whatever_the_added_tokens(family, added, random):
    tokenizer = tiny_tokenizer(FAMILIES[family], added)
    assume(tokenizer.marks)
    cache, text = TokenCache(3000, piece_characters=random.randint(1, 5)), ""
    for _ in range(12):
        text += "".join(random.choices([*LETTERS, *(token.content for token in added * 2)], k=8))
        assert through(cache, tokenizer, text) == tokenizer.encode(text), text


fragments = st.sampled_from(["<|im_start|>", "<|im_end|>", "<|im_", "|>", "\n", "  ", "12", "'s", "é", "e\u0301"])


@given(st.lists(st.lists(fragments | st.text(max_size=8), max_size=10).map("".join), max_size=6), st.integers(1, 20))
def test_cached_equals_uncached_on_a_real_tokenizer(smol, turns, piece_characters):
    cache, text = TokenCache(2000, piece_characters), ""
    for turn in turns:
        text += turn
        assert through(cache, smol, text) == smol.encode(text)


@pytest.mark.parametrize(
    "others",
    [
        [AddedToken("<a>", lstrip=True, normalized=False)],
        [AddedToken("<a>", single_word=True, normalized=False)],
        [AddedToken("<a>", normalized=True)],
        [AddedToken("<a>", normalized=False), AddedToken("b<", normalized=False)],
        [AddedToken("<a>", normalized=False), AddedToken("|<a>|", normalized=False)],
        [AddedToken("<a>", normalized=False), AddedToken("<a>b", lstrip=True, normalized=False)],
    ],
)
def test_no_cut_where_a_match_is_unsure_or_reaches_back(others):
    assert safe_marks([AddedToken("<a>", normalized=False)], "<a>") == ["<a>"]
    assert safe_marks(others, "<a>") == []


def conversation(turns, subject="tide"):
    return "".join(f"<|im_start|>user\n{f'{subject} {turn} ' * 300}<|im_end|>\n" for turn in range(turns))


def test_the_next_turn_tokenizes_little_more_than_what_is_new(smol):
    cache = TokenCache(2**24)
    through(cache, smol, conversation(80))
    assert cache.encode(smol, conversation(81), None, 10_000) is not None
    assert cache.encode(smol, conversation(81, "moon"), None, 10_000) is None


def test_salts_and_tokenizers_share_nothing(smol):
    cache, text, demo = TokenCache(2**24), conversation(10), demo_tokenizer()
    through(cache, smol, text, "a")
    assert cache.encode(smol, text, "a", 5000) is not None
    assert cache.encode(smol, text, "b", 5000) is None
    assert cache.encode(smol, text, None, 5000) is None
    assert through(cache, demo, text, "a") == demo.encode(text)


def test_the_budget_holds_and_the_least_recently_used_go(smol):
    cache, hot = TokenCache(200_000), conversation(4, "hot")
    for number in range(30):
        through(cache, smol, hot)
        through(cache, smol, conversation(4, f"cold{number}"))
        assert 0 < cache.size <= 200_000
    assert cache.encode(smol, hot, None, 4096) is not None
    assert cache.encode(smol, conversation(4, "cold0"), None, 4096) is None


@pytest.mark.parametrize("budget", [0, 2**24])
def test_a_prompt_over_the_limit_is_refused_and_not_kept(smol, budget):
    cache, text = TokenCache(budget), conversation(10)
    length = len(smol.encode(text))
    with pytest.raises(ApiError, match="over the limit"):
        cache.encode(smol, text, None, max_tokens=length - 1)
    assert cache.size == 0
    assert cache.encode(smol, text, None, max_tokens=length)


def test_a_budget_of_zero_keeps_nothing(smol):
    cache = TokenCache(0)
    assert through(cache, smol, conversation(5)) == smol.encode(conversation(5))
    assert cache.size == 0
