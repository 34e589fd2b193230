"""Keeps the recent, the slow and the failed requests, to explain them when asked. It holds nothing of a prompt."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from aiohttp import web

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import json_response
from warmpod_router.live.records import PastLeg, PastRequest, RequestRecord
from warmpod_router.scheduling.explanation import Divergence
from warmpod_router.status.request_report import CandidateReport, LegReport, RequestReport, TimeSpent

_RECENT, _FAILED = 4096, 1024
_SLOWEST_A_MINUTE, _MINUTES = 32, 60

_Slowest = list[tuple[float, int, PastRequest]]
"""A heap, with the fastest on top."""


class _Minute(NamedTuple):
    number: int
    by_first_byte: _Slowest
    by_total: _Slowest


class PastRequests:
    def __init__(self, policy: str, terms: Sequence[str]) -> None:
        self._policy, self._terms = policy, terms
        self._recent: deque[PastRequest] = deque(maxlen=_RECENT)
        # Apart, so that a flood of refusals does not push out the pods' failures.
        self._failed: deque[PastRequest] = deque(maxlen=_FAILED)
        self._refused: deque[PastRequest] = deque(maxlen=_FAILED)
        self._minutes = deque([_Minute(-1, [], [])], maxlen=_MINUTES)
        self._serials = itertools.count()

    def add(self, past: PastRequest) -> None:
        record, legs = past.record, past.legs
        self._recent.append(past)
        if record.status >= 400 or len(legs) > 1:
            (self._failed if legs else self._refused).append(past)
        if (number := int(past.arrived_at + record.seconds) // 60) != self._minutes[-1].number:
            self._minutes.append(_Minute(number, [], []))
        _, by_first_byte, by_total = self._minutes[-1]
        for slowest, seconds in ((by_first_byte, record.first_byte_seconds or 0.0), (by_total, record.seconds)):
            if len(slowest) < _SLOWEST_A_MINUTE:
                heapq.heappush(slowest, (seconds, next(self._serials), past))
            elif seconds > slowest[0][0]:
                heapq.heapreplace(slowest, (seconds, next(self._serials), past))

    def latest(self, count: int) -> list[RequestRecord]:
        return [past.record for past in itertools.islice(reversed(self._recent), count)]

    def slowest(self, window: float, count: int) -> list[RequestRecord]:
        """Of those that ended within the window, the ones that waited longest for their first byte."""
        since = time.time() - window
        records = {id(past): past.record for past in self._slow() if (past.record.ended_at or 0) >= since}
        return heapq.nlargest(count, records.values(), key=lambda record: record.first_byte_seconds or record.seconds)

    async def serve(self, request: web.Request) -> web.Response:
        wanted = request.match_info["id"]
        kept = itertools.chain(self._recent, self._failed, self._refused, self._slow())
        if not (found := [past for past in kept if past.record.request_id == wanted]):
            message = (
                f"This router keeps no request {wanted[:200]!r}. It may still be running, have gone through another "
                f"replica, or be older than the last {_RECENT:,} and neither slow nor failed."
            )
            raise ApiError(404, message, code="request_not_found")
        latest = max(found, key=lambda past: past.arrived_at)  # A client may use an id twice.
        return json_response(self._report(latest), headers={"Cache-Control": "no-store"})

    def _slow(self) -> Iterator[PastRequest]:
        return (past for minute in self._minutes for _, _, past in (*minute.by_first_byte, *minute.by_total))

    def _report(self, past: PastRequest) -> RequestReport:
        return RequestReport(
            **msgspec.structs.asdict(past.record),
            route=past.route,
            policy=self._policy,
            time=_time_spent(past),
            legs=[self._leg_report(leg, past.arrived_at) for leg in past.legs],
        )

    def _leg_report(self, leg: PastLeg, arrived_at: float) -> LegReport:
        assignment = leg.assignment
        return LegReport(
            pod=assignment.pod,
            rank=assignment.rank,
            state=assignment.state,
            status=leg.status,
            failure=leg.failure,
            sent_seconds=leg.sent_at - arrived_at,
            held_for=assignment.held_for or {},
            expected_first_token_seconds=assignment.expected_seconds,
            first_token_seconds=leg.first_output_at and leg.first_output_at - leg.sent_at,
            seconds=(leg.ended_at or leg.sent_at) - leg.sent_at,
            predicted_tokens=assignment.predicted_tokens,
            cached_tokens=leg.usage.cached_tokens if leg.usage else None,
            candidates=[
                CandidateReport(pod, rank, cached, running, sum(terms), dict(zip(self._terms, terms, strict=False)))
                for pod, rank, cached, running, terms in assignment.candidates
            ],
            divergence=Divergence.of(assignment.longest_prefix),
            prefill=self._leg_report(leg.prefill, arrived_at) if leg.prefill else None,
        )


def _time_spent(past: PastRequest) -> TimeSpent:
    """The parts add up to the whole. A request that ended early spent the rest in the stage that it had reached."""
    ended_at = past.arrived_at + past.record.seconds
    read_at, parsing_at, scored_at = (at or ended_at for at in (past.read_at, past.parsing_at, past.scored_at))
    spent = TimeSpent(read_at - past.arrived_at, parsing_at - read_at, scored_at - parsing_at)
    last = past.legs[-1] if past.legs else None
    sent_at = last.sent_at if last else ended_at
    spent.held = (past.legs[0].sent_at if last else ended_at) - scored_at
    spent.failed_legs = sent_at - scored_at - spent.held
    if last and last.first_output_at:
        spent.prefill, spent.decoding = last.first_output_at - sent_at, ended_at - last.first_output_at
    else:
        spent.on_pod = ended_at - sent_at
    if last and last.prefill and (prefilled_at := last.prefill.first_output_at):
        if last.first_output_at is None:
            spent.prefill, spent.on_pod = prefilled_at - sent_at, ended_at - prefilled_at
        elif prefilled_at < last.first_output_at:
            spent.prefill, spent.transfer = prefilled_at - sent_at, last.first_output_at - prefilled_at
    return spent
