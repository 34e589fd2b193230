"""Finds the highest load, or the fewest pods, at which a goal is met. Both take latency to rise with the load."""

import math
from collections.abc import Callable
from typing import NamedTuple

from warmpod.simulate.results import Result

_WIDEST_FACTOR = 1024
_PRECISION = 1.03
MOST_PODS = 4096


class Found(NamedTuple):
    value: float
    result: Result
    at_limit: bool = False
    """The goal was met at the end of the range that is searched."""


def highest_speed(start: float, attempt: Callable[[float], Result | None]) -> Found | None:
    """To within 3%. `attempt` gives None for a speed that misses the goal."""
    best: Found | None = None
    speed, missed = start, math.inf
    while best is None or missed / best.value > _PRECISION:
        if result := attempt(speed):
            best = Found(speed, result)
        else:
            missed = speed
        if best is None:
            speed /= 2
            if speed < start / _WIDEST_FACTOR:
                return None
        elif missed == math.inf:
            speed *= 2
            if speed > start * _WIDEST_FACTOR:
                return best._replace(at_limit=True)
        else:
            speed = math.sqrt(best.value * missed)
    return best


def fewest_pods(start: int, attempt: Callable[[int], Result | None]) -> Found | None:
    best: Found | None = None
    pods, missed = start, 0
    while best is None or best.value - missed > 1:
        if result := attempt(pods):
            best = Found(pods, result)
        else:
            missed = pods
        if best is None and pods >= MOST_PODS:
            return None
        pods = min(2 * pods, MOST_PODS) if best is None else int(best.value + missed) // 2
    return best


def prefill_counts(pods: int) -> list[int]:
    """The mixes of roles to try on a fleet: every one on a small fleet, and each tenth on a large one."""
    return sorted({min(pods - 1, max(1, round(pods * tenths / 10))) for tenths in range(1, 10)} - {0})
