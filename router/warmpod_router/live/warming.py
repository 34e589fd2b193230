"""Sends the requests of `--warm`. They go straight to the pods, so no tenant's usage and no hit rate counts them."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

import msgspec
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from warmpod_indexer.fleet.calls import EngineError
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import Scorer, ScorerUnavailable
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_router.live.driver import Driver
from warmpod_router.live.models import cache_names
from warmpod_router.live.scaling import ScalingReporter
from warmpod_router.protocol.routes import RANK_HEADER
from warmpod_router.scheduling.messages import KeyedPrompt, Submit
from warmpod_router.scheduling.scaling.warming import POLL_SECONDS, ROUTE, Reason, Warmer, WarmingJob, WarmingStep

log = ThrottledLog(__name__, interval=60.0)

_LOWEST_PRIORITY = -(2**31)  # A tenants file cannot give one so low.
_STEP_TIMEOUT_SECONDS = 60.0
_BEST_PODS = 4


class WarmingSender:
    def __init__(
        self, driver: Driver, scaling: ScalingReporter, fleet: Fleet, scorer: Scorer, registry: CollectorRegistry
    ) -> None:
        self._scheduler, self._planner = driver.scheduler, scaling.planner
        self._fleet, self._scorer = fleet, scorer
        self.warmer = Warmer(driver.scheduler)
        self._failures = 0
        self._due = asyncio.Event()
        scaling.on_survey = self._plan
        registry.register(self)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                self._due.clear()
                for job in list(self.warmer.due(time.monotonic())):
                    # The token ids are read at once, since the next request may push them out.
                    group.create_task(self._advance(job, job.prompt()))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS if self.warmer.jobs else None):
                        await self._due.wait()

    def collect(self) -> Iterator[Metric]:
        prefix = "warmpod_router_warming"
        tokens = CounterMetricFamily(f"{prefix}_tokens", "Tokens that --warm had prefilled.", labels=["reason"])
        for reason in get_args(Reason):
            tokens.add_metric([reason], self.warmer.tokens[reason])
        yield tokens
        yield CounterMetricFamily(f"{prefix}_failures", "Its requests that a pod did not complete.", self._failures)
        yield GaugeMetricFamily(f"{prefix}_pending", "Prefixes that it has yet to prefill.", len(self.warmer.jobs))
        yield GaugeMetricFamily(
            f"{prefix}_bytes", "Memory of the token ids it keeps.", self._planner.recent.token_bytes
        )

    def _plan(self) -> None:
        self.warmer.plan(time.monotonic())
        self._due.set()

    async def _advance(self, job: WarmingJob, prompt: Prompt) -> None:
        assert job.target is not None
        request = job.request(job.target.prefills_only)
        if served := self._fleet.catalog().get(prompt.model):
            base_model, request.adapter = cache_names(prompt.model, served)
            request.prompt = KeyedPrompt.of(
                prompt, base_model, request.adapter, self._scheduler.ledger.memory.block_size
            )
            with contextlib.suppress(ScorerUnavailable):
                request.scores = await self._scorer.score(prompt, None, _BEST_PODS, [job.target.pod])
        if step := self.warmer.start(job, request, time.monotonic()):
            prompt = replace(prompt, tokens=prompt.tokens[: step.tokens])
            is_served = await self._send(self._fleet.pods[step.target.pod], step, prompt, request)
            self.warmer.finish(step, is_served, time.monotonic())
            self._failures += not is_served
            self._due.set()

    async def _send(self, pod: Pod, step: WarmingStep, prompt: Prompt, request: Submit) -> bool:
        target = step.target
        headers = {RANK_HEADER: str(target.rank)} if len(self._scheduler.ledger.pods[pod.id]) > 1 else {}
        if step.keys is not None:
            self._scorer.note_routed(pod.id, target.rank, prompt)
        try:
            reply = await self._fleet.call(
                pod, "POST", ROUTE, _body(pod, prompt, request), _STEP_TIMEOUT_SECONDS, headers
            )
        except EngineError as error:
            log.warning("cannot warm pod %s: %s", pod.id, error)
            return False
        if reply.status != 200:  # The answer's own text could quote the prompt.
            hint = ". Give the router --engine-api-key-file" if reply.status in (401, 403) else ""
            log.warning("cannot warm pod %s: it answers %s with %d%s", pod.id, ROUTE, reply.status, hint)
        return reply.status == 200


def _body(pod: Pod, prompt: Prompt, request: Submit) -> bytes:
    """Encoded here, as a list of ids takes five times the memory for as long as the call lasts."""
    body: dict[str, object] = {"model": prompt.model, "prompt": prompt.tokens.tolist(), "max_tokens": 1}
    if request.adapter and pod.models:
        body["model"] = pod.engine.adapter_model(pod.models.names[0], request.adapter) or prompt.model
    if prompt.salt:
        body["cache_salt"] = prompt.salt
    if (priority := pod.engine.priority_value(_LOWEST_PRIORITY, ROUTE)) is not None:
        body["priority"] = priority
    return msgspec.json.encode(body)
