"""Chooses what to prefill ahead of its next request, and where: `--warm`.

A prefix is prefilled in short steps, each a little longer than the last, and only while its pod has nothing else to
prefill. A request that comes meanwhile waits for one step at most, and uses what has been done so far.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodState
from warmpod_router.scheduling.messages import Submit
from warmpod_router.scheduling.scaling.recent import Run, Turn
from warmpod_router.scheduling.scaling.survey import Holding
from warmpod_router.scheduling.scheduler import FleetScheduler
from warmpod_router.scheduling.state.prefix_tree import Keys
from warmpod_router.scheduling.state.target import Booking, Target

ROUTE = "/v1/completions"
POLL_SECONDS = 0.25
_STEP_SECONDS = 0.5
_LEAST_STEP_TOKENS = 256
_REST = 1.0  # A pod with running requests rests for this many times as long as a step took.
_LEAST_CHANCE = 0.3
_AHEAD_SECONDS = 5.0  # A shorter prefill fits between two turns, so it can wait until its pod goes.
_AHEAD_WORTH = 0.5  # The conversation may have ended by the time that its pod goes.
_JOINING_SECONDS = 60.0
_SHARED_PART = 0.25  # The part of a joining pod's cache that shared prefixes may take.
_MOST_SHARED = 32
_FULL = 0.9
_FAILURE_SECONDS = 10.0
_MOST_FAILURES = 3
_MOST_JOBS, _MOST_AT_ONCE = 1024, 32

Reason = Literal["shared", "handover", "rollout"]
_JobKey = tuple[Run, Target | None]


@dataclass(slots=True, eq=False)
class WarmingJob:
    run: Run
    turn: Turn
    reason: Reason
    target: Target | None = None
    done: int = 0
    failures: int = 0
    is_busy: bool = False
    has_room: bool = False

    @property
    def key(self) -> _JobKey:
        return self.run, self.target if self.reason == "shared" else None

    def prompt(self) -> Prompt:
        assert self.turn.prompt is not None
        return replace(self.turn.prompt, tokens=self.run.prefix_ids())

    def request(self, is_prefill: bool) -> Submit:
        """A salted prompt goes only where its salt is known to hold, or other callers could hit it."""
        assert self.turn.prompt is not None
        request = Submit(leg=0, route=ROUTE, model=self.turn.prompt.model, max_tokens=1)
        request.salted = request.must_isolate = bool(self.turn.prompt.salt)
        request.is_prefill = is_prefill
        return request

    def move(self, target: Target | None, done: int = 0) -> None:
        self.target, self.done, self.has_room = target, done, False


class WarmingStep(NamedTuple):
    """Asks a target to prefill the first `tokens` of a job's prompt."""

    job: WarmingJob
    target: Target
    tokens: int
    booking: Booking
    keys: "Keys | None"
    """Set if the target's events may not announce them."""


