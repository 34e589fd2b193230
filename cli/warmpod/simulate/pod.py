"""A simulated pod: the worker's scheduler and block manager, timed by its cost model."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from warmpod.simulate.blocks import BlockedRequest, SimulatedCache
from warmpod.simulate.clock import Clock
from warmpod.simulate.settings import Setup
from warmpod_indexer.pods import EngineLoad
from warmpod_proto.kv.events import encode_batch
from warmpod_worker.engine.cost_model import CostModel
from warmpod_worker.engine.scheduler import Batch, Scheduler
from warmpod_worker.engine.sequence import Sequence

_LONGEST_RUN_SECONDS = 1.0  # Decode steps are taken many at once, and their events come out at the end.
_MOST_WAITING = 512  # A longer queue is kept without sequences, which take a byte a token.


@dataclass(slots=True)
class Job:
    request: BlockedRequest
    on_first_token: Callable[[], object]
    on_end: Callable[[Sequence], object]
    started: bool = False


class SimulatedPod:
    def __init__(
        self, setup: Setup, block_size: int, slowdown: float, clock: Clock, publish: Callable[[bytes], object] | None
    ) -> None:
        self._cache = SimulatedCache(setup.cache_tokens // block_size, block_size)
        self._scheduler = Scheduler(
            self._cache,
            max_sequences=setup.max_sequences,
            prefill_tokens=setup.prefill_tokens,
            max_adapters=setup.max_adapters,
        )
        self._cost = CostModel(setup, slowdown)
        self._max_adapters = setup.max_adapters
        self._clock = clock
        self._publish = publish
        self._jobs: dict[Sequence, Job] = {}
        self._overflow: deque[Job] = deque()
        self._batch: Batch | None = None
        self._started_at = 0.0
        self._steps = 0
        self.changed = True
        """Whether its metrics may differ from their last reading."""

    def metrics(self) -> EngineLoad:
        running, self.changed = self._scheduler.running, False
        return EngineLoad(
            measured_at=self._clock.now,
            running=len(running),
            waiting=len(self._scheduler.waiting) + len(self._overflow),
            kv_usage=self._cache.usage,
            cache_tokens=self._cache.longest_sequence,
            active_adapters=frozenset([sequence.adapter.name for sequence in running if sequence.adapter]),
            max_adapters=self._max_adapters,
        )

    def submit(self, job: Job) -> None:
        self._overflow.append(job)
        self.changed = True
        if self._batch is None:
            self._start()
        elif self._steps > 1:
            # The run of decode steps ends with the step that is under way.
            steps = self._cost.steps_to_cover(self._batch, self._clock.now - self._started_at)
            if steps < self._steps:
                self._plan(self._batch, steps)

    def _start(self) -> None:
        scheduler, self.changed = self._scheduler, True
        while self._overflow and len(scheduler.waiting) < _MOST_WAITING:
            job = self._overflow.popleft()
            self._jobs[sequence := job.request.sequence()] = job
            scheduler.add(sequence)
        batch = scheduler.schedule()
        self._batch, self._started_at = batch or None, self._clock.now
        if batch:
            self._plan(batch, self._cost.steps_to_cover(batch, _LONGEST_RUN_SECONDS))

    def _plan(self, batch: Batch, steps: int) -> None:
        self._steps = steps
        self._clock.at(self._started_at + self._cost.seconds(batch, steps), self._complete, batch, steps)

    def _complete(self, batch: Batch, steps: int) -> None:
        if batch is not self._batch or steps != self._steps:
            return  # The run was cut short.
        sampled = self._scheduler.fast_forward(batch, steps)
        if (events := self._cache.take_events()) and self._publish:
            self._publish(encode_batch(self._clock.now, events))
        for sequence, _ in batch.prefills:
            job = self._jobs[sequence]
            if sequence.output_length and not job.started:
                job.started = True
                job.on_first_token()
        for sequence in sampled:
            if sequence.finish_reason:
                self._jobs.pop(sequence).on_end(sequence)
        self._start()
