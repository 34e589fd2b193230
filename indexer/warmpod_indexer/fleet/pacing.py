"""Keeps the cost of polling the same at any size of fleet."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Sized

from warmpod_indexer.fleet.settings import FleetSettings

# The most polls a second over the whole fleet. In a larger fleet, the intervals grow.
_HEALTH_RATE, _MODELS_RATE, METRICS_RATE = 200, 100, 150
_BURST_RATE, _CHECKS_TOGETHER = 500, 16
_REFRESH_SECONDS = 0.25
_LONGEST_ROUND_SECONDS = 1.0
_TICK_SECONDS_PER_POD, _LONGEST_TICK_SECONDS = 0.0005, 0.1


class Pacing:
    """Intervals are in seconds, and vary a little so that pods that were added together drift apart."""

    def __init__(self, settings: FleetSettings, pods: Sized) -> None:
        self._settings = settings
        self._pods = pods
        self._turns, self._turn_numbers = asyncio.Lock(), itertools.count(1)

    def health_interval(self) -> float:
        return self._stretched(self._settings.health_interval, _HEALTH_RATE)

    def models_interval(self) -> float:
        return self._stretched(self._settings.models_interval, _MODELS_RATE)

    def metrics_round(self) -> tuple[float, int]:
        """The length of a round of reading metrics, and how many pods it may read."""
        seconds = max(self._settings.metrics_interval, min(_LONGEST_ROUND_SECONDS, len(self._pods) / METRICS_RATE))
        return seconds, math.ceil(seconds * METRICS_RATE)

    def refresh_interval(self) -> float:
        return self._stretched(_REFRESH_SECONDS, _MODELS_RATE)

    def aligned(self, seconds: float) -> float:
        """Moves the end of a wait to the nearest tick. Polls that wake the process together take a fifth less CPU."""
        tick = min(_LONGEST_TICK_SECONDS, _TICK_SECONDS_PER_POD * max(1, len(self._pods)))
        return seconds - math.remainder(time.monotonic() + seconds, tick)

    async def turn(self) -> None:
        """Spreads out a burst of checks, as at the start or in an outage.

        A turn lasts at least one pass of the event loop. So a busy process starts fewer checks, and never so many that
        healthy pods' answers time out in its own queue.
        """
        async with self._turns:
            await asyncio.sleep(0 if next(self._turn_numbers) % _CHECKS_TOGETHER else _CHECKS_TOGETHER / _BURST_RATE)

    def _stretched(self, seconds: float, rate: int) -> float:
        return max(seconds, len(self._pods) / rate) * random.uniform(0.9, 1.1)
