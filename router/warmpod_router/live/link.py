"""All that a front end says to the scheduler's side.

In one process these are method calls. Messages hold values only, so that they can also cross between processes.
"""

from typing import Protocol

from msgspec import Struct

from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.tokens.tokenizers import GroupPrompts
from warmpod_router.live.records import PastRequest
from warmpod_router.scheduling.messages import Assignment, Cancelled, Finished, FirstToken, Submit, TransferFailed
from warmpod_router.tenants.usage import UsedTokens


class LinkMessage(Struct, tag=True):
    """A field `request` is a request's number, which no other request of the router has."""


class Admit(LinkMessage):
    """Asks whether a tenant's request may start. Whatever the answer, `Released` must follow."""

    request: int
    tenant: str
    needs_room: bool
    """Whether the router is full, so that another tenant must give way."""


class AwaitModel(LinkMessage):
    """Asked when no pod serves a request's model. The answer comes once one does."""

    request: int
    model: str | None
    is_held: bool = False
    """Whether to wait for as long as `--wait-for-pods` allows."""
    alternatives: tuple[str, ...] = ()
    """The models of the request's alias. A pod for any of them ends the wait."""


class AwaitFirstChecks(LinkMessage):
    """The answer comes when a router that has just started knows its pods, or after a short while."""


class Schedule(LinkMessage):
    """Asks for a pod for one leg. The first leg of a request is scored, and later ones use the same scores."""

    request: int
    leg: Submit
    body_hash: int
    prompts: GroupPrompts
    """Sent with the first leg only."""
    has_prompt: bool
    """Whether its route is one with a prompt, even if this one could not be read."""
    guessed_tokens: int
    traceparent: str | None


class Scheduled(LinkMessage):
    assignment: Assignment
    scored_at: float
    reports_hits: bool
    """Whether the pod that computes the prompt has been seen to report `cached_tokens` on this route."""


class AskPodRecord(LinkMessage):
    pod: str


class PodRecord(LinkMessage):
    is_failing: bool
    """Whether the pod did not serve its latest request."""
    answered_at: float


class FindResponse(LinkMessage):
    response_id: str
    identity: str


class ResponseFound(LinkMessage):
    pod: str
    rank: int


class Answering(LinkMessage):
    """A pod has begun a good answer."""

    request: int
    body_hash: int
    pod: str
    doubted: list[str]
    """The pods that failed or refused the request before."""


class ResponseStored(LinkMessage):
    response_id: str
    pod: str
    rank: int
    identity: str


class HitReported(LinkMessage):
    """What an engine said that it had cached, and what was expected of it."""

    pod: str
    rank: int
    route: str
    predicted_tokens: int
    indexed_tokens: int | None
    cached_tokens: int | None
    """None where the engine reported a hit that tells nothing of the prediction."""


class LegEnded(LinkMessage):
    pod: str
    is_complete: bool
    """Whether the pod ran its model, and gave a whole answer."""


class LegFailed(LinkMessage):
    pod: str
    reason: str
    is_blamed: bool
    pod_is_down: bool


class Unserved(LinkMessage):
    """No pod served a request."""

    body_hash: int
    is_fault_by_pod: dict[str, bool]


class Released(LinkMessage):
    """A tenant's request no longer runs on any pod."""

    request: int
    used: UsedTokens | None


class RequestEnded(LinkMessage):
    request: int
    past: PastRequest
    tenant: str | None
    has_prompt: bool
    is_stream: bool
    used: UsedTokens | None
    conversation: int | None


Question = Admit | AwaitFirstChecks | AwaitModel | Schedule | AskPodRecord | FindResponse
Answer = Scheduled | PodRecord | ResponseFound | bool | None
Report = (
    FirstToken
    | Finished
    | Cancelled
    | TransferFailed
    | Answering
    | ResponseStored
    | HitReported
    | LegEnded
    | LegFailed
    | Unserved
    | Released
    | RequestEnded
)


class SchedulerLink(Protocol):
    """Messages arrive in order. A question may raise `ApiError`, and its caller may be cancelled while it waits."""

    def send(self, report: Report) -> None: ...

    async def admit(self, question: Admit) -> bool:
        """False if the request needs room, and no other tenant gives way."""

    async def await_first_checks(self, question: AwaitFirstChecks) -> None: ...

    async def await_model(self, question: AwaitModel) -> None: ...

    async def schedule(self, question: Schedule) -> Scheduled:
        """Waits while the leg is held. An assigned leg must be ended with `Finished`."""

    async def pod_record(self, question: AskPodRecord) -> PodRecord: ...

    async def find_response(self, question: FindResponse) -> ResponseFound | None:
        """None if any pod may be asked."""

    def pod(self, pod: str) -> Pod:
        """A pod that an assignment names, even if it has just left the fleet."""
