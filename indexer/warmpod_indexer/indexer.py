"""The index, kept current by the event streams of a fleet."""

import logging
from collections.abc import Collection, Iterator
from typing import Self

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmpod_indexer import keys
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.index import Fault, Index
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import PodStatus
from warmpod_indexer.scores import PodScore
from warmpod_indexer.settings import IndexingSettings
from warmpod_indexer.streams.streams import Streams

log = logging.getLogger(__name__)


class Indexer:
    """The `Scorer` that answers from this process's memory. Follows events while it is entered."""

    def __init__(self, settings: IndexingSettings, fleet: Fleet, registry: CollectorRegistry) -> None:
        self._fleet = fleet
        self._index = Index(settings.max_blocks)
        self._streams = Streams(settings, self._index, registry)
        registry.register(_IndexMetrics(self._index, settings.max_blocks))

    async def __aenter__(self) -> Self:
        if not keys.NATIVE:
            log.warning(keys.TWIN_NOTICE)
        await self._streams.__aenter__()
        self._fleet.subscribe(self._on_change)
        return self

    async def __aexit__(self, *failure: object) -> None:
        self._fleet.unsubscribe(self._on_change)
        await self._streams.__aexit__(*failure)

    async def score(
        self, prompt: Prompt, pods: Collection[str] | None = None, limit: int | None = None, also: Collection[str] = ()
    ) -> list[PodScore]:
        if not (scores := self._index.score(prompt, pods, limit, also)):
            self._look_for(prompt.model)
        return scores

    def llm_d_scores(self, prompt: Prompt, names: Collection[str]) -> dict[str, float]:
        """Scores the named pods, or all. A pod that llm-d names by its IP alone is listed under that IP."""
        if not (scores := self._index.llm_d_scores(prompt)):
            self._look_for(prompt.model)
        if not names:
            return scores
        by_host: dict[str, float] = {}
        for pod_id, score in scores.items():
            if pod := self._fleet.pods.get(pod_id):
                by_host[pod.spec.address.host] = max(score, by_host.get(pod.spec.address.host, 0.0))
        scores = by_host | scores
        return {name: scores[name] for name in names if name in scores}

    async def list_pods(self) -> list[PodStatus]:
        pods = self._fleet.pods
        return [
            PodStatus(
                pod=cache.pod,
                rank=cache.rank,
                state=cache.state,
                seq=cache.seq,
                healthy=pods[cache.pod].healthy if cache.pod in pods else None,
                engine=cache.engine.name if cache.pod in pods and pods[cache.pod].models else "",
                engine_version=cache.engine.version or "",
                role=pods[cache.pod].spec.role if cache.pod in pods else "both",
                models=list(cache.names.base_names),
                adapters=cache.names.adapters,
                blocks=cache.blocks,
                block_size=cache.block_size,
                cause=diagnosis.cause if diagnosis else "",
                remedy=diagnosis.remedy if diagnosis else "",
            )
            for cache in self._index.caches()
            for diagnosis in [self._streams.diagnose(cache.pod, cache.rank)]
        ]

    def note_routed(self, pod: str, rank: int, prompt: Prompt) -> None:
        self._streams.note_routed(pod, rank, prompt)

    def note_outcome(self, pod: str, rank: int, predicted: int, reported: int) -> None:
        self._streams.note_outcome(pod, rank, predicted, reported)

    def ready(self) -> bool:
        return self._streams.ready()

    def _look_for(self, model: str) -> None:
        """The hits of an adapter that has just been loaded must not wait for the next poll."""
        if not self._index.serves(model):
            self._fleet.schedule_refresh()

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in (Change.ADDED, Change.SOURCES):
            self._streams.add_pod(pod.spec)
        if change in (Change.ENGINE, Change.SOURCES):
            self._index.set_engine(pod.id, pod.engine)
        if change in (Change.HEALTHY, Change.EJECTED, Change.SOURCES):
            self._streams.set_healthy(pod.id, pod.healthy)
        if change in (Change.MODELS, Change.SOURCES) and pod.models:
            self._streams.set_models(pod.id, pod.models)
        elif change is Change.REMOVED:
            self._streams.remove_pod(pod.id)
        elif change is Change.SUSPECT:
            self._streams.suspect(pod.id)
        elif change is Change.RESTARTED:
            self._streams.suspect(pod.id, pod.started_at)


class _IndexMetrics(Collector):
    def __init__(self, index: Index, max_blocks: int) -> None:
        self._index = index
        self._max_blocks = max_blocks

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("warmpod_index_blocks", "Blocks in the index.", self._index.blocks)
        yield GaugeMetricFamily("warmpod_index_max_blocks", "The limit on blocks in the index.", self._max_blocks)
        yield GaugeMetricFamily("warmpod_index_native", "1 if the native module is in use.", int(keys.NATIVE))
        unusable = CounterMetricFamily("warmpod_events_unusable", "Events that were left out.", labels=["reason"])
        for fault in Fault:
            unusable.add_metric([fault], self._index.faults[fault])
        yield unusable
