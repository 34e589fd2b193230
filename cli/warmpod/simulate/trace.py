"""Turns the rows of a trace into traffic: their times, their conversations and their shared prefixes."""

import heapq
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path

from warmpod.simulate import captures
from warmpod.simulate.trace_formats import CHARACTERS_PER_TOKEN, EXAMPLE, TimeUnit, TraceRow, read_rows
from warmpod.simulate.traffic import Arrival, Piece, Traffic
from warmpod_proto.runtime.errors import UsageError

log = logging.getLogger(__name__)

_UNLIKELY_RATE = 200  # Requests a second.
_UNIX_SECONDS = (1e9, 4e9)
_TOKENS_WITHOUT_IDS = 128


def read_trace(
    path: Path, hash_tokens: int | None = None, limit: int | None = None, time_unit: TimeUnit | None = None
) -> Traffic:
    """The earliest `limit` requests. `hash_tokens` and `time_unit` override what the format says."""
    timed = _timed(_checked(path, read_rows(path), hash_tokens), time_unit)
    earliest = heapq.nsmallest(limit, timed, key=itemgetter(0)) if limit else sorted(timed, key=itemgetter(0))
    if not earliest:
        raise UsageError(f"{path} holds no requests. Each line should look like {EXAMPLE}")
    earliest = captures.of_busiest_model(earliest)
    rows = [row for _, row in earliest]
    if time_unit is None:
        _check_time_unit(path, rows)
    if estimated := sum(row.text_input is not None for row in rows):
        log.warning("%d requests have only text, taken as %d characters a token", estimated, CHARACTERS_PER_TOKEN)
    pieces, arrivals = _Pieces(), list[Arrival]()
    latest: dict[tuple[str, str], int] = {}
    for time, row in earliest:
        time, session = time - earliest[0][0], _session(row)
        follows = latest.get(session) if session else None
        if session:
            latest[session] = len(arrivals)
        tenant = None if row.tenant in (None, "") else str(row.tenant)
        # An engine always samples one token.
        arrival = Arrival(time, pieces.of(row), pieces.new(max(1, row.output_length)), row.adapter, tenant=tenant)
        if follows is not None:
            before = arrivals[follows]
            think = time - before.time if row.think_ms is None else row.think_ms / 1000
            # AIPerf's turns hold only what is new, and the client adds the history.
            history = (*before.prompt, before.output) if row.hash_ids is None else ()
            arrival = arrival._replace(prompt=history + arrival.prompt, follows=follows, think_seconds=think)
        arrivals.append(arrival)
    captures.link_turns(rows, arrivals)
    sizes = [row.hash_tokens for row in rows if row.hash_ids is not None]
    block_size = min(sizes, default=hash_tokens or _TOKENS_WITHOUT_IDS)
    return Traffic(path.name, arrivals, block_size, measured=captures.measured_options(rows))


class _Pieces:
    """Gives equal ids one piece, so that a conversation's history is in memory once."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._known: dict[str, Piece] = {}

    def new(self, length: int) -> Piece:
        return Piece(next(self._ids), length)

    def of(self, row: TraceRow) -> tuple[Piece, ...]:
        if row.text_input is not None:
            return (self._known.setdefault(f"text {row.text_input}", self.new(row.input_length)),)
        known, size = self._known, row.hash_tokens
        prompt = [known.get(name) or known.setdefault(name, self.new(size)) for name in map(str, row.hash_ids or ())]
        left = row.input_length - len(prompt) * size
        if left < 0:
            prompt[-1] = Piece(prompt[-1].id, size + left)
        return (*prompt, self.new(left)) if left > 0 else tuple(prompt)


def _session(row: TraceRow) -> tuple[str, str] | None:
    return None if row.session_id is None else (str(row.session_id), str(row.agent))


def _checked(path: Path, rows: Iterable[TraceRow], hash_tokens: int | None) -> Iterator[TraceRow]:
    for row in rows:
        row.hash_tokens = size = hash_tokens or row.hash_tokens
        # A last, partial block may have an id or not. No ids at all say that the prompt shares nothing.
        if row.hash_ids and abs(len(row.hash_ids) * size - row.input_length) >= size:
            raise UsageError(
                f"{path}, line {row.line}: {len(row.hash_ids)} hash_ids of {size} tokens each do not fit an "
                f"input_length of {row.input_length}. If an id stands for another number of tokens, set --hash-tokens."
            )
        yield row


def _timed(rows: Iterable[TraceRow], time_unit: TimeUnit | None) -> Iterator[tuple[float, TraceRow]]:
    """Each row with its time in seconds. A turn without a timestamp comes its delay after the one before."""
    latest: dict[tuple[str, str] | None, float] = {}
    for row in rows:
        if row.timestamp is None:
            time = latest.get(_session(row), 0.0) + (row.think_ms or 0) / 1000
        else:
            time = row.timestamp / (1 if (time_unit or row.time_unit) == "s" else 1000)
        latest[_session(row)] = time
        yield time, row


def _check_time_unit(path: Path, rows: Sequence[TraceRow]) -> None:
    """Mooncake's format has milliseconds, but other tools write seconds into the same field."""
    times = [row.timestamp for row in rows if row.timestamp is not None and row.time_unit is None]
    if not times or not (span := max(times) - min(times)):
        return
    rate = (len(times) - 1) / span * 1000
    like_seconds = any(time % 1 for time in times) or _UNIX_SECONDS[0] < times[0] < _UNIX_SECONDS[1]
    doubt = (
        f"{path}: the timestamps may be seconds. As milliseconds they make {rate:,.1f} requests a second, "
        f"and as seconds {rate / 1000:,.3g}. Say which with --time-unit s or --time-unit ms."
    )
    if like_seconds and rate > _UNLIKELY_RATE:
        raise UsageError(doubt)
    if like_seconds or rate > _UNLIKELY_RATE:
        log.warning("%s They are taken as milliseconds.", doubt)
