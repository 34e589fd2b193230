"""Tells from a request alone which conversation it belongs to."""

from collections.abc import Mapping

import msgspec
import xxhash

from warmpod_indexer.tokens.request import Fields

SESSION_HEADER = "x-session-id"
_END_CHARACTERS = 512


def conversation_of(headers: Mapping[str, str], fields: Fields) -> int | None:
    """A hash of what every turn repeats: the session header, or else the text of the first user message.

    The system prompt is left out, since clients put the date or retrieved documents there.
    """
    opening = headers.get(SESSION_HEADER) or _first_user_text(fields.get("messages") or fields.get("input"))
    if not opening:
        return None
    # Both ends and the length tell texts apart well enough, and encoding a long one whole is slow.
    ends = opening[:_END_CHARACTERS] + opening[-_END_CHARACTERS:]
    return xxhash.xxh3_64_intdigest(ends.encode(errors="surrogatepass"), len(opening))


def _first_user_text(messages: object) -> str:
    if not isinstance(messages, list):
        return _text(messages)
    for message in messages:
        if isinstance(message, dict) and message.get("role") == "user":
            content = message.get("content")
            # A client may send a text as parts in one turn, to mark it for caching, and as a string in the next.
            parts = content if isinstance(content, list) else [content]
            return "".join([_text(part.get("text") if isinstance(part, dict) else part) for part in parts])
    return ""


def _text(value: object) -> str:
    if isinstance(value, msgspec.Raw):
        return xxhash.xxh3_64_hexdigest(bytes(value))
    return value if isinstance(value, str) else ""
