"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable
from typing import TypeVarTuple

Arguments = TypeVarTuple("Arguments")


class Clock:
    """Runs calls in order of their time, and those of one time in the order in which they were planned."""

    def __init__(self) -> None:
        self.now = 0.0
        self._planned: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []
        self._order = itertools.count()

    def at(self, time: float, call: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        heapq.heappush(self._planned, (max(time, self.now), next(self._order), call, arguments))

    def run_next(self) -> None:
        self.now, _, call, arguments = heapq.heappop(self._planned)
        call(*arguments)
