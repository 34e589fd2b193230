"""One request, from its arrival to its end, as the proxy and the endpoint picker both see it."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field

from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.prompt import Prompt
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.tracing import Span
from warmpod_router.decision.request import Request, Usage
from warmpod_router.decision.ticket import Ticket
from warmpod_router.failures import Failure
from warmpod_router.request_ids import REQUEST_ID_HEADER

RANK_HEADER = "x-data-parallel-rank"
CLIENT_LEFT = 499


def next_stage() -> Awaitable[None]:
    """Lets the requests that arrived together finish this stage first.

    Each stage pushes the others' code and tables out of the CPU's caches, so a stage at a time is cheaper than a
    request at a time, by up to a quarter.
    """
    return asyncio.sleep(0)


@dataclass(eq=False, slots=True)
class Placement:
    """A request's stay on one pod. A retry is a new one."""

    pod: Pod
    ticket: Ticket
    pins_rank: bool
    failure: Failure | None = None
    prefill_check: asyncio.Task[None] | None = None


@dataclass(eq=False, slots=True)
class Flight:
    id: str
    path: str
    arrived_at: float
    span: Span | None
    body: bytes = field(default=b"", repr=False)
    """As it goes to the pod."""
    model: str | None = None
    """Set only to a name that a pod serves."""
    stream: bool = False
    is_batch: bool = False
    prompt: Prompt | None = None
    request: Request | None = field(default=None, repr=False)
    placement: Placement | None = None
    attempts: int = 0
    failed_pods: tuple[str, ...] = ()
    first_byte_at: float | None = None
    status: int = CLIENT_LEFT
    refusal: str | None = None
    """The error code, if the router answered in place of a pod."""
    usage: Usage | None = None

    @property
    def placed(self) -> Placement:
        assert self.placement is not None
        return self.placement

    def request_headers(self) -> dict[str, str]:
        """What the pod gets besides the client's own headers."""
        headers = {REQUEST_ID_HEADER: self.id}
        if self.placed.pins_rank:
            headers[RANK_HEADER] = str(self.placed.ticket.rank)
        if self.span is not None:
            headers["traceparent"] = self.span.traceparent
        return headers

    def answer_headers(self) -> dict[str, str]:
        if self.placement is None:
            return {REQUEST_ID_HEADER: self.id}
        return {
            "x-warmpod-pod": self.placed.pod.id,
            "x-warmpod-cached-tokens": str(self.placed.ticket.predicted_tokens),
            REQUEST_ID_HEADER: self.id,
        }

    def first_byte(self) -> None:
        """The first part of a streamed answer's body has come."""
        self.first_byte_at = time.monotonic()
        if self.stream and self.status == 200:
            self.placed.ticket.first_byte(self.first_byte_at)

    def fail(self, failure: Failure) -> None:
        self.placed.failure = failure

    def refuse(self, error: ApiError) -> None:
        self.status, self.refusal = error.status, error.code

    def abandon(self) -> None:
        self.status = CLIENT_LEFT
