"""Policies that exist only to be compared with `fastest`."""

from warmpod_router.scheduling.policies import split_costs
from warmpod_router.scheduling.policies.base import Policy
from warmpod_router.scheduling.policies.fastest import Fastest
from warmpod_router.scheduling.state.speeds import Pool

prefill_work = Pool().prefill_work


class ThreeTerms(Policy):
    """A plain cost in seconds, made for the default cost model and pods of 1M tokens. It holds and learns nothing."""

    terms = ("wait", "prefill", "decode")

    def price(self, match, candidates, now):
        return [self._terms(match.tokens, candidate) for candidate in candidates]

    @staticmethod
    def _terms(tokens, candidate):
        target = candidate.target
        requests, context = target.in_flight, target.context_tokens
        queued = sum(prefill_work(each.tokens - each.new_tokens, each.tokens) for each in target.queue)
        return (
            queued + 0.0001 * max(0, context + tokens - 950_000),
            prefill_work(candidate.cached, tokens) * (4 + 0.15 * requests),
            0.15 * 300 * 46e-9 * (context + tokens * requests),
        )


class Without(Fastest):
    """`fastest` without one of its terms, or without holding."""

    PARTS = (*[term for term in Fastest.terms if term not in split_costs.TERMS], "holding")

    def __init__(self, part):
        super().__init__()
        self._part = part

    def price(self, match, candidates, now):
        kept = [name != self._part for name in self.terms]
        priced = super().price(match, candidates, now)
        return [tuple(term * keep for term, keep in zip(terms, kept, strict=False)) for terms in priced]

    def hold(self, match, best, overdue, now):
        return 0.0 if self._part == "holding" else super().hold(match, best, overdue, now)
