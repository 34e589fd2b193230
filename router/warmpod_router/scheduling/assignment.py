"""Writes the scheduler's answer for legs that have just been booked."""

import itertools
from collections.abc import Collection, Sequence

from warmpod_indexer.scores import PodState
from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.explanation import cheapest_few, longest_prefix
from warmpod_router.scheduling.messages import Assignment
from warmpod_router.scheduling.policies.base import Priced
from warmpod_router.scheduling.state.ledger import Ledger


def assignment_of(
    ledger: Ledger, match: PrefixMatch, priced: Sequence[Priced], eligible: Collection[str], held: float, now: float
) -> Assignment:
    """The first of `priced` was chosen."""
    request, ranked = match.request, [candidate for _, candidate in priced]
    assignment = _of_leg(ledger, match, request.leg, ranked[0], held, now)
    assignment.candidates, assignment.longest_prefix = cheapest_few(priced), longest_prefix(match, ranked)
    if request.fallbacks:
        assignment.fallbacks = _fallbacks(ledger, ranked, eligible, request.fallbacks)
    if prefill := ranked[0].prefill:
        assignment.prefill = _of_leg(ledger, match, ~request.leg, prefill, held, now)
        # A decode pod reports the prefill pod's hit, which says nothing of its own cache.
        assignment.predicted_tokens, assignment.indexed_tokens = prefill.predicted, None
    return assignment


def _of_leg(ledger: Ledger, match: PrefixMatch, leg: int, chosen: Candidate, held: float, now: float) -> Assignment:
    target, score = chosen.target, chosen.score
    from_index = match.has_tokens and score and score.cached_tokens == chosen.cached and not held
    if score and score.state is not PodState.ESTIMATED:
        target.unconfirmed.note_sent(match.keys, score.seq)
    return Assignment(
        leg=leg,
        pod=target.pod,
        rank=target.rank,
        pins_rank=len(ledger.pods[target.pod]) > 1,
        state=chosen.state,
        prompt_tokens=match.tokens,
        predicted_tokens=chosen.predicted,
        indexed_tokens=chosen.cached if from_index else None,
        held_seconds=held,
        expected_seconds=ledger.entries[leg].due - now,
        fallbacks=[],
    )


def _fallbacks(ledger: Ledger, ranked: Sequence[Candidate], eligible: Collection[str], count: int) -> list[str]:
    """A gateway sends a fallback the same headers, so it needs the chosen rank, and to take a split as well."""
    chosen = ranked[0].target
    priced = dict.fromkeys([candidate.target.pod for candidate in ranked])
    pods = itertools.chain(priced, (pod for pod in eligible if pod not in priced))
    others = (ledger.target(pod, chosen.rank) for pod in pods if pod != chosen.pod)
    alike = (other.pod for other in others if other and (not ranked[0].prefill or other.transfer == chosen.transfer))
    return list(itertools.islice(alike, count))
