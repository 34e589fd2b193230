"""One request and its legs, and what the pipeline needs from a front end."""

import asyncio
import itertools
import math
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.tokens.tokenizers import GroupPrompts
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.tracing import Span
from warmpod_router.lifecycle.authenticator import ANONYMOUS, Caller
from warmpod_router.lifecycle.budget import Reservation
from warmpod_router.lifecycle.verdict import Failure, Verdict, judge_status
from warmpod_router.live.records import CLIENT_LEFT as CLIENT_LEFT
from warmpod_router.live.records import PastLeg, PastRequest, RequestRecord
from warmpod_router.protocol.events import EventStream, document_error_status
from warmpod_router.protocol.routes import RANK_HEADER, BodyKind, Route
from warmpod_router.scheduling.messages import Assignment, Submit, Usage
from warmpod_router.tenants.usage import UsedTokens

REQUEST_ID_HEADER = "x-request-id"
LONGEST_DOCUMENT_BYTES = 4 * 2**20
"""How much of an answer that is not streamed is kept."""

_is_usable_id = re.compile(r"[!-~]{1,128}").fullmatch
_PROCESS = secrets.token_hex(8)
_serials = itertools.count(secrets.randbits(32))


def request_id(given: str | None) -> str:
    """The caller's own id where it is short and printable, or else a new one."""
    return given if given and _is_usable_id(given) else f"{_PROCESS}{next(_serials):016x}"


@dataclass(eq=False, slots=True)
class Leg:
    """A request's stay on one pod. A retry is a new leg."""

    request: Submit = field(repr=False)
    assignment: Assignment
    pod: Pod
    reports_hits: bool
    """Whether the pod has been seen to report `cached_tokens`."""
    sent_at: float = field(default_factory=time.monotonic)
    body: bytes = field(default=b"", repr=False)
    status: int | None = None
    """Set once there is an answer that could be passed to the client."""
    events: EventStream | None = None
    """Set for an answer of server-sent events."""
    document: bytes = field(default=b"", repr=False)
    """Any other answer, or as much of it as is kept."""
    first_output_at: float | None = None
    ended_at: float | None = None
    has_begun: bool = False
    """Whether the pod began a good answer. A failure can still follow."""
    failure: Failure | None = None
    is_blamed: bool = False
    """Whether the failure is counted against the pod."""
    usage: Usage | None = None
    headers: Mapping[str, str] | None = None
    """What its pod gets in place of the request's own."""
    prefill: "Leg | None" = None
    """Set for the decode leg of a split request."""
    is_sent: bool = True
    """False while it waits for its prefill leg."""
    send_by: float = math.inf
    """When its transfer parameters become too old to use."""
    is_excused: bool = False
    """Whether its failure is that of its prefill leg, or of the transfer."""
    task: "asyncio.Task[bytes] | None" = None
    """Sends a prefill leg that runs beside its decode leg."""

    @property
    def verdict(self) -> Verdict:
        return self.failure.verdict if self.failure else Verdict.SUCCESS

    def answered(self, status: int, content_type: str) -> None:
        self.status = status
        if status == 200 and content_type.lower().startswith("text/event-stream"):
            self.events = EventStream()

    def judge(self) -> None:
        """Sets `failure` from as much of the answer as has come. An error can follow a status of 200."""
        if self.failure is None and (status := self.status) is not None:
            if status == 200:
                status = (self.events.error_status if self.events else document_error_status(self.document)) or 200
            self.failure = judge_status(status, self.document, self.pod.engine, self.request.adapter)

    def past(self) -> PastLeg:
        times, failure = (self.sent_at, self.first_output_at, self.ended_at), str(self.failure or "") or None
        return PastLeg(
            self.assignment,
            *times,
            self.status,
            failure,
            self.is_blamed,
            self.usage,
            self.prefill.past() if self.prefill else None,
        )


