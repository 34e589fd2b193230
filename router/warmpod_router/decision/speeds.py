"""How fast pods prefill and decode, learned from their answers.

Work is measured in reference seconds: the time that a 32B model takes on two H100s. Only its shape matters, since
each pod learns its own pace, which is the seconds that it takes per reference second.
"""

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
_NOISE = math.log(1.15)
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


class Pace:
    """One pod's pace at one kind of work. It leans on the fleet's while its own samples are few or old."""

    def __init__(self, fleet: Mean) -> None:
        self._fleet = fleet
        """The logarithm of the fleet's pace."""
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)
        self._own = self._work = self._observed_at = 0.0

    def observe(self, seconds: float, work: float, now: float) -> None:
        if seconds <= 0 or work <= 0:
            return
        self._samples.append((math.log(seconds / work), work))
        self._work, self._observed_at = self._work + work, now
        rest = _QUANTILE * sum(weight for _, weight in self._samples)
        for pace, weight in sorted(self._samples):
            self._own, rest = pace, rest - weight
            if rest <= 0:
                break
        self._fleet.add(self._own)

    def value(self, now: float) -> float | None:
        """None while no pod of the fleet has been measured."""
        if not self._fleet.count:
            return None
        # Forgetting gives a pod that was slow once, say while it warmed up, another request in the end.
        trust = self._work / (self._work + _DOUBTED_WORK) * math.exp(min(0, self._observed_at - now) / _FORGET_SECONDS)
        difference = (self._own - self._fleet.value) * trust
        # Equal pods must cost the same, or noise would decide between them.
        return math.exp(self._fleet.value + difference * min(1.0, (difference / _NOISE) ** 2))


class Typical:
    """What the requests and the pods of one fleet have lately been like."""

    def __init__(self) -> None:
        self.prompt_tokens = Mean(1000)
        self.output_tokens = Mean(200)
        self.prefill_seconds = Mean(0.1)
        self.decode_seconds = Mean(3.0)
        self.log_prefill_pace = Mean(0.0)
        self.log_decode_pace = Mean(0.0)
        self.in_flight = 0
        self.targets = 0

    @property
    def decode_pace(self) -> float:
        return math.exp((self.log_decode_pace if self.log_decode_pace.count else self.log_prefill_pace).value)


class Speeds:
    """One pod's paces. Until one kind has been measured, the other stands in for it."""

    def __init__(self, typical: Typical) -> None:
        self.prefill = self.decode = 1.0
        self.measured = False
        self.prefill_pace = Pace(typical.log_prefill_pace)
        self.decode_pace = Pace(typical.log_decode_pace)

    def refresh(self, now: float) -> None:
        prefill, decode = self.prefill_pace.value(now), self.decode_pace.value(now)
        self.prefill, self.decode = prefill or decode or 1.0, decode or prefill or 1.0
        self.measured = bool(prefill or decode)
