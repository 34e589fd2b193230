from dataclasses import dataclass
from typing import Annotated, Literal

from warmpod_proto.runtime.settings import Settings

PolicyName = Literal[
    "fastest", "longest-prefix", "round-robin", "least-load", "threshold", "weighted", "additive", "product"
]


@dataclass(frozen=True, kw_only=True)
class DecisionSettings(Settings):
    policy: Annotated[PolicyName, "How a pod is chosen."] = "fastest"
    max_held: Annotated[
        int, "Requests that `fastest` may hold in the router while their pods are busy; more get 429. 0 holds none."
    ] = 4096
