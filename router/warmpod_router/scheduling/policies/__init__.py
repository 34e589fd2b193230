"""The routing policies. To add one, subclass `Policy` in a file of this package, and add a line to `POLICIES`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

from warmpod_router.scheduling.policies.base import Policy

POLICIES = {
    "fastest": "fastest:Fastest",
    "longest-prefix": "rules:LongestPrefix",
    "round-robin": "rules:RoundRobin",
    "least-load": "rules:LeastLoad",
    "threshold": "rules:Threshold",
    "weighted": "rules:Weighted",
    "additive": "rules:Additive",
    "product": "rules:Product",
}

if TYPE_CHECKING:
    PolicyName = str
else:
    PolicyName = Literal[*POLICIES]


def load_policy(name: PolicyName) -> Policy:
    policy: Policy = resolve_name(f"{__name__}.{POLICIES[name]}")()
    return policy
