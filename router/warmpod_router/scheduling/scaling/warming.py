"""Chooses what to prefill ahead of its next request, and where: `--warm`.

A prefix is prefilled in short steps, each a little longer than the last, and only while its pod has nothing else to
prefill. A request that comes meanwhile waits for one step at most, and uses what has been done so far.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from warmpod_indexer.prompt import Prompt
from warmpod_router.scheduling.messages import Submit
from warmpod_router.scheduling.scaling.recent import Run, Turn
from warmpod_router.scheduling.scaling.survey import Holding, Survey
from warmpod_router.scheduling.scheduler import FleetScheduler
from warmpod_router.scheduling.state.speeds import Pool
from warmpod_router.scheduling.state.target import Booking, Target

ROUTE = "/v1/completions"
POLL_SECONDS = 0.1
_STEP_SECONDS = 0.25
_LEAST_STEP_TOKENS = 256
_REST = 1.0  # A pod with running requests rests for this many times as long as a step took.
_LEAST_CHANCE = 0.15
_NEW_POD_SECONDS = 1800.0
_WAIT_FOR_NEW_POD = 5.0
_JOINING_SECONDS = 60.0
_SHARED_PART = 0.25  # The part of a joining pod's cache that shared prefixes may take.
_MOST_SHARED = 32
_FULL = 0.9
_FAILURE_SECONDS = 10.0
_MOST_FAILURES = 3
_MOST_JOBS, _MOST_AT_ONCE = 1024, 32

Reason = Literal["handover", "shared"]


@dataclass(slots=True, eq=False)
class WarmingJob:
    run: Run
    turn: Turn
    reason: Reason
    pool: Pool
    since: float
    target: Target | None = None
    done: int = 0
    failures: int = 0
    is_busy: bool = False
    has_room: bool = False


class WarmingStep(NamedTuple):
    """Asks a target to prefill the first `tokens` of a job's prompt."""

    job: WarmingJob
    target: Target
    tokens: int
    booking: Booking
    keys: "array[int] | None"
    """Set if the target's events may not announce them."""


