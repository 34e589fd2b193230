"""A back end with no model: it takes the time that the cost model gives, and repeats each sequence's script."""

import asyncio
import math
import time

from warmpod_worker.backend import AdapterSource, make_cache
from warmpod_worker.engine.cost_model import CostModel
from warmpod_worker.engine.scheduler import Batch
from warmpod_worker.engine.sequence import Adapter
from warmpod_worker.settings import WorkerSettings

FILLER = "Filler text from a timed worker, which runs no model.\n"
_CACHE_TOKENS = 1_000_000


class TimedBackend:
    vocab_size = 2**63
    stop_tokens: frozenset[int] = frozenset()

    def __init__(self, settings: WorkerSettings) -> None:
        self.cache, self.max_model_len = make_cache(settings, settings.cache_tokens or _CACHE_TOKENS)
        self._cost = CostModel(settings)
        self._last_step_ended = -math.inf

    async def run(self, batch: Batch) -> list[int]:
        # While sequences decode, a step starts when the last one was due, so that timers' lateness does not add up.
        now = time.monotonic()
        started = max(self._last_step_ended, now - 0.02) if batch.decodes else now
        self._last_step_ended = started + self._cost.seconds(batch)
        await asyncio.sleep(max(0.0, self._last_step_ended - now))
        return [each.script[each.output_length % len(each.script)] if each.script else 0 for each in batch.sampled()]

    async def load_adapter(self, adapter: Adapter, source: AdapterSource | None) -> None:
        """The name is all that matters here."""

    def unload_adapter(self, adapter: Adapter) -> None:
        """Nothing was kept."""

    def close(self) -> None:
        """Nothing was opened."""
