"""The rows of a trace file: Mooncake's JSON lines with their dialects, and Azure's and BurstGPT's CSV."""

import csv
import gzip
import io
import itertools
import json
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import msgspec

from warmpod_proto.runtime.errors import UsageError
from warmpod_router.protocol.capture import MeasuredFleet

EXAMPLE = '{"timestamp": 0, "input_length": 700, "output_length": 50, "hash_ids": [0, 1]}'
CHARACTERS_PER_TOKEN = 4

TimeUnit = Literal["ms", "s"]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_MOST_TOKENS = 100_000_000
# Other tools' names for a field, in lower case.
_ALIASES = {
    "created_time": "timestamp",
    "delay": "think_ms",
    "delay_ms": "think_ms",
    "input_tokens": "input_length",
    "contexttokens": "input_length",
    "request tokens": "input_length",
    "output_tokens": "output_length",
    "generatedtokens": "output_length",
    "response tokens": "output_length",
}
_CAPTURE_FIELDS = ("duration_ms", "cached_tokens", "model", "adapter", "conversation", "fleet")
_CSV_FIELDS = ("timestamp", "input_length", "output_length")


class TraceRow(msgspec.Struct, kw_only=True, gc=False):
    input_length: Annotated[int, msgspec.Meta(ge=1, le=_MOST_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=_MOST_TOKENS)]
    timestamp: _Time | None = None
    hash_ids: list[int | str] | None = None
    """One id for each block of the prompt. Equal ids mean an equal prefix."""
    session_id: int | str | None = None
    agent: Any = None
    """A session's sub-agents take their turns beside its own."""
    think_ms: _Time | None = None
    tenant: int | str | None = None
    text_input: str | None = None
    """Set only if `input_length` was estimated from it."""
    duration_ms: _Time | None = None
    """Set in a router's capture, which alone has the fields that follow."""
    cached_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    model: str | None = None
    adapter: str | None = None
    conversation: int | None = None
    fleet: MeasuredFleet | None = None

    line: int = 0
    time_unit: TimeUnit | None = None
    """Set where the format leaves no doubt."""
    hash_tokens: Annotated[int, msgspec.Meta(ge=1)] = 512


def read_rows(path: Path) -> Iterator[TraceRow]:
    lines = _read_lines(path)
    if (first := next(lines, None)) is None:
        return
    is_json = first[1].startswith(("{", "[")) or "," not in first[1]
    columns = None if is_json else _csv_columns(path, first[1])
    for number, text in itertools.chain([first] * is_json, lines):
        try:
            fields = _json_fields(text) if columns is None else _csv_fields(text, columns)
            if fields is not None:
                # Not strict, so that 512.0 and "512", which other tools write for 512, are taken as meant.
                row = msgspec.convert(fields, TraceRow, strict=False)
                if row.timestamp is None and row.session_id is None:
                    raise ValueError("a request needs a `timestamp`, or the `session_id` of the turn before it")
                row.line = number
                yield row
        except (ValueError, RecursionError, csv.Error) as error:
            hint = f". Each line should look like {EXAMPLE}" if is_json else ""
            raise UsageError(f"{path}, line {number}: {error}{hint}") from None


def _json_fields(text: str) -> object:
    try:
        given = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"JSON is malformed at column {error.colno}: {error.msg}") from None
    if not isinstance(given, dict):
        return given
    fields = {_ALIASES[name]: value for name, value in given.items() if name in _ALIASES} | given
    prompt = fields.pop("text_input", None)
    if fields.get("input_length") is None and isinstance(prompt, str):
        fields |= {"input_length": max(1, len(prompt) // CHARACTERS_PER_TOKEN), "text_input": prompt}
    if "duration_ms" in fields and "hash_tokens" in fields:
        return fields | {"line": 0, "time_unit": "ms"}
    fields = {name: value for name, value in fields.items() if name not in _CAPTURE_FIELDS}
    is_alibaba = "chat_id" in fields and "parent_chat_id" in fields
    return fields | {"line": 0, "time_unit": "s" if is_alibaba else None, "hash_tokens": 16 if is_alibaba else 512}


def _csv_columns(path: Path, header: str) -> list[str]:
    columns = [name.strip().lower() for name in next(csv.reader([header]))]
    if not {"timestamp", "contexttokens", "generatedtokens"} <= set(columns) and not (
        {"timestamp", "request tokens", "response tokens"} <= set(columns)
    ):
        raise UsageError(
            f"{path} is neither JSON lines, such as {EXAMPLE}, nor CSV with Azure's columns "
            "(TIMESTAMP, ContextTokens, GeneratedTokens) or BurstGPT's (Timestamp, Request tokens, Response tokens)"
        )
    return [_ALIASES.get(name, name) for name in columns]


def _csv_fields(text: str, columns: list[str]) -> dict[str, object] | None:
    """None for a row with no request: an empty one, a repeated header, or one that BurstGPT logged as failed."""
    cells = [cell.strip() for cell in next(csv.reader([text]))]
    if not any(cells):
        return None
    if len(cells) < len(columns):
        raise ValueError(f"expected {len(columns)} columns, not {len(cells)}")
    time, input_length, output_length = (cells[columns.index(name)] for name in _CSV_FIELDS)
    if time.lower() == "timestamp" or input_length == "0":
        return None
    fields: dict[str, object] = {"timestamp": time, "input_length": input_length, "output_length": output_length}
    if ":" in time:
        date = datetime.fromisoformat(time)
        return fields | {"timestamp": date.replace(tzinfo=date.tzinfo or UTC).timestamp(), "time_unit": "s"}
    return fields | {"time_unit": "s"}


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold something, with their numbers. The file is never in memory whole."""
    try:
        with nullcontext(sys.stdin.buffer) if path == Path("-") else path.open("rb") as file:
            for number, line in enumerate(_decoded(cast(io.BufferedReader, file)), 1):
                # A byte order mark starts each file that was joined to make this one.
                if (line := line.lstrip("\ufeff").strip()) and not line.startswith("#"):
                    yield number, line
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _decoded(file: io.BufferedReader) -> Iterable[str]:
    data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    # Only ids and unknown fields hold text. Escaping keeps ids apart even in a file that is not UTF-8.
    return io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), "surrogateescape")
