from dataclasses import dataclass
from typing import Annotated

from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.settings import Settings

TIMED_MODEL = "demo"


@dataclass(frozen=True, kw_only=True)
class DemoSettings(Settings):
    model: Annotated[
        str, "A Hub name or folder to run on the torch back end. `demo` needs no model: its workers only keep time."
    ] = TIMED_MODEL
    workers: Annotated[int | None, "How many workers to start: 4 for `demo`, else 2.", "positive"] = None
    prefill_pods: Annotated[int, "Make this many of the workers prefill pods, and compare with no roles."] = 0
    serve: Annotated[bool, "Keep the fleet up afterwards, until Ctrl-C."] = False
    listen: Annotated[Address | None, "The router's address. By default, a free port."] = None
    admin: Annotated[Address | None, "The address of the router's status page. By default, a free port."] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prefill_pods and not self.timed:
            raise UsageError("--prefill-pods needs --model demo: only timed workers take part in split requests")
        if self.prefill_pods >= self.worker_count:
            raise UsageError(f"--prefill-pods leaves none of {self.worker_count} --workers to decode")

    @property
    def timed(self) -> bool:
        return self.model == TIMED_MODEL

    @property
    def worker_count(self) -> int:
        return self.workers or (4 if self.timed else 2)
