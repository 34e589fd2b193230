"""A simulated pod: the worker's scheduler and block manager, timed by its cost model."""

import itertools
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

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
    keeps_blocks: bool = False
    """For a prefill leg, until `SimulatedPod.unpin`."""
    on_received: Callable[[], object] | None = None
    """Set for a decode leg."""
    first_token_at: float | None = None
    preempted_at: float | None = None
    longest_gap: float = 0.0
    """Between two of its tokens. It is known at its end."""


class SimulatedPod:
    def __init__(
        self,
        setup: Setup,
        block_size: int,
        slowdown: float,
        clock: Clock,
        publish: Callable[[bytes], object] | None,
        gaps: defaultdict[float, int],
    ) -> None:
        """The pod counts in `gaps` the times between two tokens."""
        self._gaps = gaps
        self._long_steps: list[tuple[float, float]] = []
        """The end and the length of each step that is longer than all since."""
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
            waiting=len(self._scheduler.waiting) + len(self._scheduler.receiving) + len(self._overflow),
            kv_usage=self._cache.usage,
            cache_tokens=self._cache.longest_sequence,
            active_adapters=frozenset([sequence.adapter.name for sequence in running if sequence.adapter]),
            max_adapters=self._max_adapters,
        )

    def submit(self, job: Job) -> None:
        self._overflow.append(job)
        self._wake()

    def unpin(self, sequence: Sequence) -> None:
        self._scheduler.unpin(sequence)
        self._wake()

    def _receive(self, sequence: Sequence, on_received: Callable[[], object]) -> None:
        self._scheduler.received(sequence)
        self._wake()
        on_received()

    def _wake(self) -> None:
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
            sequence: Sequence = job.request.sequence()
            self._jobs[sequence] = job
            sequence.keeps_blocks, sequence.is_remote = job.keeps_blocks, job.on_received is not None
            if job.keeps_blocks:
                sequence.max_length = sequence.prompt_length + 1
            scheduler.add(sequence)
        preemptions, batch = scheduler.preemptions, scheduler.schedule()
        for sequence in itertools.islice(scheduler.waiting, scheduler.preemptions - preemptions):
            self._jobs[sequence].preempted_at = self._jobs[sequence].preempted_at or self._clock.now
        for sequence in batch.transfers:
            if on_received := self._jobs[sequence].on_received:
                self._clock.at(
                    self._clock.now + self._cost.transfer_seconds(sequence), self._receive, sequence, on_received
                )
        self._batch, self._started_at = batch or None, self._clock.now
        if batch:
            self._plan(batch, self._cost.steps_to_cover(batch, _LONGEST_RUN_SECONDS))

    def _plan(self, batch: Batch, steps: int) -> None:
        self._steps = steps
        self._clock.at(self._started_at + self._cost.seconds(batch, steps), self._complete, batch, steps)

    def _complete(self, batch: Batch, steps: int) -> None:
        if batch is not self._batch or steps != self._steps:
            return  # The run was cut short.
        now, sampled = self._clock.now, self._scheduler.fast_forward(batch, steps)
        if (events := self._cache.take_events()) and self._publish:
            self._publish(encode_batch(now, events))
        if batch.decodes:
            self._note_steps((now - self._started_at) / steps, steps * len(batch.decodes))
        for sequence in sampled[len(batch.decodes) :]:
            job = self._jobs[sequence]
            if job.first_token_at is None:
                job.first_token_at = now
                job.on_first_token()
            elif job.preempted_at:
                self._gaps[round(now - job.preempted_at, 4)] += 1
                job.longest_gap = max(job.longest_gap, now - job.preempted_at)
            job.preempted_at = None
        for sequence in sampled:
            if sequence.finish_reason:
                job = self._jobs.pop(sequence)
                if (first := bisect_right(self._long_steps, job.first_token_at or 0, key=itemgetter(0))) < len(
                    self._long_steps
                ):
                    job.longest_gap = max(job.longest_gap, self._long_steps[first][1])
                job.on_end(sequence)
        self._start()

    def _note_steps(self, seconds: float, tokens: int) -> None:
        self._gaps[round(seconds, 4)] += tokens
        while self._long_steps and self._long_steps[-1][1] <= seconds:
            self._long_steps.pop()
        self._long_steps.append((self._clock.now, seconds))
