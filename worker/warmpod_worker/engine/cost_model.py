"""How long a step takes on a pod that only keeps time. The defaults roughly fit a 32B model on two H100s."""

import math
from dataclasses import dataclass
from typing import Annotated

from warmpod_proto.runtime.settings import Settings
from warmpod_worker.engine.scheduler import Batch
from warmpod_worker.engine.sequence import Sequence


@dataclass(frozen=True, kw_only=True)
class CostSettings(Settings):
    step_ms: Annotated[float, "Cost model: milliseconds that every step takes."] = 12.0
    decode_context_ns: Annotated[float, "Cost model: nanoseconds a step takes per context token being decoded."] = 46.0
    prefill_token_us: Annotated[float, "Cost model: microseconds to prefill a token."] = 55.0
    prefill_context_ns: Annotated[float, "Cost model: nanoseconds more to prefill a token, per token before it."] = 1.7
    adapter_load_ms: Annotated[float, "Cost model: milliseconds to bring an adapter into the batch."] = 0.0
    transfer_token_us: Annotated[float, "Cost model: microseconds to fetch a token's KV cache from a prefill pod."] = (
        10.0
    )


class CostModel:
    def __init__(self, settings: CostSettings | None = None, slowdown: float = 1.0) -> None:
        settings = settings or CostSettings()
        self._step = settings.step_ms * 1e-3 * slowdown
        self._decode_context = settings.decode_context_ns * 1e-9 * slowdown
        self._prefill_token = settings.prefill_token_us * 1e-6 * slowdown
        self._prefill_context = settings.prefill_context_ns * 1e-9 * slowdown
        self._adapter_load = settings.adapter_load_ms * 1e-3 * slowdown
        self._transfer_token = settings.transfer_token_us * 1e-6

    def transfer_seconds(self, sequence: Sequence) -> float:
        """For a sequence that has just been admitted. It fetches only what it did not hit, while steps go on."""
        return self._transfer_token * (len(sequence.tokens) - sequence.computed)

    def prefill_seconds(self, start: int, count: int) -> float:
        """What `count` tokens from position `start` on add to their steps."""
        return count * (self._prefill_token + self._prefill_context * (start + (count - 1) / 2))

    def seconds(self, batch: Batch, steps: int = 1) -> float:
        """The time of a batch that has been scheduled and not yet completed, repeated for `steps`."""
        mean_context = batch.decode_context + len(batch.decodes) * (steps - 1) / 2
        seconds = steps * (self._step + self._decode_context * mean_context) + batch.adapter_loads * self._adapter_load
        for sequence, count in batch.prefills:
            seconds += self.prefill_seconds(sequence.computed, count)
        return seconds

    def steps_to_cover(self, batch: Batch, seconds: float) -> int:
        """The fewest steps that take at least `seconds`, from 1 to `batch.max_steps`."""
        if batch.max_steps == 1 or seconds <= 0:
            return 1
        if self.seconds(batch, batch.max_steps) <= seconds:
            return batch.max_steps
        # `self.seconds` is quadratic in the steps. This form of its root stays exact when the square's factor is tiny.
        square = self._decode_context * len(batch.decodes) / 2
        linear = self._step + self._decode_context * batch.decode_context - square
        root = 2 * seconds / (linear + math.sqrt(linear * linear + 4 * square * seconds))
        return max(1, min(batch.max_steps, math.ceil(root - 1e-9)))
