"""The scheduler's side of every request: it answers the front ends' questions, and passes their reports on."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import Scorer
from warmpod_indexer.scores import PodState
from warmpod_indexer.tokens.tokenizers import GroupPrompts
from warmpod_router.live import link
from warmpod_router.live.adapters import AdapterLoader
from warmpod_router.live.arrivals import PodArrivals
from warmpod_router.live.driver import Driver
from warmpod_router.live.metrics import FleetMetrics
from warmpod_router.live.models import ModelDirectory
from warmpod_router.live.outliers import OutlierDetector
from warmpod_router.live.predictions import PredictionChecker
from warmpod_router.live.records import CLIENT_LEFT
from warmpod_router.live.responses import ResponseDirectory
from warmpod_router.live.scaling import ScalingReporter
from warmpod_router.live.scores import PromptScorer
from warmpod_router.live.tenant_admission import TenantAdmission
from warmpod_router.protocol.errors import lost_place, queue_full
from warmpod_router.scheduling.messages import Cancelled, Finished, Rejection, Submit

_SCORE_BYTES = 200

Keeper = Callable[[link.RequestEnded, Submit | None], None]
"""Takes a request that has ended, with its first leg if it had one."""


@dataclass(slots=True)
class _ScoredRequest:
    first_leg: Submit
    prompts: GroupPrompts
    """Kept only while the index may have to be told or asked of them."""
    scored_at: float = 0.0
    kept_bytes: int = 0

    def prompt_for(self, pod: str) -> Prompt | None:
        for prompt, pods in self.prompts:
            if pods is None or pod in pods:
                return prompt
        return None


@dataclass(kw_only=True)
class SchedulerService:
    """A `SchedulerLink`."""

    fleet: Fleet
    models: ModelDirectory
    arrivals: PodArrivals
    scaling: ScalingReporter
    adapters: AdapterLoader
    scorer: Scorer
    prompts: PromptScorer
    driver: Driver
    outliers: OutlierDetector
    tenants: TenantAdmission
    metrics: FleetMetrics
    max_held: int
    keepers: Sequence[Keeper]
    kept_bytes: int = 0
    """The memory of the token ids and scores of requests in progress."""
    _requests: dict[int, _ScoredRequest] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._predictions = PredictionChecker(self.fleet, self.scorer, self.metrics)
        self._responses = ResponseDirectory(self.fleet)
        self._handlers: dict[type, Callable[[Any], None]] = {
            link.Answering: self._answering,
            link.ResponseStored: self._response_stored,
            link.HitReported: self._predictions.check,
            link.LegEnded: self._leg_ended,
            link.LegFailed: self._leg_failed,
            link.Unserved: lambda report: self.outliers.unserved(report.body_hash, report.is_fault_by_pod),
            link.Released: self.tenants.release,
            link.RequestEnded: self._request_ended,
        }
        """Any other report is one of the scheduler's own messages."""

    def send(self, report: link.Report) -> None:
        handle: Callable[[Any], None] = self._handlers.get(type(report), self.driver.send)
        handle(report)

    async def admit(self, question: link.Admit) -> bool:
        return self.tenants.admit(question)

    async def await_first_checks(self, question: link.AwaitFirstChecks) -> None:
        await self.arrivals.await_first_checks()

    async def await_model(self, question: link.AwaitModel) -> None:
        source = self.models.adapter_sources.get(question.model or "")
        base = self.adapters.base_of(source) if source else question.model
        if question.is_held:
            self._forget(question.request)  # Its scores are of pods that are gone.
            await self.arrivals.await_pods(base, question.alternatives)
            return
        await self.arrivals.await_model(base)
        if source:
            await self.adapters.ensure(source, Submit(leg=0, model=source.name, adapter=source.name))
            if not self.fleet.serving(source.name):  # No pod of its base model takes requests.
                self.scaling.asked_for(base)
                raise self.models.ineligible(Submit(leg=0, model=base))

    async def schedule(self, question: link.Schedule) -> link.Scheduled:
        if (source := self.models.adapter_sources.get(question.leg.model or "")) is None:
            return await self._schedule(question)
        with self.adapters.wanted(source.name):
            await self.adapters.ensure(source, question.leg)
            return await self._schedule(question)

    async def _schedule(self, question: link.Schedule) -> link.Scheduled:
        leg = question.leg
        request = self._requests.get(question.request) or await self._score(question)
        leg.scores, leg.shortlist = request.first_leg.scores, request.first_leg.shortlist
        leg.avoided |= self.outliers.pods_that_failed(question.body_hash)
        if isinstance(decision := await self.driver.schedule(leg, request.prompt_for), Rejection):
            if (seconds := decision.retry_after) is None:
                raise self.models.ineligible(leg)
            raise lost_place(seconds) if decision.displaced else queue_full(self.max_held, seconds)
        for each in (decision, decision.prefill) if decision.prefill else (decision,):
            if each.state is not PodState.EXACT and (seen := request.prompt_for(each.pod)) and not seen.estimated:
                self.scorer.note_routed(each.pod, each.rank, seen)
        reports_hits = self._predictions.reports_hits((decision.prefill or decision).pod, leg.route)
        return link.Scheduled(decision, request.scored_at, reports_hits)

    async def pod_record(self, question: link.AskPodRecord) -> link.PodRecord:
        return link.PodRecord(question.pod in self.outliers.failing, self.outliers.answered_at(question.pod))

    async def find_response(self, question: link.FindResponse) -> link.ResponseFound | None:
        await self.arrivals.await_first_checks()
        owner = self._responses.find(question.response_id, question.identity)
        return link.ResponseFound(owner[0].id, owner[1]) if owner else None

    def pod(self, pod: str) -> Pod:
        return self.models.pod(pod)

    def abandon(self, numbers: range) -> None:
        """Ends the legs and the requests that have these numbers, since their front end is gone."""
        scheduler = self.driver.scheduler
        for leg in [leg for leg in scheduler.queue.legs if leg in numbers]:
            self.driver.send(Cancelled(leg))
        for leg in [leg for leg in scheduler.ledger.entries if leg in numbers]:
            if leg in scheduler.ledger.entries:  # The end of one leg can end another.
                self.driver.send(Finished(leg))
        for request in [request for request in self.tenants.admitted if request in numbers]:
            self.tenants.release(link.Released(request, None))
        for request in [request for request in self._requests if request in numbers]:
            self._forget(request)

    async def _score(self, question: link.Schedule) -> _ScoredRequest:
        leg, prompts, question.prompts = question.leg, question.prompts, []
        if leg.tenant:
            tokens = leg.prompt.tokens if leg.prompt else question.guessed_tokens
            self.tenants.charge_prompt(question.request, leg.model, tokens)
        request = self._requests[question.request] = _ScoredRequest(leg, prompts)
        self._keep(request, prompts)
        await self.prompts.score(leg, prompts, self.driver.scheduler.pods_to_score(leg))
        request.scored_at = time.monotonic()
        if question.has_prompt and leg.scores is None:
            has_tokens = any(not prompt.estimated for prompt, _ in prompts)
            self.metrics.unscored.labels("indexer_unavailable" if has_tokens else "no_tokens").inc()
        # The ids serve only to heal a pod that is not exact, and to see the prefill of a whole answer end.
        needs_ids = not leg.stream or any([score.state is not PodState.EXACT for score in leg.scores or ()])  # noqa: C419
        self._keep(request, prompts if needs_ids else [])
        if prompts:
            self.scaling.submitting(leg.leg, prompts[0][0])
        return request

    def _forget(self, number: int) -> _ScoredRequest | None:
        if request := self._requests.pop(number, None):
            self.kept_bytes -= request.kept_bytes
            request.prompts = []
        return request

    def _keep(self, request: _ScoredRequest, prompts: GroupPrompts) -> None:
        size = _SCORE_BYTES * len(request.first_leg.scores or ())
        for prompt, _ in prompts:
            size += len(prompt.tokens) * prompt.tokens.itemsize
        self.kept_bytes += size - request.kept_bytes
        request.prompts, request.kept_bytes = prompts, size

    def _answering(self, report: link.Answering) -> None:
        if (request := self._requests.get(report.request)) and request.prompts:
            self._keep(request, [])
        self.outliers.answering(report.body_hash, report.pod, report.doubted)

    def _response_stored(self, report: link.ResponseStored) -> None:
        self._responses.remember(report.response_id, report.pod, report.rank, report.identity)

    def _leg_ended(self, report: link.LegEnded) -> None:
        if counts := self.metrics.pods.get(report.pod):
            counts.requests += 1
        if report.is_complete:
            self.outliers.completed(report.pod)

    def _leg_failed(self, report: link.LegFailed) -> None:
        if counts := self.metrics.pods.get(report.pod):
            counts.failures += 1
        self.metrics.failures.labels(report.reason).inc()
        if report.is_blamed:
            self.fleet.report_failure(report.pod, down=report.pod_is_down)

    def _request_ended(self, ended: link.RequestEnded) -> None:
        request = self._forget(ended.request)
        if ended.tenant is not None:
            record, has_legs = ended.past.record, bool(ended.past.legs)
            # One front end cannot tell which of the tenants that the file does not list have a label.
            record.tenant = label = self.tenants.label(ended.tenant)
            # A client can ask for any name, so only one that a pod serves becomes a label.
            model = record.model if record.model and (has_legs or self.fleet.knows(record.model)) else ""
            first_token = record.first_byte_seconds if ended.is_stream else None
            refusal = None if has_legs or record.status == CLIENT_LEFT else record.error or "invalid_request"
            self.tenants.usage.add_request(label, model, record.held_seconds, first_token, refusal)
        for keep in self.keepers:
            keep(ended, request.first_leg if request else None)
