"""Decodes untrusted JSON, within bounds on its depth and on the work that it takes."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import msgspec

from warmpod_indexer import kernel
from warmpod_proto.runtime.errors import ApiError

MAX_VALUES = 500_000
# A decoder holds the interpreter from start to end, even in a thread. This many values take it some 20 ms.
_VALUES_AT_ONCE = 50_000
_SLICE = 2**18
# A longer string is left undecoded, as a `msgspec.Raw`: Python would take four times its size, and 0.1 s.
_LONGEST_STRING = 2**23
_MAX_FIELDS = 10_000
_LONGEST_ESCAPE = 6
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_NESTING = [(byte in b"[{") - (byte in b"]}") for byte in range(256)]
_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_raw_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_LONE_SURROGATE = re.compile(rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)")
_Value = TypeVar("_Value")


class _Key(str):
    """Makes the decoder call back into Python for each key, where other threads get their turn."""

    __slots__ = ()


_raw_members = msgspec.json.Decoder(dict[_Key, msgspec.Raw], dec_hook=lambda _, key: _Key(key)).decode


class Decoded(NamedTuple):
    value: Any
    values: int
    """How many values it holds, at any depth."""


def decode(text: bytes, max_depth: int) -> Decoded:
    decoder: Callable[[bytes], Any] = msgspec.json.decode
    if len(text) > 2 * _SLICE:
        for values, _ in _scan(text, max_depth):
            if values > MAX_VALUES:
                raise _too_many()
            if values > _VALUES_AT_ONCE or len(text) > _LONGEST_STRING:
                decoder = _decode_in_pieces
    value = _decoded(decoder, text, max_depth)
    # Walking a decoded value is far quicker than scanning its text.
    if (count := kernel.count_values(value, max_depth)) is None:
        raise _too_deep(max_depth)
    return Decoded(value, count)


def raw_fields(text: bytes, max_depth: int) -> dict[str, msgspec.Raw]:
    """An object's fields, left undecoded. Numbers are not counted, since lists of token ids are long."""
    harmless = len(text) <= 2 * MAX_VALUES and text.count(b"[") + text.count(b"{") <= max_depth
    if not harmless and any(strings > MAX_VALUES for _, strings in _scan(text, max_depth)):
        raise _too_many()
    fields: dict[str, msgspec.Raw] = _decoded(_raw_fields if len(text) <= _SLICE else _raw_members, text, max_depth)
    check_field_count(fields)
    return {str(name): value for name, value in fields.items()}


def check_field_count(fields: Sized) -> None:
    if len(fields) > _MAX_FIELDS:
        raise ApiError(400, f"The body has over {_MAX_FIELDS:,} fields.", code="too_many_values")


def text_pieces(string: msgspec.Raw) -> Iterator[str]:
    """The text of a string that was left undecoded. What is no valid text is left out or replaced."""
    rest = memoryview(string)[1:-1]
    while rest:
        # A cut inside an escape or a character does not decode, and one of the next few does.
        for end in range(_SLICE, _SLICE + _LONGEST_ESCAPE):
            with suppress(ValueError):
                yield json.loads(b"".join((b'"', rest[:end], b'"')).decode()).encode(errors="replace").decode()
                break
        rest = rest[end:]


def leniently(decoder: Callable[[bytes], _Value], text: bytes) -> _Value:
    """Engines take a byte order mark, and the half of an emoji that is left when a client cuts a text short."""
    text = text.removeprefix(BOM_UTF8)
    try:
        return decoder(text)
    except msgspec.DecodeError:
        if (mended := _without_lone_surrogates(text)) == text:
            raise
    return decoder(mended)


def not_an_object() -> ApiError:
    return ApiError(400, "The body must be a JSON object.", code="invalid_json")


def _decode_in_pieces(text: bytes | msgspec.Raw) -> Any:
    """Decodes a long array or object a member at a time, so that other threads can run in between."""
    if len(text) > _SLICE:
        opening = text.lstrip()[:1] if isinstance(text, bytes) else memoryview(text)[:1]
        if opening == b"[":
            return [_decode_in_pieces(item) for item in _raw_items(text)]
        if opening == b"{":
            return {str(key): _decode_in_pieces(item) for key, item in _raw_members(text).items()}
        if opening == b'"' and len(text) > _LONGEST_STRING:
            return msgspec.Raw(text.strip()) if isinstance(text, bytes) else text
    return msgspec.json.decode(text)


def _without_lone_surrogates(text: bytes) -> bytes:
    masked, mended = b"".join(_slices(text)), bytearray(text)
    for start in range(0, len(masked), _SLICE):
        # The search runs on far enough to see the other half of a pair that starts in this slice.
        for half in _LONE_SURROGATE.finditer(masked, start, start + _SLICE + 12):
            if half.start() < start + _SLICE:
                mended[half.start() : half.end()] = rb"\ufffd"
    return bytes(mended)


def _slices(text: bytes) -> Iterator[bytes]:
    """The text with its escaped backslashes blanked out. Each backslash that is left starts an escape in its slice."""
    carried = b""
    for start in range(0, len(text), _SLICE):
        piece = (carried + text[start : start + _SLICE]).replace(b"\\\\", b"  ")
        carried = b"\\" if piece.endswith(b"\\") else b""
        yield piece.removesuffix(carried)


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
    for piece in _slices(text):
        runs = piece.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).split(b'"')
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
