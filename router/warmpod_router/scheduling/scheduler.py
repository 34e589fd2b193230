"""Turns messages into decisions. The live router and the simulator both drive it."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Sequence

from warmpod_indexer.scores import PodState
from warmpod_router.scheduling import messages
from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.explanation import Explanation, explanation
from warmpod_router.scheduling.messages import Assignment, Decision, Message, Rejection, Submit
from warmpod_router.scheduling.policies import PolicyName, load_policy
from warmpod_router.scheduling.policies.base import Terms
from warmpod_router.scheduling.queue import AGEING, HeldLeg, HoldQueue
from warmpod_router.scheduling.state.ledger import Ledger
from warmpod_router.scheduling.state.target import Target

_LONGEST_HOLD_SECONDS = 60.0  # Requests that are never held could otherwise keep a pod full for ever.
# Held legs also look at other pods now and then. These bound the CPU that this takes.
_REPRICE_SECONDS = 0.1
_SAMPLE_SECONDS = 0.02
_SAMPLE_LEGS = 3

Eligible = Callable[[Submit], Collection[str]]
"""Says which pods may take a leg now. It is asked each time that the leg is priced."""


class FleetScheduler:
    def __init__(
        self, policy: PolicyName, max_held: int, eligible: Eligible, block_size: int, seed: int | None = None
    ) -> None:
        self.ledger = Ledger(block_size)
        self.queue = HoldQueue()
        self.wake_at = math.inf
        """When to send a `Tick`. Any message may bring it forward."""
        self._policy_name, self.policy = policy, load_policy(policy)
        self._max_held, self.eligible = max_held, eligible
        self._dice = random.Random(seed)
        self._sample_at = -math.inf

    def handle(self, message: Message, now: float) -> list[Decision]:
        ledger = self.ledger
        match message:
            case Submit():
                return self._submit(message, now)
            case messages.FirstToken(leg):
                ledger.entries[leg].first_token(now)
                self._freed(ledger.entries[leg].target, now)
            case messages.Finished(leg, usage, served):
                self._freed(target := ledger.close(leg, now, usage, served), now)
                target.note_outcome(served, now)
            case messages.LoadMeasured(pod, rank, load):
                if measured := ledger.target(pod, rank):
                    measured.measured(load)
            case messages.Tick():
                return self._release(now)
            case messages.Rescored(leg, scores) if entry := ledger.entries.get(leg):
                entry.rescored(scores, now)
                self._freed(entry.target, now)
                return list(entry.next_check())
            case messages.Cancelled(leg) if held := self.queue.legs.get(leg):
                self.queue.remove(held)
                self._freed(held.best.target, now)
            case messages.Cancelled(leg) if leg in ledger.entries:
                self._freed(ledger.close(leg, now, None, served=False), now)
            case messages.PodChanged():
                for target in ledger.set_pod(message):
                    self.queue.invalidate(target)
                    self._freed(target, now)
            case messages.PeersReported(loads, age):
                ledger.set_peer_load(loads, now - age)
        return []

    def explain(self, request: Submit, now: float) -> Explanation:
        """Prices every eligible target as if the request came now, and books nothing."""
        match = PrefixMatch(request, self.ledger.pods, self.ledger.memory, self._dice)
        candidates = match.candidates(match.targets(self.eligible(request)), now)
        priced = self._price(match, candidates, _place(match, candidates, now), now)
        return explanation(self._policy_name, self.policy.terms, match, priced)

    def _submit(self, request: Submit, now: float) -> list[Decision]:
        match = PrefixMatch(request, self.ledger.pods, self.ledger.memory, self._dice)
        eligible = self.eligible(request)
        if not (candidates := match.candidates(self.policy.shortlist(match, eligible), now)):
            return [Rejection(request.leg)]
        place = _place(match, candidates, now)
        ranked = [candidate for _, candidate in self._price(match, candidates, place, now)]
        if request.retry or not self._max_held or (delay := self.policy.hold(match, ranked[0], now)) <= 0:
            return self._assign(match, ranked, eligible, 0.0, now)
        if len(self.queue.legs) >= self._max_held:
            waited = now - next(iter(self.queue.legs.values())).since
            return [Rejection(request.leg, retry_after=max(1, math.ceil(waited / 4)))]
        self.queue.add(HeldLeg(match, ranked[0], now, now, place), now + delay)
        self.wake_at = min(self.wake_at, now + delay)
        return []

    def _release(self, now: float) -> list[Decision]:
        queue, decisions = self.queue, []
        while (held := next(iter(queue.legs.values()), None)) and now - held.since > _LONGEST_HOLD_SECONDS:
            decisions += self._reprice(held, now)
        for held in queue.due(now):
            if held.priced_at == -math.inf or (delay := self.policy.hold(held.match, held.best, now)) <= 0:
                decisions += self._reprice(held, now)
            else:
                queue.due_by(held.best.target, now + delay)
        if now >= self._sample_at:
            stale = [held for held in queue.sample(_SAMPLE_LEGS) if now - held.priced_at > _REPRICE_SECONDS]
            moved = [decision for held in stale for decision in self._reprice(held, now)]
            decisions += moved
            # While legs find other pods, more may do so, and the search goes on at once.
            self._sample_at = now + _SAMPLE_SECONDS if stale and not moved else now
            self.wake_at = now if moved and queue.legs else queue.next_due()
        else:
            self.wake_at = min(queue.next_due(), self._sample_at)
        return decisions

    def _reprice(self, held: HeldLeg, now: float) -> list[Decision]:
        match, last = held.match, held.best.target
        eligible = self.eligible(match.request)
        targets = self.policy.shortlist(match, eligible)
        if last.pod in eligible and not last.removed and last not in targets:
            targets.append(last)
        ranked = [candidate for _, candidate in self._price(match, match.candidates(targets, now), held.place, now)]
        may_wait = ranked and now - held.since <= _LONGEST_HOLD_SECONDS
        if may_wait and (delay := self.policy.hold(match, ranked[0], now)) > 0:
            held.priced_at = now
            self.queue.move(held, ranked[0], now + delay)
            return []
        self.queue.remove(held)
        if not ranked:
            return [Rejection(match.request.leg)]
        return self._assign(match, ranked, eligible, now - held.since, now)

    def _price(
        self, match: PrefixMatch, candidates: Sequence[Candidate], place: tuple[float, int], now: float
    ) -> list[tuple[Terms, Candidate]]:
        """Cheapest first."""
        if not candidates:
            return []
        for candidate in candidates if self.queue.legs else ():
            candidate.ahead = self.queue.load_before(place, candidate.target)
        priced = sorted(zip(self.policy.price(match, candidates, now), candidates, strict=True), key=_cost)
        if (best := priced[0][1]).ahead.requests:
            best.reserved_tokens = self.queue.reserved_before(place, best.target, now)
        return priced

    def _assign(
        self, match: PrefixMatch, ranked: Sequence[Candidate], eligible: Collection[str], held: float, now: float
    ) -> list[Decision]:
        best, request = ranked[0], match.request
        match = match.seen_by(best.target.pod)
        target, score = best.target, best.score
        entry = self.ledger.open(match, best, max(match.best_hit(eligible), *[each.predicted for each in ranked]), now)
        from_index = match.has_tokens and score and score.cached_tokens == best.cached and not held
        if score and score.state is not PodState.ESTIMATED:
            target.unconfirmed.note_sent(match.keys, score.seq)
        assignment = Assignment(
            leg=request.leg,
            pod=target.pod,
            rank=target.rank,
            pins_rank=len(self.ledger.pods[target.pod]) > 1,
            state=best.state,
            prompt_tokens=match.tokens,
            predicted_tokens=best.predicted,
            indexed_tokens=best.cached if from_index else None,
            held_seconds=held,
            expected_seconds=target.free_at - now,
            fallbacks=self._fallbacks(ranked, eligible, request.fallbacks) if request.fallbacks else [],
        )
        return [assignment, *entry.next_check()]

    def _fallbacks(self, ranked: Sequence[Candidate], eligible: Collection[str], count: int) -> list[str]:
        """A gateway sends a fallback the same rank header, so a pod that lacks the chosen rank is none."""
        chosen = ranked[0].target
        pods = dict.fromkeys([*[candidate.target.pod for candidate in ranked], *eligible])
        others = (pod for pod in pods if pod != chosen.pod and self.ledger.target(pod, chosen.rank))
        return list(itertools.islice(others, count))

    def _freed(self, target: Target, now: float) -> None:
        if self.queue.legs:
            self.queue.due_by(target, now)
            self.wake_at = min(self.wake_at, now)


def _place(match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> tuple[float, int]:
    """Where a leg stands in the queue: the shortest prefill goes first, with ageing."""
    seconds = min([candidate.work * candidate.target.speeds.prefill for candidate in candidates], default=0.0)
    return seconds + AGEING * now, match.request.leg


def _cost(priced: tuple[Terms, Candidate]) -> tuple[float, int]:
    return sum(priced[0]), priced[1].target.last_chosen
