"""What a router's `--capture` tells beyond a trace: the fleet, and which requests are turns of one conversation."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence

import msgspec

from warmpod.simulate.trace_formats import TraceRow
from warmpod.simulate.traffic import Arrival

log = logging.getLogger(__name__)


def of_busiest_model(timed: list[tuple[float, TraceRow]]) -> list[tuple[float, TraceRow]]:
    """Each model has pods of its own, and a simulation has one pool."""
    counts = Counter(row.model for _, row in timed if row.duration_ms is not None)
    if len(counts) < 2:
        return timed
    ((model, count),) = counts.most_common(1)
    log.warning(
        "taking the %d requests of %r, of %d models. To simulate another, grep for it", count, model, len(counts)
    )
    return [(time, row) for time, row in timed if row.model == model]


def measured_options(rows: Sequence[TraceRow]) -> dict[str, float]:
    """Each of the fleet's figures, as it was last measured."""
    fleets = [msgspec.structs.asdict(row.fleet) | {"block_size": _block_size(row)} for row in rows if row.fleet]
    return {name: value for fleet in fleets for name, value in fleet.items() if value is not None}


def _block_size(row: TraceRow) -> int | None:
    """Blocks that are smaller than the ids' would only slow the simulation down."""
    return max(row.fleet.block_size, row.hash_tokens) if row.fleet and row.fleet.block_size else None


def link_turns(rows: Sequence[TraceRow], arrivals: list[Arrival]) -> None:
    """A request follows one that had ended, is of the same conversation, and whose whole prompt it starts with.

    Its prompt may go on with that one's answer, which the engine has cached. Ids cannot show this, but its hit can.
    """
    open_turns: dict[tuple[int | None, int, int], int] = {}
    repeats_answers = True
    for number, (row, arrival) in enumerate(zip(rows, arrivals, strict=True)):
        if row.duration_ms is None or not row.hash_ids or not (blocks := arrival.prompt[:-1]):
            continue
        ends = [(row.conversation, position, piece.id) for position, piece in enumerate(blocks)]
        found = next((end for end in reversed(ends) if end in open_turns), None)
        if found is not None:
            before, earlier = rows[turn := open_turns[found]], arrivals[turn]
            think = arrival.time - earlier.time - (before.duration_ms or 0) / 1000
            if think > -0.005 and row.input_length > before.input_length:
                del open_turns[found]
                arrivals[number] = arrival._replace(follows=turn, think_seconds=max(0.0, think))
                known = len(earlier.prompt) - 1
                most = min((before.input_length + before.output_length - 1) // row.hash_tokens, len(blocks))
                hit = (row.cached_tokens or 0) // row.hash_tokens
                # A turn that missed tells nothing, and is taken to be like the last one that did tell.
                if tells := known <= hit and known < most:
                    repeats_answers = hit > known + 1 or hit >= most
                if (repeated := min(hit, most) if tells else most * repeats_answers) > known:
                    arrivals[turn] = earlier._replace(repeated_as=tuple(itertools.islice(blocks, repeated)))
        open_turns[ends[-1]] = number