class Warmer:
    """Its caller scores the prompt of each job that is `due`, calls `start`, sends the step, and calls `finish`."""

    def __init__(self, scheduler: FleetScheduler) -> None:
        assert scheduler.scaling is not None
        self._scheduler, self._ledger, self._planner = scheduler, scheduler.ledger, scheduler.scaling
        self.jobs: dict[_JobKey, WarmingJob] = {}
        """The most urgent first."""
        self.tokens: Counter[Reason] = Counter()
        self._targets: dict[Target, None] = {}
        self._ended: dict[_JobKey, Turn] = {}
        self._rests_until: dict[Target, float] = {}

    def plan(self, now: float) -> None:
        """Finds the work in the latest survey."""
        survey = self._planner.survey
        self._targets = dict.fromkeys(filter(self._can_warm, self._planner.turnover.joined_at))
        self._rests_until = {each: at for each, at in self._rests_until.items() if at > now}
        ahead = sorted(survey.outdated, key=lambda each: -each[0] * each[1].chance(now))
        found = [
            *self._shared(now),
            *[WarmingJob(run, run.turn, "handover") for run in survey.orphans],
            *[WarmingJob(run, run.turn, "rollout") for seconds, run in ahead if seconds > _AHEAD_SECONDS],
        ]
        jobs = {job.key: job for job in found if job.reason == "shared" or job.run.chance(now) >= _LEAST_CHANCE}
        self._ended = {
            key: turn for key, turn in self._ended.items() if key in jobs and (key[1] or turn is key[0].turn)
        }
        before, self.jobs = self.jobs, {}
        for key, job in jobs.items():
            if key not in self._ended and len(self.jobs) < _MOST_JOBS:
                self.jobs[key] = before.get(key, job)
                self.jobs[key].reason = job.reason

    def due(self, now: float) -> Iterator[WarmingJob]:
        """Each job for which a target is idle."""
        taken = {job.target for job in self.jobs.values() if job.is_busy}
        idle: list[Target] | None = None
        for job in [job for job in self.jobs.values() if not job.is_busy]:
            if len(taken) >= _MOST_AT_ONCE:
                return
            if not self._follow(job):
                self._end(job)
                continue
            if job.target is None:
                idle = [each for each in self._targets if self._is_idle(each, now)] if idle is None else idle
                job.move(self._choose(job, [each for each in idle if each not in taken], now))
            if job.target is not None and job.target not in taken and self._is_idle(job.target, now):
                job.is_busy = True
                taken.add(job.target)
                yield job

    def start(self, job: WarmingJob, scored: Submit, now: float) -> WarmingStep | None:
        """`scored` has the keys and scores of the job's prompt. None if there is nothing to send now."""
        job.is_busy, target = False, job.target
        assert target is not None
        eligible, match = self._scheduler.eligible(scored), self._scheduler.match(scored)
        if scored.prompt is None or target.pod not in eligible or target.removed:
            self._fail(job)  # The target may lack only this job's adapter, so it goes on with other jobs.
            return None
        own, end = match.candidates([target], now)[0], min(job.run.end, match.tokens)
        job.done = max(job.done, own.cached)
        # Another router may be warming it elsewhere, or a turn that this one did not see may have moved it.
        for score in (scored.scores or ()) if job.reason != "shared" else ():
            other = self._ledger.target(score.pod, score.rank)
            if other and score.pod in eligible and self._may_take(job, other):
                if score.cached_tokens > job.done + _LEAST_STEP_TOKENS:
                    job.move(other, score.cached_tokens)
                break
        if end - job.done <= max(match.block_size, target.block_size or 0):
            job.turn.holders[job.target or target] = end
            self._end(job)
            return None
        if job.target is not target or not self._is_idle(target, now):
            return None
        if not job.has_room and not self._reserve(job, target, now):
            self._end(job)
            return None
        per_token = target.pool.prefill_work(job.done, job.done + 1) * target.speeds.prefill
        unit = max(_LEAST_STEP_TOKENS, target.block_size or 0)
        tokens = min(end, max(job.done + unit, int(job.done + _STEP_SECONDS / per_token) // unit * unit))
        new, work = tokens - job.done, target.pool.prefill_work(job.done, tokens)
        booking = Booking(tokens=new, new_tokens=new, work=work, stream=False, adapter=scored.adapter, sent_at=now)
        self._ledger.open_warming(target, booking, now)
        job.is_busy = True
        return WarmingStep(job, target, tokens, booking, None if own.state is PodState.EXACT else match.keys)

    def finish(self, step: WarmingStep, served: bool, now: float) -> None:
        job, target, tokens, booking, keys = step
        job.is_busy, memory = False, self._ledger.memory
        self._ledger.close_warming(target, booking, now)
        if not served:
            self._rests_until[target] = now + _FAILURE_SECONDS
            self._fail(job)
            return
        self.tokens[job.reason] += booking.new_tokens
        job.done, holders = tokens, job.run.turn.holders
        holders[target] = max(tokens, holders.get(target, 0))
        if keys is not None and not target.removed:
            memory.estimate(keys[: tokens // memory.block_size], target)
        if target.running:
            self._rests_until[target] = now + _REST * (now - booking.sent_at)
        if tokens >= job.run.end:
            self._end(job)

    def _shared(self, now: float) -> Iterator[WarmingJob]:
        """The prefixes that are used the most, for each pod that has just joined."""
        joined_at, shared = self._planner.turnover.joined_at, self._planner.survey.shared
        joining = [target for target in self._targets if now - joined_at[target] < _JOINING_SECONDS]
        shared = sorted(shared, key=lambda run: -run.uses * run.chance(now)) if joining else []
        for target in joining:
            room = _SHARED_PART * (target.cache_tokens or math.inf)
            of_model = [
                run for run in shared if run.turn.served_by and run.turn.served_by[0].pool.model == target.pool.model
            ]
            for run in of_model[:_MOST_SHARED]:
                if run.end - run.start <= room:
                    room -= run.end - run.start
                    yield WarmingJob(run, run.turn, "shared", target)

    def _follow(self, job: WarmingJob) -> bool:
        """Brings a job up to date with its conversation and the fleet. False if it is no longer needed."""
        run = job.run
        if run not in self._planner.recent or run.turn.prompt is None or not run.has_ids:
            return False
        if job.reason == "shared":
            job.turn = run.turn
            return job.target in self._targets
        if run.turn is not job.turn and run.turn.served_by:
            if job.reason == "handover" or self._planner.survey.stays(run.turn.served_by[0]):
                return False
            job.turn = run.turn
        if job.target is not None and not self._may_take(job, job.target):
            job.move(None)
        return bool(job.turn.served_by) and job.turn.prompt is not None

    def _can_warm(self, target: Target) -> bool:
        """A slot holds one conversation, and some pods take only the legs of split requests."""
        return target not in self._ledger.memory.slots and not (target.transfer and target.transfer.is_required)

    def _may_take(self, job: WarmingJob, target: Target) -> bool:
        return target in self._targets and (job.reason == "handover" or self._planner.survey.stays(target))

    def _is_idle(self, target: Target, now: float) -> bool:
        if target.removed or self._rests_until.get(target, now) > now or self._scheduler.queue.is_awaited(target):
            return False
        target.settle(now)
        if target.queue or target.busy_until > now or (target.engine and target.engine.waiting):
            return False
        return not target.max_running or target.running < target.max_running

    def _choose(self, job: WarmingJob, idle: list[Target], now: float) -> Target | None:
        """A pod that stays is best, as the conversation then moves only once."""
        idle, survey = [each for each in idle if self._may_take(job, each)], self._planner.survey
        if not idle:
            return None
        # A step would stall a decode pod's answers. From a prefill pod, the next turn gets the cache by transfer.
        prefill_pods = self._scheduler.eligible(job.request(True)) if job.turn.may_split else ()
        eligible = prefill_pods or self._scheduler.eligible(job.request(False))
        idle = [each for each in idle if each.pod in eligible]
        idle.sort(key=lambda each: (not survey.stays(each), each.running, survey.loss_seconds.get(each.pod, 0.0)))
        return next((each for each in idle if self._fits(job, each, now)), None)

    def _worth(self, job: WarmingJob, target: Target, now: float) -> float:
        seconds = target.pool.prefill_work(job.done, job.run.end) * target.pool.prefill_pace
        return seconds * job.run.chance(now) * (_AHEAD_WORTH if job.reason == "rollout" else 1)

    def _fits(self, job: WarmingJob, target: Target, now: float) -> bool:
        """Whether what the job would evict, which is the target's least recently used, is worth less."""
        if not target.cache_tokens:
            return True
        room = _FULL * target.cache_tokens - (job.run.end - job.done)
        if room < (target.engine.kv_usage * target.cache_tokens if target.engine else target.pinned_tokens):
            return False
        evicted = 0.0
        for holding in self._planner.survey.holdings[target]:
            room -= holding.tokens
            evicted += holding.worth if room < 0 else 0.0
        return evicted <= self._worth(job, target, now)

    def _reserve(self, job: WarmingJob, target: Target, now: float) -> bool:
        job.has_room = self._fits(job, target, now)
        if job.has_room:
            holding = Holding(job.run.end - job.done, self._worth(job, target, now))
            self._planner.survey.holdings[target].insert(0, holding)
        return job.has_room

    def _fail(self, job: WarmingJob) -> None:
        job.failures += 1
        if job.failures >= _MOST_FAILURES or job.reason == "shared":
            self._end(job)
        else:
            job.move(None)

    def _end(self, job: WarmingJob) -> None:
        if self.jobs.get(job.key) is job:
            del self.jobs[job.key]
            self._ended[job.key] = job.turn
