"""Which pods' `pod-deletion-cost` annotations are worth a write."""

from collections.abc import Mapping

from warmpod_router.scheduling.scaling.survey import Survey

INTERVAL_SECONDS = 15.0
_MOST_WRITES = 8
_LEAST_CHANGE = 0.25  # As a share of the mean cost. A smaller change seldom alters which pods are the cheapest.
_HIGHEST = 2**31 - 1


def writes_due(survey: Survey, written: Mapping[str, int]) -> dict[str, int]:
    """The new costs in milliseconds, by pod. `written` has every pod, with 0 for one that has no annotation."""
    # A draining pod's conversations move in any case.
    losses = {pod: seconds for pod, seconds in survey.loss_seconds.items() if pod in survey.open_pods}
    costs = {pod: min(round(1000 * losses.get(pod, 0.0)), _HIGHEST) for pod in written}
    mean = sum(costs.values()) / max(1, len(costs))
    # Among the dearer pods the order matters less, since they are the last to go.
    change = {pod: abs(cost - written[pod]) / max(1, mean, min(cost, written[pod])) for pod, cost in costs.items()}
    stale = sorted((pod for pod in costs if change[pod] > _LEAST_CHANGE), key=lambda pod: -change[pod])
    return {pod: costs[pod] for pod in stale[: max(_MOST_WRITES, len(costs) // 20)]}
