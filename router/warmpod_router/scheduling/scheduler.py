"""Turns messages into decisions. The live router and the simulator both drive it."""

import math
import random
from array import array
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter

from warmpod_indexer.scores import PodFilter
from warmpod_router.scheduling import messages
from warmpod_router.scheduling.assignment import assignment_of
from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.explanation import Explanation, explanation
from warmpod_router.scheduling.fair_shares import FairShares
from warmpod_router.scheduling.flow_control import FlowControl
from warmpod_router.scheduling.messages import Decision, Message, Rejection, Submit
from warmpod_router.scheduling.policies import PolicyName, load_policy
from warmpod_router.scheduling.policies.base import Priced
from warmpod_router.scheduling.queue import HeldLeg, HoldQueue, Place
from warmpod_router.scheduling.scaling.planner import ScalingPlanner
from warmpod_router.scheduling.shortlist import LONGEST_HITS, SMALL_FLEET, draw_shortlist
from warmpod_router.scheduling.split import SplitMode, cost, price_with_roles
from warmpod_router.scheduling.state.decode_entry import DecodeEntry
from warmpod_router.scheduling.state.ledger import Ledger
from warmpod_router.scheduling.state.target import Target

_OVERDUE_SECONDS = 60.0
_LONGEST_HOLD_SECONDS = 600.0  # Requests that are never held could otherwise keep a pod full for ever.
# Held legs also look at other pods now and then. These bound the CPU that this takes.
_REPRICE_SECONDS = 0.1
_REPRICE_SHARE_OF_WAIT = 0.1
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
        self.scaling: ScalingPlanner | None = None
        self.split: SplitMode = "auto"
        self._shares, self._flow = FairShares(), FlowControl()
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
                if prefill := ledger.entries.get(~leg):  # Behind a gateway, nothing else shows the prefill's end.
                    prefill.first_token(now)
                    self._close_prefill(messages.Finished(~leg), now)
                ledger.entries[leg].first_token(now)
                self._freed(ledger.entries[leg].target, now)
            case messages.Finished(leg, _, served) if leg >= 0:
                self._close(message, now).note_outcome(served, now)
            case messages.Finished(leg, _, served) if leg in ledger.entries:
                self._close_prefill(message, now).note_outcome(served, now)
            case messages.LoadMeasured(pod, rank, load):
                if measured := ledger.target(pod, rank):
                    measured.measured(load)
                    self._flow.measured(measured, load)
            case messages.Tick():
                return self._release(now)
            case messages.Rescored(leg, scores) if entry := ledger.entries.get(leg):
                entry.rescored(scores, now)
                self._freed(entry.target, now)
                return list(entry.next_check())
            case messages.Cancelled(leg) if held := self.queue.legs.get(leg):
                self._withdraw(held, now)
            case messages.Cancelled(leg) if leg in ledger.entries:
                self._close(messages.Finished(leg, served=False), now)
            case messages.TransferFailed(leg) if isinstance(entry := ledger.entries.get(leg), DecodeEntry):
                entry.transfer_failed(now)
            case messages.Displace(name):
                for held in self.queue.from_the_back():
                    if (tenant := held.match.request.tenant) and tenant.name == name:
                        return [self._displace(held, now)]
            case messages.PodChanged():
                for target in ledger.set_pod(message):
                    self.queue.invalidate(target)
                    self._freed(target, now)
            case messages.PeersReported(loads, age):
                ledger.set_peer_load(loads, now - age)
        return []

    def pods_to_score(self, request: Submit) -> PodFilter:
        """What to ask of the index before the request is submitted. Sets its `shortlist`."""
        ledger = self.ledger
        if len(ledger.pods) <= SMALL_FLEET or not self.policy.samples_large_fleets:
            return PodFilter()
        groups = self.eligible(request), self._prefill_pods(request)
        subset = request.subset.union(groups[1]) if request.subset is not None and groups[1] else request.subset
        if not (large := [pods for pods in groups if len(pods) > SMALL_FLEET]):
            return PodFilter(subset)
        keys = array("Q", request.prompt.keys if request.prompt else b"")
        request.shortlist = [pod for pods in groups if len(pods) <= SMALL_FLEET for pod in pods]
        for pods in large:
            request.shortlist += draw_shortlist(keys, pods, ledger.pods, ledger.memory, self._dice)
        return PodFilter(subset, LONGEST_HITS * len(large), request.shortlist)

    def match(self, request: Submit) -> PrefixMatch:
        return PrefixMatch(request, self.ledger.pods, self.ledger.memory, self._dice)

    def explain(self, request: Submit, now: float) -> Explanation:
        """Prices every eligible target as if the request came now, and books nothing."""
        match = self.match(request)
        candidates = match.candidates(match.targets([*self.eligible(request), *self._prefill_pods(request)]), now)
        priced = self._price(match, candidates, self._place(match, candidates, 0.0, now), now)
        return explanation(self._policy_name, self.policy.terms, match, priced)

    def _submit(self, request: Submit, now: float) -> list[Decision]:
        match = self.match(request)
        eligible = self.eligible(request)
        if not (candidates := self._candidates(match, self.policy.shortlist(match, eligible), now)):
            return [Rejection(request.leg)]
        tag = 0.0
        if request.tenant:
            cheapest = min(candidates, key=attrgetter("work"))
            tag = self._shares.open(
                match, request.tenant, cheapest, self.ledger.answering_pool(cheapest.target.pool)
            ).tag
            for pool in {each.target.pool for each in candidates} if self.ledger.has_roles else [cheapest.target.pool]:
                self._flow.arrived(pool, request.tenant.priority, now)
        place = self._place(match, candidates, tag, now)
        if not (priced := self._price(match, candidates, place, now)):
            self._shares.refund(request.leg)
            return [Rejection(request.leg)]
        best = priced[0][1]
        if self.scaling and not request.retry:
            self.scaling.arrived(match, best, now)
        if request.retry or not self._max_held:
            return self._assign(match, priced, eligible, 0.0, now)
        delay, awaited = self._hold_legs(match, best, place, now, now)
        if delay <= 0:
            return self._assign(match, priced, eligible, 0.0, now)
        decisions: list[Decision] = []
        if len(self.queue.legs) >= self._max_held:
            if (last := next(self.queue.from_the_back())).place[:2] <= place[:2]:
                self._shares.refund(request.leg)
                return [Rejection(request.leg, self._retry_after(now))]
            decisions.append(self._displace(last, now))
        if not self.policy.moves_held_legs:
            self.ledger.note_chosen(best.target)
        self.queue.add(held := HeldLeg(match, awaited, now, now, place), now + delay)
        self.queue.note_cause(held, now)
        self.wake_at = min(self.wake_at, now + delay)
        return decisions

    def _prefill_pods(self, request: Submit) -> Collection[str]:
        return self.eligible(request.as_prefill()) if self.ledger.has_roles else ()

    def _candidates(self, match: PrefixMatch, answering: list[Target], now: float) -> list[Candidate]:
        """Of these targets, and of the prefill pods."""
        if answering and (prefill_pods := self._prefill_pods(match.request)):
            answering = answering + self.policy.shortlist(match, prefill_pods)
        return match.candidates(answering, now)

    def _place(self, match: PrefixMatch, candidates: Sequence[Candidate], tag: float, now: float) -> Place:
        patience = self.policy.patience(min(candidates, key=_prefill_seconds)) if candidates else 0.0
        patience, tenant = min(patience, _LONGEST_HOLD_SECONDS - _OVERDUE_SECONDS), match.request.tenant
        return -tenant.priority if tenant else 0, tag, now + patience, match.request.leg

    def _hold_legs(
        self, match: PrefixMatch, best: Candidate, place: Place, since: float, now: float
    ) -> tuple[float, Candidate]:
        """A split request goes when both pods can take it. Meanwhile it waits in the line of one that cannot."""
        if (delay := self._hold(match, best, place, since, now)) <= 0 and best.prefill:
            return self._hold(match, best.prefill, place, since, now), best.prefill
        return delay, best

    def _hold(self, match: PrefixMatch, best: Candidate, place: Place, since: float, now: float) -> float:
        if charge := self._shares.charges.get(match.request.leg):
            return self._flow.hold(charge, best, self.queue.has_before(place, best.target), now)
        if now - since > _LONGEST_HOLD_SECONDS:
            return 0.0
        return self.policy.hold(match, best, now > place[2] + _OVERDUE_SECONDS, now)

    def _release(self, now: float) -> list[Decision]:
        queue, decisions = self.queue, []
        # A tenant's leg waits for its turn however long that takes, or a flood would reach the engines after all.
        while (held := next(iter(queue.legs.values()), None)) and now - held.since > _LONGEST_HOLD_SECONDS:
            if held.match.request.tenant:
                break
            decisions += self._reprice(held, now)
        for held in queue.due(now):
            if (
                held.priced_at == -math.inf
                or (delay := self._hold(held.match, held.best, held.place, held.since, now)) <= 0
            ):
                decisions += self._reprice(held, now)
            else:
                queue.due_by(held.best.target, now + delay)
                queue.note_cause(held, now)
        if now >= self._sample_at:
            stale = [held for held in queue.sample(_SAMPLE_LEGS) if _is_stale(held, now)]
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
        may_stay = last.pod in eligible and not last.removed
        targets = self.policy.shortlist(match, eligible) if self.policy.moves_held_legs or not may_stay else []
        if may_stay and last not in targets:
            targets.append(last)
        if not (priced := self._price(match, self._candidates(match, targets, now), held.place, now)):
            self._withdraw(held, now)
            return [Rejection(match.request.leg)]
        delay, awaited = self._hold_legs(match, priced[0][1], held.place, held.since, now)
        if delay > 0 and (turn := self._turn_at_last(held, priced, now)):
            priced, delay = [turn, *[each for each in priced if each is not turn]], 0.0
        if delay > 0:
            held.priced_at = now
            self.queue.move(held, awaited, now + delay)
            self.queue.note_cause(held, now)
            return []
        self.queue.remove(held)
        held.note_cause("", now)
        return self._assign(match, priced, eligible, now - held.since, now, held.held_for)

    def _turn_at_last(self, held: HeldLeg, priced: Sequence[Priced], now: float) -> Priced | None:
        """A tenant's leg takes its turn where it waited. By changing lines, it could be passed for ever."""
        for terms, each in priced if held.match.request.tenant else ():
            if each.target is held.best.target and each.predicted >= priced[0][1].predicted:
                return None if self._hold_legs(held.match, each, held.place, held.since, now)[0] else (terms, each)
        return None

    def _price(self, match: PrefixMatch, candidates: Sequence[Candidate], place: Place, now: float) -> list[Priced]:
        """Cheapest first."""
        if not candidates:
            return []
        for candidate in candidates if self.queue.legs else ():
            candidate.ahead = self.queue.load_before(place, candidate.target)
        if self.ledger.has_roles:
            return sorted(price_with_roles(self.policy, self.split, match, candidates, now), key=cost)
        return sorted(zip(self.policy.price(match, candidates, now), candidates, strict=True), key=cost)

    def _assign(
        self,
        match: PrefixMatch,
        priced: Sequence[Priced],
        eligible: Collection[str],
        held: float,
        now: float,
        held_for: dict[str, float] | None = None,
    ) -> list[Decision]:
        ledger, best, leg = self.ledger, priced[0][1], match.request.leg
        match, chosen = match.seen_by(best.target.pod), [best, best.prefill] if best.prefill else [best]
        for each in chosen if not held or self.policy.moves_held_legs else chosen[1:]:
            ledger.note_chosen(each.target)
        best_hit = max(match.best_hit(eligible), chosen[-1].predicted, *[each.predicted for _, each in priced])
        entry = ledger.open(match, best, best_hit, now)
        if charge := self._shares.charges.get(leg):
            self._shares.start(leg)
            for each in chosen:
                self._flow.book(each.target, charge, +1)
        if self.scaling:
            self.scaling.assigned(match, chosen, now)
        assignment = assignment_of(ledger, match, priced, eligible, held, now)
        assignment.held_for = held_for
        return [assignment, *entry.next_check()]

    def _close(self, ended: messages.Finished, now: float) -> Target:
        leg, usage, predicted = ended.leg, ended.usage, self.ledger.entries[ended.leg].predicted
        if ~leg in self.ledger.entries:
            self._close_prefill(messages.Finished(~leg, served=ended.served), now)
        self._freed(target := self.ledger.close(leg, now, usage, ended.served), now)
        if charge := self._shares.charges.get(leg):
            self._flow.book(target, charge, -1)
            if ended.served:
                cached = usage.cached_tokens if usage and usage.cached_tokens is not None else predicted
                self._shares.settle(leg, cached, (usage and usage.output_tokens) or ended.output_estimate)
            else:
                self._shares.refund(leg)
        return target

    def _close_prefill(self, ended: messages.Finished, now: float) -> Target:
        self._freed(target := self.ledger.close_prefill(ended.leg, now, ended.usage, ended.served), now)
        if charge := self._shares.charges.get(~ended.leg):
            self._flow.book(target, charge, -1)
        return target

    def _withdraw(self, held: HeldLeg, now: float) -> None:
        self.queue.remove(held)
        self._shares.refund(held.match.request.leg)
        self._freed(held.best.target, now)

    def _displace(self, held: HeldLeg, now: float) -> Rejection:
        rejection = Rejection(held.match.request.leg, self._retry_after(now), displaced=True)
        self._withdraw(held, now)
        return rejection

    def _retry_after(self, now: float) -> int:
        """A quarter of the longest wait so far."""
        return min(60, max(1, math.ceil((now - next(iter(self.queue.legs.values())).since) / 4)))

    def _freed(self, target: Target, now: float) -> None:
        if self.queue.legs:
            self.queue.due_by(target, now)
            self.wake_at = min(self.wake_at, now)


def _is_stale(held: HeldLeg, now: float) -> bool:
    return now - held.priced_at > max(_REPRICE_SECONDS, _REPRICE_SHARE_OF_WAIT * (now - held.since))


def _prefill_seconds(candidate: Candidate) -> float:
    return candidate.work * candidate.target.speeds.prefill