@dataclass(eq=False, slots=True)
class RequestContext:
    id: str
    number: int
    """Its name between a front end and the scheduler's side."""
    route: Route
    span: Span | None
    memory: Reservation
    arrived_at: float = field(default_factory=time.monotonic)
    read_at: float | None = None
    parsing_at: float | None = None
    scored_at: float | None = None
    caller: Caller = ANONYMOUS
    body: bytes = field(default=b"", repr=False)
    """The body as any pod gets it. A leg may change it further."""
    body_hash: int = 0
    """Of its route, key and body. A client's own retry has the same one."""
    request: Submit = field(default_factory=lambda: Submit(leg=0), repr=False)
    """What the scheduler is asked. The stages fill it in. Its `model` may be one that no pod serves."""
    own_model: str | None = None
    """The `model` in the client's JSON body, which may name an adapter in another way."""
    alias: str | None = None
    """The alias that the client named, if `request.model` was chosen for one."""
    conversation: int | None = field(default=None, repr=False)
    """Set only for `--capture`."""
    is_batch: bool = False
    has_choices: bool = False
    """Whether it asks for several answers to its prompt."""
    is_stored: bool = False
    """Whether its pod may store the response, for later requests to name."""
    is_background: bool = False
    is_followed: bool = False
    """Whether its pod goes on generating after the answer, and is polled."""
    keeps_own_id: bool = False
    has_own_priority: bool = False
    is_admitted: bool = False
    held_seconds: float = 0.0
    used_tokens: UsedTokens | None = None
    """Set at the end, if a pod served it."""
    prompts: GroupPrompts = field(default_factory=list)
    """Kept until they are handed to the scheduler's side."""
    cors_headers: Mapping[str, str] = field(default_factory=dict)
    legs: list[Leg] = field(default_factory=list)
    status: int = CLIENT_LEFT
    """The status that the client got, or that stands for how the answer ended."""
    refusal: str | None = None
    """The error code, if the router answered in place of a pod."""

    @property
    def is_replayed(self) -> bool:
        """Whether its stream comes from a response's store. Each event then goes to the client at once."""
        return self.is_background or self.route.response_id is not None

    @property
    def guessed_tokens(self) -> int:
        """For a request whose prompt was not read. The size of a form says nothing of its tokens."""
        return self.request.size_hint if self.route.body is not BodyKind.FORM else 0

    def drop_request(self) -> None:
        """Frees what is not needed once the pod has the request."""
        self.body = b""
        self.memory.resize(self.request.kept_bytes + len(self.legs[-1].document))

    def request_headers(self, leg: Leg) -> dict[str, str]:
        """What the pod gets besides the client's own headers."""
        headers, assignment = {REQUEST_ID_HEADER: self.id, **self.caller.headers_for_pod}, leg.assignment
        if leg.headers:
            headers |= leg.headers
        if assignment.pins_rank:
            headers[RANK_HEADER] = str(assignment.rank)
        if self.span is not None:
            headers["traceparent"] = self.span.traceparent
        return headers

    def answer_headers(self) -> dict[str, str]:
        headers = {REQUEST_ID_HEADER: self.id, **self.cors_headers}
        for leg in self.legs[-1:]:
            headers["x-warmpod-pod"] = leg.pod.id
            headers["x-warmpod-cached-tokens"] = str(leg.assignment.predicted_tokens)
            if leg.prefill:
                headers["x-warmpod-prefill-pod"] = leg.prefill.pod.id
        return headers

    def past(self, now: float) -> PastRequest:
        record = RequestRecord(
            request_id=self.id,
            tenant=self.caller.label,
            alias=self.alias,
            model=self.request.model and self.request.model[:200],
            status=self.status,
            error=self.refusal,
            held_seconds=self.held_seconds,
            seconds=now - self.arrived_at,
            ended_at=time.time(),
        )
        if used := self.used_tokens:
            record.output_tokens, record.is_estimate = used.output
        for leg in self.legs[-1:]:
            record.pod, record.rank = leg.pod.id, leg.assignment.rank
            record.prefill_pod = leg.prefill.pod.id if leg.prefill else None
            # The engine's count is the true one, and is the only one for a prompt that was not tokenized.
            counted = leg.usage.prompt_tokens if leg.usage else None
            record.prompt_tokens = counted or (leg.assignment.prompt_tokens if leg.request.prompt else 0)
            record.predicted_tokens = leg.assignment.predicted_tokens
            record.cached_tokens = leg.usage.cached_tokens if leg.usage else None
            record.first_byte_seconds = leg.first_output_at and leg.first_output_at - self.arrived_at
        times = self.arrived_at, self.read_at, self.parsing_at, self.scored_at
        return PastRequest(record, self.route.name, *times, list(map(Leg.past, self.legs)))


class Exchange(Protocol):
    """How one request's bytes move. The proxy moves them itself, and the endpoint picker tells a gateway to."""

    headers: Mapping[str, str]
    fallbacks: int
    may_read_whole_body: bool
    """Whether one `read` can bring all of a body. Room for it is then reserved first."""
    sends_prefills: bool
    """False where the decode pod's sidecar sends the prefill leg."""

    def accept(self) -> None:
        """Raises `ApiError` if the front end cannot carry the request."""

    async def read(self) -> bytes:
        """The next part of the request's body, or nothing at its end."""

    def sees_tokens(self, context: RequestContext) -> bool:
        """Whether a streamed answer will pass through the router."""

    def reachable(self) -> frozenset[str] | None:
        """The pods to which the next leg can go. None for all."""

    async def send(self, context: RequestContext, leg: Leg) -> None:
        """Returns when the leg has failed, or its answer has begun. Raises `TooLate`."""

    async def send_prefill(self, context: RequestContext, leg: Leg) -> None:
        """Returns when the leg has failed, or has its whole answer."""

    async def relay(self, context: RequestContext, leg: Leg) -> None:
        """Passes the answer to the client."""

    def refuse(self, context: RequestContext, error: ApiError) -> None:
        """Answers in place of a pod."""
