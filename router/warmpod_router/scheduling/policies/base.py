from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.state.target import Target

Terms = tuple[float, ...]
Priced = tuple[Terms, Candidate]


class Policy(ABC):
    terms: tuple[str, ...] = ()
    """The names of the numbers that `price` gives for a candidate, as an explanation shows them. Optional."""

    moves_held_legs = False
    """Whether a held leg is priced again, and may change its target. That takes a `price` that weighs `ahead`."""

    samples_large_fleets = False
    """Whether, of a large fleet, it prices only the longest hits and a few other pods. If not, all are scored."""

    @abstractmethod
    def price(self, match: PrefixMatch, candidates: Sequence[Candidate], now: float) -> list[Terms]:
        """The terms of each candidate's cost. The lowest sum wins, and a tie goes to the one chosen longest ago."""

    def price_splits(
        self, match: PrefixMatch, candidates: Sequence[Candidate], partners: Sequence[Priced | None], now: float
    ) -> list[tuple[Terms, Terms]]:
        """On a fleet with roles: each answering candidate's terms when whole, and when split with its partner."""
        return [(terms, terms) for terms in self.price(match, candidates, now)]

    def splits(self, match: PrefixMatch, decode: Candidate, whole: Terms, split: Terms) -> bool:
        """Whether to split a request that may go either way. A policy that prices both ways alike always does."""
        return sum(split) <= sum(whole)

    def hold(self, match: PrefixMatch, best: Candidate, overdue: bool, now: float) -> float:
        """The seconds to keep the leg in the router before asking again. At 0 it goes to `best`.

        A leg is `overdue` a minute after its patience has run out.
        """
        return 0.0

    def patience(self, cheapest: Candidate) -> float:
        """The seconds for which a held leg lets later ones pass, given where its prefill is shortest."""
        return 0.0

    def shortlist(self, match: PrefixMatch, eligible: Collection[str]) -> list[Target]:
        """The targets to price."""
        return match.promising(eligible) if self.samples_large_fleets else match.targets(eligible)
