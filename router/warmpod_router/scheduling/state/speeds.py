"""How fast pods prefill and decode, learned from their answers.

Work is measured in reference seconds: at first, the time that a 32B model takes on two H100s. Each pool learns its own
shape, which is how much of the work grows with the context. Each pod learns its own pace, which is the seconds that
it takes per reference second.
"""

import bisect
import itertools
import math
from collections import OrderedDict, deque

from warmpod_indexer.pods import Role

STEP_TOKENS = 8192
"""The prompt tokens that an engine computes in one step."""
ADAPTER_LOAD_WORK = 0.1

_SAMPLES = 32
_QUANTILE = 0.4  # Below the median, since all that disturbs a sample makes it longer.
_DOUBTED_WORK = 0.25
_LEAST_NOISE = math.log(1.1)
FORGET_SECONDS = 120.0
_SHAPE_MEMORY = 0.99
_SHAPE_DOUBT = 0.3
_CONTEXT_RANGE = 30.0
_MOST_REUSE = 50.0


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
    """The shape and the pace of a whole pool at one kind of work. The pace's means are of logarithms."""

    def __init__(self, fixed: float, per_context_token: float) -> None:
        self.fixed, self.per_context_token = fixed, per_context_token
        """The work of one prefilled token or of one decode step, and what each token of context adds to it."""
        self.mean = Mean(0.0)
        self.scatter = Mean(0.0)
        """How far a sample tends to lie from its own pod's pace."""
        self._first_ratio = per_context_token / fixed
        self._context_share = Mean(0.0)
        self._evidence = 0.0

    def reshape(self, error: float, context_share: float) -> None:
        """A step of least squares: if samples with much context take longer than thought, context costs more."""
        self._context_share.add(context_share)
        usual = self._context_share.value
        self._evidence = _SHAPE_MEMORY * self._evidence + (context_share - usual) ** 2
        change = math.exp(max(-1.0, min(1.0, error)) * (context_share - usual) / (self._evidence + _SHAPE_DOUBT))
        if 1 / _CONTEXT_RANGE < change * self.per_context_token / self.fixed / self._first_ratio < _CONTEXT_RANGE:
            # The usual sample keeps its work, so that the pods' paces stay true.
            self.fixed /= change**usual
            self.per_context_token *= change ** (1 - usual)


class Pace:
    """One pod's pace at one kind of work. It leans on the pool's while its own samples are few, old or noisy."""

    def __init__(self, pool: PoolPace) -> None:
        self._pool = pool
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)
        self._own = self._work = self._observed_at = 0.0

    def observe(self, seconds: float, work: float, units: float, now: float) -> None:
        """`units` is the number of tokens or steps that the work is for."""
        if seconds <= 0 or work <= 0:
            return
        sample = math.log(seconds / work)
        if self._samples:
            self._pool.scatter.add(min(1.0, abs(sample - self._own)))
            self._pool.reshape(sample - self._own, max(0.0, 1 - units * self._pool.fixed / work))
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
        trust = self._work / (self._work + _DOUBTED_WORK) * math.exp(min(0, self._observed_at - now) / FORGET_SECONDS)
        difference = (self._own - self._pool.mean.value - guess) * trust
        # Equal pods must cost the same, or noise would decide between them.
        noise = max(_LEAST_NOISE, self._pool.scatter.value * (1 + 6 / math.sqrt(len(self._samples))))
        return guess + difference * min(1.0, max(0.0, 3 * abs(difference) / noise - 2))


class Pool:
    """The pods that serve one model in one role: what their requests and their speeds have lately been like."""

    def __init__(self, model: str = "", role: Role = "both") -> None:
        self.model, self.role = model, role
        self.prompt_tokens = Mean(1000)
        self.new_tokens = Mean(1000)
        self.output_tokens = Mean(1 if role == "prefill" else 200)
        self.prefill_seconds = Mean(0.1)
        self.decode_seconds = Mean(0.0 if role == "prefill" else 3.0)
        self.prefill = PoolPace(55e-6, 1.7e-9)
        self.decode = PoolPace(12e-3, 46e-9)
        self.transfer = PoolPace(5e-3, 10e-6)
        self.transferred_at = -math.inf
        self.placed = 0
        self.targets = 0
        self.idle: OrderedDict[str, None] = OrderedDict()
        """Pods that have had no request. One that has got some since is dropped when it is next looked at."""

    def prefill_work(self, cached: float, tokens: float) -> float:
        """The work of computing a prompt beyond its cached prefix."""
        return (tokens - cached) * (self.prefill.fixed + self.prefill.per_context_token * (tokens + cached) / 2)

    def context_work(self, tokens: float) -> float:
        """What `tokens` of context add to each decode step."""
        return self.decode.per_context_token * tokens

    def transfer_work(self, tokens: float) -> float:
        """The work of sending `tokens` of KV cache to a decode pod."""
        return self.transfer.fixed + self.transfer.per_context_token * tokens

    def step_work(self, context_tokens: float) -> float:
        return self.decode.fixed + self.decode.per_context_token * context_tokens

    @property
    def reuse(self) -> float:
        """How many prompts a computed token serves, and so about how many turns a conversation has left."""
        return self.prompt_tokens.value / max(self.new_tokens.value, self.prompt_tokens.value / _MOST_REUSE)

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
