"""Reads the commonest score request, a list of token ids, without decoding the list as JSON."""

import re
import secrets

import msgspec

from warmpod_indexer.keys import parse_token_ids
from warmpod_indexer.prompt import Prompt

_LIST_START = re.compile(rb'"prompt"\s*:\s*\[').search
_SMALL = 4096
# Stands in for the list, and proves that the list was the body's own `prompt`: not a nested one, or one in a string.
_MARK = secrets.randbits(62)
_MARK_TEXT = b"%d" % _MARK


class _PlainBody(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    model: str
    prompt: int
    cache_salt: str | None = None
    pods: list[str] | None = None


_decode_plain = msgspec.json.Decoder(_PlainBody).decode


def read_plain_ids(body: bytes, max_tokens: int) -> tuple[Prompt, list[str] | None] | None:
    """The prompt and the pod filter. None for any other body, and for a faulty one: the full reader takes those."""
    if (match := _LIST_START(body, 0, _SMALL)) is None:
        return None
    start = match.end() - 1
    end = body.find(b"]", start) + 1
    if not end or (end - start > 2 * max_tokens and body.count(b",", start, end) >= max_tokens):
        return None
    try:
        plain = _decode_plain(b"%b %b %b" % (body[:start], _MARK_TEXT, body[end:]))
        if plain.prompt != _MARK or not plain.model:
            return None
        tokens = parse_token_ids(memoryview(body)[start:end])
    except (ValueError, RecursionError):
        return None
    return (Prompt(plain.model, tokens, plain.cache_salt or None), plain.pods or None) if tokens else None
