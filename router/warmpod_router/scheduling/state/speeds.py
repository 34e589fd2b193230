"""How fast pods prefill and decode, learned from their answers.

Work is measured in reference seconds: the time that a 32B model takes on two H100s. Only its shape matters, since
each pod learns its own pace, which is the seconds that it takes per reference second.
"""

import bisect
import itertools
import math
from collections import deque

_PREFILL_TOKEN = 55e-6
_PREFILL_CONTEXT = 1.7e-9
_STEP = 12e-3
_STEP_CONTEXT = 46e-9

STEP_TOKENS = 8192
"""The prompt tokens that an engine computes in one step."""

_SAMPLES = 32
_QUANTILE = 0.4  # Below the median, since all that disturbs a sample makes it longer.
_DOUBTED_WORK = 0.25
_LEAST_NOISE = math.log(1.1)
_FORGET_SECONDS = 120.0


def prefill_work(cached: float, tokens: float) -> float:
    """The work of computing a prompt beyond its cached prefix."""
    return (tokens - cached) * (_PREFILL_TOKEN + _PREFILL_CONTEXT * (tokens + cached) / 2)


def context_work(tokens: float) -> float:
    """What `tokens` of context add to each decode step."""
    return _STEP_CONTEXT * tokens


def step_work(context_tokens: float) -> float:
    return _STEP + _STEP_CONTEXT * context_tokens


class Mean:
    """The mean of about the last 200 values, and a guess until there is one."""

    __slots__ = ("count", "value")

    def __init__(self, guess: float) -> None:
        self.value = guess
        self.count = 0

    def add(self, value: float) -> None:
        self.count += 1
        self.value += (value - self.value) / min(self.count, 200)


class PoolPace:
    """The pace of a whole pool at one kind of work. Both means are of logarithms."""

    def __init__(self) -> None:
        self.mean = Mean(0.0)
        self.scatter = Mean(0.0)
        """How far a sample tends to lie from its own pod's pace."""


class Pace:
    """One pod's pace at one kind of work. It leans on the pool's while its own samples are few, old or noisy."""

    def __init__(self, pool: PoolPace) -> None:
        self._pool = pool
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)
        self._own = self._work = self._observed_at = 0.0

    def observe(self, seconds: float, work: float, now: float) -> None:
        if seconds <= 0 or work <= 0:
            return
        sample = math.log(seconds / work)
        if self._samples:
            self._pool.scatter.add(min(1.0, abs(sample - self._own)))
        self._samples.append((sample, work))
        self._work, self._observed_at = self._work + work, now
        ordered = sorted(self._samples)
        weights = list(itertools.accumulate([weight for _, weight in ordered]))
        self._own = ordered[bisect.bisect_left(weights, _QUANTILE * weights[-1])][0]
        self._pool.mean.add(self._own)

    def offset(self, now: float, guess: float = 0.0) -> float:
        """The logarithm of this pod's pace over the pool's. It stays at `guess` until the samples say otherwise."""
        if not self._samples:
            return guess
        # Old samples lose their weight, so a pod that was slow while it warmed up is tried again.
        trust = self._work / (self._work + _DOUBTED_WORK) * math.exp(min(0, self._observed_at - now) / _FORGET_SECONDS)
        difference = (self._own - self._pool.mean.value - guess) * trust
        # Equal pods must cost the same, or noise would decide between them.
        noise = max(_LEAST_NOISE, self._pool.scatter.value * (1 + 6 / math.sqrt(len(self._samples))))
        return guess + difference * min(1.0, max(0.0, 3 * abs(difference) / noise - 2))


class Pool:
    """The pods that serve one model: what their requests and their speeds have lately been like."""

    def __init__(self) -> None:
        self.prompt_tokens = Mean(1000)
        self.output_tokens = Mean(200)
        self.prefill_seconds = Mean(0.1)
        self.decode_seconds = Mean(3.0)
        self.prefill = PoolPace()
        self.decode = PoolPace()
        self.placed = 0
        self.targets = 0

    @property
    def measured(self) -> bool:
        return bool(self.prefill.mean.count or self.decode.mean.count)

    @property
    def prefill_pace(self) -> float:
        return math.exp((self.prefill if self.prefill.mean.count else self.decode).mean.value)

    @property
    def decode_pace(self) -> float:
        return math.exp((self.decode if self.decode.mean.count else self.prefill).mean.value)


class Speeds:
    """One pod's paces. Where one kind has few samples, the other stands in for it."""

    def __init__(self, pool: Pool) -> None:
        self.prefill = self.decode = 1.0
        self.prefill_pace = Pace(pool.prefill)
        self.decode_pace = Pace(pool.decode)
        self._pool = pool

    def refresh(self, now: float) -> None:
        pool = self._pool
        decode = self.decode_pace.offset(now)
        prefill = self.prefill_pace.offset(now, guess=decode)
        self.prefill = pool.prefill_pace * math.exp(prefill)
        self.decode = pool.decode_pace * math.exp(decode if pool.decode.mean.count else prefill)
