"""Legs that are held in the router, because the target that is best for them could not start on them yet.

An engine serves first come, first served, and cannot hand a request on. In the router, a cheap request can pass a
costly one, and a request can still go to another pod that comes free. No step here visits every held leg.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from warmpod_router.scheduling.candidates import NOTHING_HELD, Candidate, HeldLoad, PrefixMatch
from warmpod_router.scheduling.state.target import Target

_FRONT = 32  # How many legs of a line are tried when its target changes. The first may wait for what others do not.

Place = tuple[int, float, float, int]
"""The lowest goes first: the tenant's priority negated, its fair share's tag, when its patience ends, and its id."""


@dataclass(slots=True, eq=False)
class HeldLeg:
    match: PrefixMatch
    best: Candidate
    since: float
    priced_at: float
    place: Place
    held_for: dict[str, float] = field(default_factory=dict)
    """The seconds up to `noted_at`, by cause."""
    cause: str = ""
    noted_at: float = 0.0

    def note_cause(self, cause: str, now: float) -> None:
        if self.cause and now > self.noted_at:
            self.held_for[self.cause] = self.held_for.get(self.cause, 0.0) + now - self.noted_at
        self.cause, self.noted_at = cause, now


_place = attrgetter("place")


class _Line:
    """The legs that wait for one target, in order, with the load that they will bring."""

    def __init__(self) -> None:
        self.legs: list[HeldLeg] = []
        self.due_at = math.inf
        self._columns: tuple[list[float], ...] = [], [], []
        self._totals = [0.0, 0.0, 0.0]

    def add(self, leg: HeldLeg) -> None:
        self.legs.insert(at := bisect_right(self.legs, leg.place, key=_place), leg)
        best, tokens = leg.best, leg.match.tokens
        for column, value in enumerate((best.work * best.target.speeds.prefill, tokens, tokens - best.shared)):
            self._columns[column].insert(at, value)
            self._totals[column] += value

    def remove(self, leg: HeldLeg) -> None:
        del self.legs[at := bisect_left(self.legs, leg.place, key=_place)]
        self._totals = [total - column.pop(at) for total, column in zip(self._totals, self._columns, strict=True)]

    def load_before(self, place: Place) -> HeldLoad:
        count = bisect_left(self.legs, place, key=_place)
        if 2 * count < len(self.legs):
            return HeldLoad(count, *[sum(column[:count]) for column in self._columns])
        behind = [sum(column[count:]) for column in self._columns]
        return HeldLoad(count, *[total - rest for total, rest in zip(self._totals, behind, strict=True)])


class HoldQueue:
    def __init__(self) -> None:
        self.legs: dict[int, HeldLeg] = {}
        """By id, oldest first."""
        self._order: list[HeldLeg] = []
        self._lines: dict[Target, _Line] = {}
        self._cursor = 0

    def add(self, leg: HeldLeg, due_at: float) -> None:
        self.legs[leg.match.request.leg] = leg
        insort(self._order, leg, key=_place)
        self._join(leg, due_at)

    def move(self, leg: HeldLeg, best: Candidate, due_at: float) -> None:
        self._leave(leg)
        leg.best = best
        self._join(leg, due_at)

    def remove(self, leg: HeldLeg) -> None:
        del self.legs[leg.match.request.leg], self._order[bisect_left(self._order, leg.place, key=_place)]
        self._leave(leg)

    def note_cause(self, leg: HeldLeg, now: float) -> None:
        """A leg waits for its turn, then for its target's earlier prefills, or else for room in its cache or batch."""
        target = leg.best.target
        is_prefilling = target.queue or max(target.free_at, target.peers.free_at) > now
        leg.note_cause(
            "turn" if self._lines[target].legs[0] is not leg else "prefill" if is_prefilling else "room", now
        )

    def from_the_back(self) -> Iterator[HeldLeg]:
        return reversed(self._order)

    def load_before(self, place: Place, target: Target) -> HeldLoad:
        return line.load_before(place) if (line := self._lines.get(target)) else NOTHING_HELD

    def is_awaited(self, target: Target) -> bool:
        return target in self._lines

    def has_before(self, place: Place, target: Target) -> bool:
        return (line := self._lines.get(target)) is not None and line.legs[0].place < place

    def due_by(self, target: Target, at: float) -> None:
        if line := self._lines.get(target):
            line.due_at = min(line.due_at, at)

    def next_due(self) -> float:
        return min([line.due_at for line in self._lines.values()], default=math.inf)

    def invalidate(self, target: Target) -> None:
        """Has the target's legs priced again, as it may no longer be eligible."""
        for leg in line.legs if (line := self._lines.get(target)) else ():
            leg.priced_at = -math.inf

    def due(self, now: float) -> Iterator[HeldLeg]:
        """The front of each line that is due. The caller removes each leg, or says when it is due again."""
        for line in sorted([line for line in self._lines.values() if line.due_at <= now], key=_first_place):
            front = line.legs[:_FRONT]
            line.due_at = math.inf
            for leg in front:
                leg.best.ahead = line.load_before(leg.place)
                yield leg
            if line.legs and line.legs[0].place > front[-1].place:
                line.due_at = now

    def sample(self, count: int) -> list[HeldLeg]:
        """The first legs, and as many others in rotation, so that each gets to see a pod that has come free."""
        start = self._cursor = self._cursor + count if self._cursor + count < len(self._order) else count
        return self._order[:count] + self._order[start : start + count]

    def _join(self, leg: HeldLeg, due_at: float) -> None:
        target = leg.best.target
        (self._lines.get(target) or self._lines.setdefault(target, _Line())).add(leg)
        self.due_by(target, due_at)

    def _leave(self, leg: HeldLeg) -> None:
        (line := self._lines[leg.best.target]).remove(leg)
        if not line.legs:
            del self._lines[leg.best.target]


def _first_place(line: _Line) -> Place:
    return line.legs[0].place
