"""The models that the fleet serves or has lately served. One whose pods have left is down, not unknown."""

import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.pods import Catalog, ServedModels
from warmpod_proto.runtime.errors import ApiError, model_not_found
from warmpod_proto.runtime.reloader import Reloader
from warmpod_router.live.eligibility import applies_adapter, isolates
from warmpod_router.protocol.adapter_sources import AdapterSource
from warmpod_router.protocol.errors import adapter_unavailable, isolation_unavailable, no_pod, no_pod_of_role
from warmpod_router.scheduling.messages import Submit
from warmpod_router.settings import RouterSettings

_REMEMBERED_SECONDS = 3600.0
_REMEMBERED_NAMES, _REMEMBERED_PODS = 4096, 2048


def cache_names(model: str, served: ServedModels) -> tuple[str, str | None]:
    """The base model and the adapter that a listed name's keys are rooted in."""
    adapter = None if model in served.names else model
    # Aliases share a cache, and state their `root`. Ollama lists unrelated models, with none.
    return served.names[0] if served.root or adapter else model, adapter


class ModelDirectory:
    adapter_sources: Mapping[str, AdapterSource]

    def __init__(self, fleet: Fleet, reloader: Reloader[RouterSettings]) -> None:
        self._list_adapters(reloader.settings)
        reloader.subscribe(self._list_adapters)
        self._fleet = fleet
        self._departed: OrderedDict[str, tuple[float, bool]] = OrderedDict()
        """When a pod with each name last left, and whether the name is a base model's."""
        self._base_models: set[str] | None = None
        self._has_slots: dict[str | None, bool] = {}
        self._with_roles: set[str] = set()
        self.has_roles = False
        self._departed_pods: OrderedDict[str, Pod] = OrderedDict()
        fleet.subscribe(self._on_change)

    def pod(self, pod: str) -> Pod:
        """A pod of the fleet, or one that has just left it."""
        return self._fleet.pods.get(pod) or self._departed_pods[pod]

    def has_slots(self, model: str | None) -> bool:
        """Whether a pod of the model has slots, whose hits the scheduler can tell only from token ids."""
        if (known := self._has_slots.get(model)) is None:
            known = self._has_slots[model] = any(pod.engine.slots for pod in self._fleet.serving(model))
        return known

    def pod_counts(self) -> dict[str, int]:
        """How many pods can serve each base model."""
        names = [name for name, served in self._fleet.catalog().items() if name in served.names]
        names += [name for name, (_, is_base) in self._departed.items() if is_base and self._left_lately(name)]
        return {name: len(self.open_pods(name)) for name in names}

    def open_pods(self, model: str | None) -> list[Pod]:
        """Those that are healthy, not draining, and can answer a request."""
        return [pod for pod in self._fleet.serving(model) if not pod.spec.drain and pod.spec.role != "prefill"]

    def base_of(self, adapter: str) -> str | None:
        if source := self.adapter_sources.get(adapter):
            return source.model or self.only_model()
        return served.names[0] if (served := self._fleet.catalog().get(adapter)) else None

    def can_serve(self, model: str) -> bool:
        """Whether a pod has the model, or could load it."""
        base = self.base_of(model) if model in self.adapter_sources else None
        return bool(self.open_pods(model) or (base and self.open_pods(base)))

    def listing(self) -> Catalog:
        """The fleet's catalog, with the adapters that would be loaded when asked for."""
        catalog = self._fleet.catalog()
        unloaded = {
            name: replace(catalog[base], adapters={name: source.path})
            for name, source in self.adapter_sources.items()
            if (base := self.base_of(name)) and base in catalog
        }
        return {**unloaded, **catalog}

    def only_model(self) -> str | None:
        """The base model, if the fleet serves just one. A request may then leave it out."""
        if self._base_models is None:
            listings = [pod.models for pod in self._fleet.pods.values() if pod.models]
            # Aliases state their `root`. Ollama lists unrelated models, with none.
            self._base_models = {name for each in listings for name in (each.names[:1] if each.root else each.names)}
        return next(iter(self._base_models)) if len(self._base_models) == 1 else None

    def unavailable(self, model: str | None) -> ApiError:
        """The error for a model that no pod can serve now."""
        # While no pod has listed its models, any name may be right.
        known = model is None or self._fleet.knows(model) or self._left_lately(model) or not self._fleet.catalog()
        return no_pod(model) if known else model_not_found(model or "")

    def ineligible(self, request: Submit) -> ApiError:
        """The error for a request that no pod may take, although its model has pods."""
        model, route = request.model, request.route
        pods = [pod for pod in self._fleet.pods.values() if pod.models and (model is None or pod.models.serves(model))]
        engines = (str(pod.engine) for pod in pods)
        if pods and not any(applies_adapter(pod, request) for pod in pods):
            return adapter_unavailable(model, route, engines)
        if pods and not any(isolates(pod, request) for pod in pods):
            return isolation_unavailable(model, route, engines)
        healthy = self._fleet.serving(model)
        if healthy and all(pod.spec.role == "prefill" for pod in healthy):
            return no_pod_of_role(model, "decode")
        if (answering := self.open_pods(model)) and all(pod.engine.role for pod in answering):
            return no_pod_of_role(model, "prefill")
        return no_pod(model, is_drained=bool(healthy) and not answering)

    def collect(self) -> Iterator[Metric]:
        pods = GaugeMetricFamily("warmpod_router_model_pods", "Healthy pods that serve a model.", labels=["model"])
        for name, count in self.pod_counts().items():
            pods.add_metric([name], count)
        yield pods

    def _list_adapters(self, settings: RouterSettings) -> None:
        self.adapter_sources = {source.name: source for source in settings.adapter_source}

    def _left_lately(self, name: str) -> bool:
        return name in self._departed and time.monotonic() - self._departed[name][0] < _REMEMBERED_SECONDS

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change in (Change.ADDED, Change.ROLE, Change.REMOVED):
            has_role = pod.spec.role != "both" and change is not Change.REMOVED
            (self._with_roles.add if has_role else self._with_roles.discard)(pod.id)
            self.has_roles = bool(self._with_roles)
        if change is not Change.LOAD:
            self._has_slots.clear()
        if change is Change.REMOVED:
            self._departed_pods[pod.id] = pod
            self._departed_pods.move_to_end(pod.id)
            if len(self._departed_pods) > _REMEMBERED_PODS:
                self._departed_pods.popitem(last=False)
        if change in (Change.MODELS, Change.REMOVED):
            self._base_models = None
        if change is Change.REMOVED and pod.models:
            for name in (*pod.models.adapters, *pod.models.names):
                self._departed[name] = time.monotonic(), name in pod.models.names
                self._departed.move_to_end(name)
            while len(self._departed) > _REMEMBERED_NAMES:
                self._departed.popitem(last=False)
