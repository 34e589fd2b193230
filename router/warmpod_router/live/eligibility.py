"""Which pods may take a leg now. The scheduler asks at each pricing, so a held leg follows the fleet."""

import math
from collections.abc import Collection
from typing import NamedTuple

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_router.live.outliers import OutlierDetector
from warmpod_router.scheduling.messages import Submit


class _Serving(NamedTuple):
    pods: dict[str, Pod]
    shortest_context: float


class Eligibility:
    def __init__(self, fleet: Fleet, outliers: OutlierDetector) -> None:
        self._fleet = fleet
        self._outliers = outliers
        self._by_model: dict[tuple[str | None, str, bool, bool, bool, bool], _Serving] = {}
        fleet.subscribe(self._on_change)

    def pods(self, request: Submit) -> Collection[str]:
        pods, shortest_context = self._serving(request)
        if request.subset is not None:
            pods = {name: pods[name] for name in sorted(request.subset) if name in pods}
        prompt = request.prompt
        if prompt and not prompt.estimated and (needed := prompt.tokens + (request.max_tokens or 1)) > shortest_context:
            # If no pod's context holds the request, those with the longest get to refuse it.
            enough = min(needed, max(map(_context, pods.values()), default=0))
            pods = {name: pod for name, pod in pods.items() if _context(pod) >= enough}
        pods = _without(pods, request.excluded)
        # The rest are preferences: a doubtful pod is better than none.
        if self._outliers.failing:
            # Without a prefill pod, though, most requests can be served whole.
            is_optional = request.is_prefill and not any(pod.engine.role for pod in pods.values())
            pods = _without(pods, self._outliers.ejected()) or ({} if is_optional else pods)
        pods = _without(pods, request.avoided) or pods
        if request.retry:  # A request has few tries, so none is spent on a pod whose latest request failed.
            pods = _without(pods, self._outliers.failing) or pods
        return pods

    def _serving(self, request: Submit) -> _Serving:
        key = request.model, request.route, request.salted, request.must_isolate, request.is_pinned, request.is_prefill
        if (serving := self._by_model.get(key)) is None:
            pods = [pod for pod in self._fleet.serving(request.model) if isolates(pod, request)]
            pods = [pod for pod in pods if (pod.spec.role == "prefill") == request.is_prefill]
            pods = [pod for pod in pods if applies_adapter(pod, request)]
            pods = [pod for pod in pods if request.is_pinned or not pod.spec.drain]
            pods = [pod for pod in pods if request.route in pod.engine.own_routes] or pods
            serving = _Serving({pod.id: pod for pod in pods}, min(map(_context, pods), default=math.inf))
            if pods or (request.is_prefill and self._fleet.serving(request.model)):
                self._by_model[key] = serving
        return serving

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is not Change.LOAD:
            self._by_model.clear()


def isolates(pod: Pod, request: Submit) -> bool:
    """Whether the pod may take the request's salt. An unknown engine may take only one that the client itself set."""
    honours = pod.engine.isolates(request.route) if request.salted else True
    return not request.must_isolate if honours is None else honours


def applies_adapter(pod: Pod, request: Submit) -> bool:
    return request.adapter is None or pod.engine.applies_adapters(request.route)


def _context(pod: Pod) -> float:
    return (pod.models and pod.models.max_model_len) or math.inf


def _without(pods: dict[str, Pod], left_out: Collection[str]) -> dict[str, Pod]:
    if not (present := [name for name in left_out if name in pods]):
        return pods
    rest = pods.copy()  # A copy takes a tenth of the time that a comprehension does.
    for name in present:
        del rest[name]
    return rest