class Warmer:
    """Its caller scores the prompt of each job that is `due`, calls `start`, sends the step, and calls `finish`."""

    def __init__(self, scheduler: FleetScheduler) -> None:
        assert scheduler.scaling is not None
        self._scheduler, self._ledger, self._recent = scheduler, scheduler.ledger, scheduler.scaling.recent
        self.jobs: list[WarmingJob] = []
        self.tokens: Counter[Reason] = Counter()
        self._survey = Survey(0.0)
        self._open: Collection[str] = ()
        self._joined_at: dict[Target, float] = {}
        self._ended: set[tuple[Run, Turn | Target]] = set()
        self._rests_until: dict[Target, float] = {}

    def plan(self, survey: Survey, open_pods: Collection[str], now: float) -> None:
        """Finds the work in a new survey."""
        self._survey, self._open = survey, open_pods
        targets, is_first = [each for each in self._ledger.targets() if each.pod in open_pods], not len(self._recent)
        self._joined_at = {each: self._joined_at.get(each, -math.inf if is_first else now) for each in targets}
        self._rests_until = {each: at for each, at in self._rests_until.items() if at > now}
        known, jobs = {_identity(job): job for job in self.jobs}, dict[tuple[Run, Turn | Target], WarmingJob]()
        for job in self._shared(survey, now):
            jobs[_identity(job)] = job
        for run in survey.orphans:
            if run.chance(now) >= _LEAST_CHANCE:
                jobs[run, run.turn] = WarmingJob(run, run.turn, "handover", run.turn.served_by[0].pool, now)
        self._ended &= jobs.keys()
        self.jobs = [known.get(key, job) for key, job in jobs.items() if key not in self._ended][:_MOST_JOBS]

    def due(self, now: float) -> Iterator[tuple[WarmingJob, Prompt]]:
        """Each job for which a target is idle, with its whole prompt."""
        crowded = {held.best.target.pool.model for held in self._scheduler.queue.legs.values()}
        taken = {job.target for job in self.jobs if job.is_busy}
        idle: defaultdict[tuple[str, str], list[Target]] = defaultdict(list)
        for target in self._joined_at:
            if target not in taken and target.pool.model not in crowded and self._is_idle(target, now):
                idle[target.pool.model, target.pool.role].append(target)
        for job in list(self.jobs):
            if job.is_busy or not (free := idle[job.pool.model, job.pool.role]) or len(taken) >= _MOST_AT_ONCE:
                continue
            if job.target is not None and job.target not in self._joined_at:
                job.target, job.done, job.has_room = None, 0, False
            if job.target is not None and job.target not in free:
                continue
            if not self._is_wanted(job):
                self._end(job)
            elif chosen := job.target or self._choose(job, free, now):
                if (prompt := self._recent.prompt_to(job.run)) is None:
                    self._end(job)
                    continue
                job.target, job.is_busy = chosen, True
                free.remove(chosen)
                taken.add(chosen)
                yield job, prompt

    def start(self, job: WarmingJob, scored: Submit, now: float) -> WarmingStep | None:
        """`scored` has the keys and scores of the job's prompt. None if there is nothing to send now."""
        job.is_busy, target, end = False, job.target, job.run.end
        assert target is not None
        eligible, match = self._scheduler.eligible(scored), self._scheduler.match(scored)
        if target.pod not in eligible or target.removed:
            self._fail(job, target, now)
            return None
        own = match.candidates([target], now)[0]
        job.done = max(job.done, own.cached)
        # Another router may be warming it elsewhere, or a turn that this one did not see may have moved it.
        for score in (scored.scores or ()) if job.reason == "handover" else ():
            other = self._ledger.target(score.pod, score.rank)
            if other in self._joined_at and other.pool.role == job.pool.role and score.pod in eligible:
                if score.cached_tokens > job.done + _LEAST_STEP_TOKENS * (not job.has_room):
                    job.target, job.done, job.has_room = other, score.cached_tokens, False
                break
        if end - job.done <= max(match.block_size, target.block_size or 0):
            self._end(job)
            return None
        if job.target is not target or not self._is_idle(target, now) or not self._is_wanted(job):
            return None
        if not job.has_room and not self._reserve(job, target, now):
            self._end(job)
            return None
        pool = target.pool
        per_token = pool.prefill_work(job.done, job.done + 1) * target.speeds.prefill
        unit = max(_LEAST_STEP_TOKENS, target.block_size or 0)
        tokens = min(end, max(job.done + unit, int(job.done + _STEP_SECONDS / per_token) // unit * unit))
        new, work = tokens - job.done, pool.prefill_work(job.done, tokens)
        booking = Booking(tokens=new, new_tokens=new, work=work, stream=False, adapter=scored.adapter, sent_at=now)
        self._ledger.open_warming(target, booking, now)
        job.is_busy = True
        return WarmingStep(job, target, tokens, booking, None if own.state == "exact" else match.keys)

    def finish(self, step: WarmingStep, served: bool, now: float) -> None:
        job, target, tokens, booking, keys = step
        job.is_busy, memory = False, self._ledger.memory
        self._ledger.close_warming(target, booking, now)
        if not served:
            self._fail(job, target, now)
            return
        self.tokens[job.reason] += booking.new_tokens
        job.done = tokens
        if job.run.turn is job.turn:
            job.turn.holders[target] = tokens
        if keys is not None and not target.removed:
            memory.estimate(keys[: tokens // memory.block_size], target)
        if target.running:
            self._rests_until[target] = now + _REST * (now - booking.sent_at)
        if tokens >= job.run.end:
            self._end(job)

    def _shared(self, survey: Survey, now: float) -> Iterator[WarmingJob]:
        """The prefixes that save the most, for each pod that has just joined."""
        joining = [target for target, at in self._joined_at.items() if now - at < _JOINING_SECONDS]
        ranked = sorted(survey.shared, key=lambda run: -run.uses * run.chance(now)) if joining else []
        for target in joining:
            room = _SHARED_PART * (target.cache_tokens or math.inf)
            for run in [run for run in ranked if run.turn.served_by[0].pool.model == target.pool.model][:_MOST_SHARED]:
                if (room := room - (run.end - run.start)) >= 0:
                    yield WarmingJob(run, run.turn, "shared", target.pool, now, target)

    def _is_idle(self, target: Target, now: float) -> bool:
        target.settle(now)
        if target.queue or target.busy_until > now or (target.engine and target.engine.waiting):
            return False
        has_seat = not target.max_running or target.running < target.max_running
        return has_seat and self._rests_until.get(target, now) <= now and target not in self._ledger.memory.slots

    def _is_wanted(self, job: WarmingJob) -> bool:
        if job.reason == "shared":
            return job.run in self._recent and job.target is not None
        return job.run in self._recent and job.run.turn is job.turn

    def _choose(self, job: WarmingJob, idle: list[Target], now: float) -> Target | None:
        """In a rolling update an old pod is soon to leave as well, so a new one is worth a short wait."""
        named = job.turn.prompt
        eligible = self._scheduler.eligible(request_for(named)) if named else ()
        fitting = [each for each in idle if each.pod in eligible and self._fits(job, each, now)]
        new = [each for each in fitting if now - self._joined_at[each] < _NEW_POD_SECONDS]
        if not new and now - job.since < _WAIT_FOR_NEW_POD and now - max(self._joined_at.values()) < _NEW_POD_SECONDS:
            return None
        return min(new or fitting, key=lambda each: (each.running, self._worth_held(each)), default=None)

    def _worth_held(self, target: Target) -> float:
        return sum([holding.worth for holding in self._survey.holdings[target]])

    def _worth(self, job: WarmingJob, target: Target, now: float) -> float:
        return job.run.chance(now) * target.pool.prefill_work(job.done, job.run.end) * target.pool.prefill_pace

    def _fits(self, job: WarmingJob, target: Target, now: float) -> bool:
        """Whether what the job would evict, which is the target's least recently used, is worth less."""
        if not target.cache_tokens:
            return True
        room = _FULL * target.cache_tokens - (job.run.end - job.done)
        if room < (target.engine.kv_usage * target.cache_tokens if target.engine else target.pinned_tokens):
            return False
        evicted = 0.0
        for holding in self._survey.holdings[target]:
            room -= holding.tokens
            evicted += holding.worth if room < 0 else 0.0
        return evicted <= self._worth(job, target, now)

    def _reserve(self, job: WarmingJob, target: Target, now: float) -> bool:
        job.has_room = self._fits(job, target, now)
        if job.has_room:
            self._survey.holdings[target].insert(0, Holding(job.run.end - job.done, self._worth(job, target, now)))
        return job.has_room

    def _fail(self, job: WarmingJob, target: Target, now: float) -> None:
        self._rests_until[target] = now + _FAILURE_SECONDS
        job.failures += 1
        if job.failures >= _MOST_FAILURES or job.reason == "shared":
            self._end(job)
        else:
            job.target, job.done, job.has_room = None, 0, False

    def _end(self, job: WarmingJob) -> None:
        if job in self.jobs:
            self.jobs.remove(job)
        self._ended.add(_identity(job))


def request_for(prompt: Prompt) -> Submit:
    """A salted prompt goes only where its salt is known to hold, or other callers could hit it."""
    salted = bool(prompt.salt)
    return Submit(leg=0, route=ROUTE, model=prompt.model, salted=salted, must_isolate=salted, max_tokens=1)


def _identity(job: WarmingJob) -> tuple[Run, Turn | Target]:
    return job.run, job.target if job.reason == "shared" and job.target else job.turn
