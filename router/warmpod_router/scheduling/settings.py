from dataclasses import dataclass
from typing import Annotated

from warmpod_proto.runtime.settings import Settings
from warmpod_router.scheduling.policies import PolicyName


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(Settings):
    policy: Annotated[PolicyName, "How a pod is chosen."] = "fastest"
    max_held: Annotated[
        int, "Requests that `fastest` may hold in the router while their pods are busy; more get 429. 0 holds none."
    ] = 4096
