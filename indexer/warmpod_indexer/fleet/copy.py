"""A fleet that polls nothing, and is told of its pods by the process that does."""

from collections.abc import Iterable
from typing import Any, Self

from prometheus_client import CollectorRegistry

from warmpod_indexer.fleet.calls import EngineCalls
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.fleet.settings import FleetSettings
from warmpod_proto.runtime.reloader import Reloader

_FACTS = ("spec", "healthy", "problem", "unresponsive", "refusing", "engine", "models", "started_at")

PodFacts = dict[str, Any]
"""The fields of a `Pod`, but for its load, which changes all the time."""


def facts_of(pod: Pod) -> PodFacts:
    return {name: getattr(pod, name) for name in _FACTS}


class FleetCopy(Fleet):
    def __init__(self, settings: FleetSettings, reloader: Reloader[Any], pods: Iterable[PodFacts]) -> None:
        super().__init__(settings, CollectorRegistry(), reloader)
        for facts in pods:
            self.apply(facts, Change.ADDED)

    async def __aenter__(self) -> Self:
        self._calls = EngineCalls(self.key)
        self._exits.push_async_callback(self._calls.close)
        return self

    def apply(self, facts: PodFacts, change: Change | None) -> None:
        if change is Change.ADDED:
            self._pods[facts["spec"].id] = Pod(facts["spec"])
        pod = self._pods[facts["spec"].id]
        for name, fact in facts.items():
            setattr(pod, name, fact)
        if change is Change.REMOVED:
            del self._pods[pod.id]
        if change is not None:
            self._notify(pod, change)
