"""Reads a request trace in Mooncake's format: one JSON object a line."""

import gzip
import itertools
import json
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from warmpod.simulate.traffic import Arrival, Piece, Traffic
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.text_files import decode_text

_MOST_TOKENS = 100_000_000
_EXAMPLE = '{"timestamp": 0, "input_length": 700, "output_length": 50, "hash_ids": [0, 1]}'


class _TraceLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    """Milliseconds, from any origin."""
    input_length: Annotated[int, msgspec.Meta(ge=1, le=_MOST_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=_MOST_TOKENS)]
    hash_ids: list[int | str]
    """One id for each block of the prompt. Equal ids mean an equal prefix."""


def read_trace(path: Path, hash_tokens: int, limit: int | None = None) -> Traffic:
    """The earliest `limit` requests. `hash_tokens` is how many tokens one of `hash_ids` stands for."""
    lines = sorted(_read_lines(path, hash_tokens), key=lambda line: line.timestamp)[:limit]
    if not lines:
        raise UsageError(f"{path} holds no requests. Each line should look like {_EXAMPLE}")
    fresh = itertools.count(1)
    ids: dict[str, int] = {}
    arrivals = []
    for line in lines:
        prompt, left = [], line.input_length
        for hash_id in map(str, line.hash_ids):
            if hash_id not in ids:
                ids[hash_id] = next(fresh)
            prompt.append(Piece(ids[hash_id], min(left, hash_tokens)))
            left -= prompt[-1].length
        if left:
            prompt.append(Piece(next(fresh), left))
        # An engine always samples one token.
        output = Piece(next(fresh), max(1, line.output_length))
        arrivals.append(Arrival((line.timestamp - lines[0].timestamp) / 1000, tuple(prompt), output))
    return Traffic(path.name, arrivals, hash_tokens)


def _read_lines(path: Path, hash_tokens: int) -> Iterator[_TraceLine]:
    for number, text in enumerate(_read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        # A byte order mark starts each file that was joined to make this one.
        if not (text := text.lstrip("\ufeff").strip()):
            continue
        try:
            # Not strict, so that 512.0 and "512", which other tools write for 512, are taken as meant.
            line = msgspec.convert(json.loads(text), _TraceLine, strict=False)
        except json.JSONDecodeError as error:
            cause = f"JSON is malformed at column {error.colno}: {error.msg}"
            raise UsageError(f"{path}, line {number}: {cause}. Each line should look like {_EXAMPLE}") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {number}: {error}. Each line should look like {_EXAMPLE}") from None
        # A last, partial block may have an id or not. No ids at all say that the prompt shares nothing.
        if line.hash_ids and abs(len(line.hash_ids) * hash_tokens - line.input_length) >= hash_tokens:
            raise UsageError(
                f"{path}, line {number}: {len(line.hash_ids)} hash_ids of {hash_tokens} tokens each do not fit an "
                f"input_length of {line.input_length}. If an id stands for another number of tokens, set --hash-tokens."
            )
        yield line


def _read_text(path: Path) -> str:
    try:
        data = sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    try:
        # Only ids and unknown fields hold text. Escaping keeps ids apart even in a file that is not UTF-8.
        return decode_text(data, "surrogateescape")
    except UnicodeError as error:
        raise UsageError(f"cannot read {path}: {error}") from None
