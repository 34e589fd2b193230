"""Gathers what the status page shows."""

import operator
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp import web
from msgspec.structs import astuple

from warmpod_indexer.api.http import TOKENLESS_PATHS
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.scorer import PodStatus, Scorer, ScorerUnavailable
from warmpod_indexer.scores import PodState
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import json_response
from warmpod_proto.runtime.reloader import Reloader
from warmpod_router.live.draining import DrainState, drain_state
from warmpod_router.live.models import ModelDirectory
from warmpod_router.live.outliers import OutlierDetector
from warmpod_router.live.records import PastLeg, PastRequest, RequestRecord
from warmpod_router.scheduling.state.account import TokenAccount
from warmpod_router.scheduling.state.ledger import Ledger
from warmpod_router.status.history import STEPS, Histories, RequestTotals, Summary, TargetTotals, TenantTotals, merged
from warmpod_router.status.page import Page
from warmpod_router.status.past_requests import PastRequests

_WINDOWS = (120, 900, 7200)
_RECENT = 50


class PodRow(msgspec.Struct, kw_only=True, gc=False):
    pod: str
    rank: int
    engine: str | None
    role: str
    state: PodState | None
    """None while a remote indexer does not answer."""
    cause: str
    remedy: str
    healthy: bool | None
    problem: str | None
    ejected: bool
    drain: DrainState | None
    failure: str | None
    """Its latest failure, unless it has completed an answer since."""
    models: list[str]
    adapters: list[str]
    in_flight: int
    waiting: int | None
    kv_usage: float | None
    cached_tokens: int | None
    cache_tokens: int | None
    requests: int
    """Within the window, as are the figures that follow."""
    failures: int
    retries: int
    hit_rate: float | None
    unchecked: int
    """The answers that count in `hit_rate` with their prediction."""


class RefusalRow(msgspec.Struct, gc=False):
    status: int
    code: str | None
    model: str | None
    requests: int


class TenantRow(msgspec.Struct, gc=False):
    tenant: str
    model: str | None
    used: TenantTotals


class StatusReport(msgspec.Struct, kw_only=True):
    version: str
    policy: str
    now: float
    uptime: float
    indexer_problem: str | None
    reload_problems: Mapping[str, str]
    """By source, such as `--api-key-file`."""
    needs_restart: Sequence[str]
    models_without_pods: list[str]
    window: int
    last_step_seconds: float
    """How much of the last step has passed."""
    totals: Summary
    steps: list[Summary]
    token_account: TokenAccount
    refusals: list[RefusalRow]
    tenants: list[TenantRow]
    in_flight_by_tenant: Mapping[str, int]
    pods: list[PodRow]
    decisions: list[RequestRecord]
    slowest: list[RequestRecord]


