"""The table of policies."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from warmpod_router.decision import rules
from warmpod_router.decision.fastest import TERMS
from warmpod_router.decision.offers import Offer, Survey
from warmpod_router.decision.settings import PolicyName


class Policy(NamedTuple):
    terms: tuple[str, ...]
    """The names of what its cost adds up."""
    rule: Callable[[Survey, Sequence[Offer]], list[rules.Terms]] | None
    """None for `fastest`, which is no fixed rule: it learns, and it may hold a request."""
    considers: Literal["all", "promising", "longest-idle"] = "all"
    """Which pods of a large fleet are priced."""


POLICIES: dict[PolicyName, Policy] = {
    "fastest": Policy(TERMS, None, "promising"),
    "longest-prefix": Policy(("new_tokens", "load"), rules.longest_prefix, "promising"),
    "round-robin": Policy((), rules.round_robin, "longest-idle"),
    "least-load": Policy(("requests",), rules.least_load, "promising"),
    "threshold": Policy(("new_tokens", "load"), rules.threshold),
    "weighted": Policy(("prefix", "queue", "cache_use"), rules.weighted),
    "additive": Policy(("prefill_blocks", "held_blocks"), rules.additive),
    "product": Policy(("tokens_by_requests",), rules.product),
}
