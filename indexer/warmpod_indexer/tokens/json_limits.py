"""Decodes JSON from strangers, within bounds on its depth and on the work that it takes."""

import gc
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import msgspec

from warmpod_proto.runtime.errors import ApiError

# A decoder holds the interpreter from start to end, even in a thread. This many values take some 50 ms.
MAX_VALUES = 500_000
_SLICE = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_NESTING = [(byte in b"[{") - (byte in b"]}") for byte in range(256)]
_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_LONE_SURROGATE = re.compile(rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)")
_Value = TypeVar("_Value")


class Decoded(NamedTuple):
    value: Any
    values: int
    """How many values it holds, at any depth."""


def decode(text: bytes, max_depth: int) -> Decoded:
    if len(text) > 2 * MAX_VALUES and any(values > MAX_VALUES for values, _ in _scan(text, max_depth)):
        raise _too_many()
    value = _decoded(msgspec.json.decode, text, max_depth)
    # Walking the value, a level at a time and in C, is far quicker than scanning its text.
    level, values = [value], 0
    for _ in range(max_depth):
        if not (level := gc.get_referents(*level)):
            break
        values += len(level)
    if any(isinstance(item, dict | list) for item in level):
        raise _too_deep(max_depth)
    return Decoded(value, values)


def raw_fields(text: bytes, max_depth: int) -> dict[str, msgspec.Raw]:
    """An object's fields, left undecoded. Numbers are not counted, since lists of token ids are long."""
    harmless = len(text) <= 2 * MAX_VALUES and text.count(b"[") + text.count(b"{") <= max_depth
    if not harmless and any(strings > MAX_VALUES for _, strings in _scan(text, max_depth)):
        raise _too_many()
    fields: dict[str, msgspec.Raw] = _decoded(_raw_fields, text, max_depth)
    return fields


def leniently(decoder: Callable[[bytes], _Value], text: bytes) -> _Value:
    """Engines take a byte order mark, and the half of an emoji that is left when a client cuts a text short."""
    try:
        return decoder(text)
    except msgspec.DecodeError:
        # With escaped backslashes spelt otherwise, every backslash that is left starts an escape.
        mended, halves = _LONE_SURROGATE.subn(rb"\\ufffd", text.replace(b"\\\\", b"\\u005c"))
        if not halves and not text.startswith(BOM_UTF8):
            raise
    return decoder(mended.removeprefix(BOM_UTF8))


def not_an_object() -> ApiError:
    return ApiError(400, "The body must be a JSON object.", code="invalid_json")


def _decoded(decoder: Callable[[bytes], Any], text: bytes, max_depth: int) -> Any:
    try:
        return leniently(decoder, text)
    except RecursionError:
        raise _too_deep(max_depth) from None
    except UnicodeDecodeError:
        raise ApiError(400, "The body is not valid JSON. It is not UTF-8.", code="invalid_json") from None
    except msgspec.DecodeError as error:
        if str(error).startswith("Expected `object`"):
            raise not_an_object() from None
        raise ApiError(400, f"The body is not valid JSON. {error}.", code="invalid_json") from None


def _scan(text: bytes, max_depth: int) -> Iterator[tuple[int, int]]:
    """Checks the depth, and yields the values and strings so far. Other threads can run between its slices."""
    values = quotes = depth = 0
    escaped = b""
    for start in range(0, len(text), _SLICE):
        piece = (escaped + text[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.translate(None, _NOT_STRUCTURE).split(b'"')
        outside = b"".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        brackets = outside.replace(b",", b"")
        depths = list(accumulate(map(_NESTING.__getitem__, brackets), initial=depth))
        if max(depths) > max_depth:
            raise _too_deep(max_depth)
        depth = depths[-1]
        values += len(outside) - len(brackets) // 2
        yield values, quotes // 2


def _too_deep(max_depth: int) -> ApiError:
    return ApiError(400, f"The body nests arrays and objects over {max_depth} deep.", code="json_too_deep")


def _too_many() -> ApiError:
    return ApiError(400, f"The body holds over {MAX_VALUES:,} JSON values.", code="too_many_values")
