"""Gathers what the status page shows."""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version

import msgspec
from aiohttp import web

from warmpod_indexer.api.http import TOKENLESS_PATHS
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.scorer import PodStatus, Scorer, ScorerUnavailable
from warmpod_indexer.scores import PodState
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import json_response
from warmpod_router.lifecycle.context import RequestRecord
from warmpod_router.scheduling.state.ledger import Ledger
from warmpod_router.status.history import STEPS, Histories, RequestTotals, Summary
from warmpod_router.status.page import Page

_WINDOWS = (120, 900, 7200)
_RECENT = 50


class PodRow(msgspec.Struct, kw_only=True, gc=False):
    pod: str
    rank: int
    state: PodState | None
    """None while a remote indexer does not answer."""
    healthy: bool | None
    problem: str | None
    models: list[str]
    adapters: list[str]
    in_flight: int
    waiting: int | None
    kv_usage: float | None
    cached_tokens: int | None
    cache_tokens: int | None
    requests: int
    hit_rate: float | None


class StatusReport(msgspec.Struct, kw_only=True):
    version: str
    policy: str
    now: float
    uptime: float
    indexer_problem: str | None
    window: int
    last_step_seconds: float
    """How much of the last step has passed."""
    totals: Summary
    steps: list[Summary]
    token_account: Mapping[str, int]
    pods: list[PodRow]
    decisions: list[RequestRecord]


@dataclass(slots=True)
class _Served:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


class StatusBoard:
    def __init__(self, policy: str, fleet: Fleet, scorer: Scorer, ledger: Ledger) -> None:
        self._policy = policy
        self._fleet = fleet
        self._scorer = scorer
        self._ledger = ledger
        self._version = version("warmpod")
        self._started = time.monotonic()
        self._histories = Histories(_WINDOWS)
        self._recent: deque[RequestRecord] = deque(maxlen=_RECENT)
        self._served: dict[str, dict[int, _Served]] = {}
        fleet.subscribe(self._on_change)

    def add_routes(self, app: web.Application) -> None:
        app.router.add_get("/", Page().serve)
        app[TOKENLESS_PATHS].add("/")  # A browser cannot send the token until the page has asked for it.
        app.router.add_get("/v1/status", self._serve_status)

    def record(self, record: RequestRecord) -> None:
        self._recent.appendleft(msgspec.structs.replace(record, ended_at=time.time()))
        self._histories.add(record, time.monotonic())
        if record.pod is not None and (ranks := self._served.get(record.pod)) is not None:
            served = ranks.get(record.rank) or ranks.setdefault(record.rank, _Served())
            served.requests += 1
            if record.status < 400:
                served.prompt_tokens += record.prompt_tokens
                served.cached_tokens += record.hit_tokens

    async def status(self, window: int) -> StatusReport:
        try:
            indexed, problem = await self._scorer.list_pods(), None
        except ScorerUnavailable as error:
            indexed, problem = [], str(error)
        now = time.monotonic()
        steps, totals = self._histories.steps(window, now), RequestTotals()
        for step in steps:
            totals.absorb(step)
        return StatusReport(
            version=self._version,
            policy=self._policy,
            now=time.time(),
            uptime=now - self._started,
            indexer_problem=problem,
            window=window,
            last_step_seconds=now % (window / STEPS),
            totals=totals.summary(),
            steps=[step.summary() for step in steps],
            token_account=msgspec.structs.asdict(self._ledger.account),
            pods=self._rows(indexed),
            decisions=list(self._recent),
        )

    async def _serve_status(self, request: web.Request) -> web.Response:
        window = request.query.get("window", str(_WINDOWS[0]))
        if window not in map(str, _WINDOWS):
            raise ApiError(400, f"`window` is one of {', '.join(map(str, _WINDOWS))} seconds.", param="window")
        return json_response(await self.status(int(window)), headers={"Cache-Control": "no-store"})

    def _rows(self, indexed: list[PodStatus]) -> list[PodRow]:
        statuses: dict[tuple[str, int], PodStatus | None] = {
            (pod.id, rank): None for pod in self._fleet.pods.values() for rank in range(pod.spec.ranks)
        }
        statuses |= {(status.pod, status.rank): status for status in indexed}
        in_flight = {(target.pod, target.rank): target.in_flight for target in self._ledger.targets()}
        return [self._row(*key, status, in_flight.get(key, 0)) for key, status in statuses.items()]

    def _row(self, pod_id: str, rank: int, status: PodStatus | None, in_flight: int) -> PodRow:
        pod = self._fleet.pods.get(pod_id)
        load = pod.load.get(rank) if pod else None
        served = self._served.get(pod_id, {}).get(rank) or _Served()
        if pod and pod.models:
            models, adapters = list(pod.models.names), list(pod.models.adapters)
        else:
            models, adapters = (status.models, status.adapters) if status else ([], [])
        return PodRow(
            pod=pod_id,
            rank=rank,
            state=status.state if status else None,
            healthy=pod.healthy if pod else None,
            problem=pod.problem if pod else None,
            models=models,
            adapters=adapters,
            in_flight=in_flight,
            waiting=load.waiting if load else None,
            kv_usage=load.kv_usage if load else None,
            cached_tokens=(
                status.blocks * (status.block_size or 0) if status and status.state is not PodState.ESTIMATED else None
            ),
            cache_tokens=load.cache_tokens if load else None,
            requests=served.requests,
            hit_rate=served.cached_tokens / served.prompt_tokens if served.prompt_tokens else None,
        )

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is Change.ADDED:
            self._served[pod.id] = {}
        elif change is Change.REMOVED:
            del self._served[pod.id]