class StatusBoard:
    def __init__(
        self,
        policy: str,
        past: PastRequests,
        fleet: Fleet,
        scorer: Scorer,
        ledger: Ledger,
        outliers: OutlierDetector,
        models: ModelDirectory,
        in_flight_by_tenant: Callable[[], Mapping[str, int]],
        reloader: Reloader[Any],
    ) -> None:
        self._reloader = reloader
        self._policy, self._fleet, self._scorer = policy, fleet, scorer
        self._ledger, self._outliers, self._models = ledger, outliers, models
        self._in_flight_by_tenant = in_flight_by_tenant
        self._version = version("warmpod")
        self._started = time.monotonic()
        self._histories = Histories(_WINDOWS)
        self._past = past
        self._failures: dict[str, str] = {}
        self._accounted = astuple(ledger.account)
        fleet.subscribe(self._on_change)

    def add_routes(self, app: web.Application) -> None:
        app.router.add_get("/", Page().serve)
        app[TOKENLESS_PATHS].add("/")  # A browser cannot send the token until the page has asked for it.
        app.router.add_get("/v1/status", self._serve_status)
        app.router.add_get("/v1/requests/{id:.+}", self._past.serve)

    def record(self, past: PastRequest) -> None:
        self._past.add(past)
        totals = self._histories.current(time.monotonic())
        prefill = past.legs[-1].assignment.prefill if past.legs else None
        totals.add(past.record, (prefill.pod, prefill.rank) if prefill else None)
        before, self._accounted = self._accounted, astuple(self._ledger.account)
        booked = map(operator.sub, self._accounted, before)
        totals.account = TokenAccount(*map(operator.add, astuple(totals.account), booked))
        for attempt in past.legs:
            self._count_legs(totals, attempt, attempt is not past.legs[-1])

    def _count_legs(self, totals: RequestTotals, attempt: PastLeg, was_retried: bool) -> None:
        for leg in (attempt.prefill, attempt) if attempt.prefill else (attempt,):
            target = totals.targets[leg.assignment.pod, leg.assignment.rank]
            target.requests += 1
            target.failures += leg.is_blamed
            target.retries += was_retried
            if leg.is_blamed and leg.failure and leg.assignment.pod in self._fleet.pods:
                self._failures[leg.assignment.pod] = leg.failure

    async def status(self, window: int) -> StatusReport:
        try:
            indexed, problem = await self._scorer.list_pods(), None
        except ScorerUnavailable as error:
            indexed, problem = [], str(error)
        now = time.monotonic()
        steps, totals = self._histories.steps(window, now), RequestTotals()
        for step in steps:
            totals.absorb(step)
        tenants = merged(TenantTotals, [step.tenants for step in steps])
        return StatusReport(
            version=self._version,
            policy=self._policy,
            now=time.time(),
            uptime=now - self._started,
            indexer_problem=problem,
            reload_problems=self._reloader.problems(),
            needs_restart=self._reloader.needs_restart,
            models_without_pods=[model for model, pods in self._models.pod_counts().items() if not pods],
            window=window,
            last_step_seconds=now % (window / STEPS),
            totals=totals.summary(),
            steps=[step.summary() for step in steps],
            token_account=totals.account,
            refusals=[RefusalRow(*refusal, count) for refusal, count in totals.refusals.most_common()],
            tenants=[TenantRow(*key, used) for key, used in tenants.items()],
            in_flight_by_tenant=self._in_flight_by_tenant(),
            pods=self._rows(indexed, merged(TargetTotals, [step.targets for step in steps])),
            decisions=self._past.latest(_RECENT),
            slowest=self._past.slowest(window, _RECENT),
        )

    async def _serve_status(self, request: web.Request) -> web.Response:
        window = request.query.get("window", str(_WINDOWS[0]))
        if window not in map(str, _WINDOWS):
            raise ApiError(400, f"`window` is one of {', '.join(map(str, _WINDOWS))} seconds.", param="window")
        return json_response(await self.status(int(window)), headers={"Cache-Control": "no-store"})

    def _rows(self, indexed: list[PodStatus], served: dict[tuple[str, int], TargetTotals]) -> list[PodRow]:
        statuses: dict[tuple[str, int], PodStatus | None] = {
            (each.pod, each.rank): None for each in self._ledger.targets()
        }
        statuses |= {(status.pod, status.rank): status for status in indexed}
        ejected = self._outliers.ejected()
        return [
            self._row(*key, status, served.get(key) or TargetTotals(), key[0] in ejected)
            for key, status in statuses.items()
        ]

    def _row(self, pod_id: str, rank: int, status: PodStatus | None, served: TargetTotals, ejected: bool) -> PodRow:
        pod, target = self._fleet.pods.get(pod_id), self._ledger.target(pod_id, rank)
        load = pod.load.get(rank) if pod else None
        if pod and pod.models:
            models, adapters = list(pod.models.names), list(pod.models.adapters)
        else:
            models, adapters = (status.models, status.adapters) if status else ([], [])
        return PodRow(
            pod=pod_id,
            rank=rank,
            engine=str(pod.engine) if pod and pod.models else None,
            role=pod.spec.role if pod else status.role if status else "both",
            state=status.state if status else None,
            cause=status.cause if status else "",
            remedy=status.remedy if status else "",
            healthy=pod.healthy if pod else None,
            problem=pod.problem if pod else None,
            ejected=ejected,
            drain=drain_state(pod, self._ledger) if pod else None,
            failure=self._failures.get(pod_id) if pod_id in self._outliers.failing else None,
            models=models,
            adapters=adapters,
            in_flight=target.in_flight if target else 0,
            waiting=load.waiting if load else None,
            kv_usage=load.kv_usage if load else None,
            cached_tokens=(
                status.blocks * (status.block_size or 0) if status and status.state is not PodState.ESTIMATED else None
            ),
            cache_tokens=load.cache_tokens if load else None,
            requests=served.requests,
            failures=served.failures,
            retries=served.retries,
            hit_rate=served.cached_tokens / served.prompt_tokens if served.prompt_tokens else None,
            unchecked=served.unchecked,
        )

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in (Change.REMOVED, Change.HEALTHY):
            self._failures.pop(pod.id, None)
