"""Keeps a request waiting for as long as a pod for its model may yet turn up."""

import asyncio
import contextlib
from collections.abc import Sequence

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_router.live.models import ModelDirectory
from warmpod_router.live.scaling import ScalingReporter
from warmpod_router.protocol.errors import NO_POD, no_pod, no_pod_in_time
from warmpod_router.settings import RouterSettings

_FIRST_CHECKS_SECONDS = 2.0
_ASK_AGAIN_SECONDS = 30.0


class PodArrivals:
    def __init__(
        self, fleet: Fleet, models: ModelDirectory, scaling: ScalingReporter, settings: RouterSettings
    ) -> None:
        self.fleet, self.models, self._scaling, self._settings = fleet, models, scaling, settings
        self._changed = asyncio.Event()
        fleet.subscribe(self._on_change)

    async def await_first_checks(self) -> None:
        if not self.fleet.ready():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_CHECKS_SECONDS):
                    await self.fleet.settled()

    async def await_model(self, model: str | None) -> None:
        """Looks once more for a pod, as the router may just have started, or the adapter just have been loaded."""
        if self.fleet.catalog():
            await self.await_first_checks()
        if model is not None and not self.fleet.knows(model) and self.fleet.serving(None):
            await self.fleet.refresh_models()
        if self.fleet.serving(model):
            return
        error, waits = self.models.unavailable(model), self._settings.wait_for_pods > 0
        if error.code == NO_POD or waits:
            self._scaling.asked_for(model)
        raise no_pod(model) if waits and self._scaling.has_served(model) and not self._has_pods(model) else error

    async def await_pods(self, model: str | None, alternatives: Sequence[str]) -> None:
        """`--wait-for-pods`: holds a request that found no pod, until an autoscaler has started one."""
        seconds, scaling = self._settings.wait_for_pods, self._scaling
        scaling.awaiting_pods += 1
        try:
            async with asyncio.timeout(seconds):
                while not (self._has_pods(model) or any(map(self._can_serve, alternatives))):
                    scaling.asked_for(model)
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_ASK_AGAIN_SECONDS):
                            await self._changed.wait()
        except TimeoutError:
            raise no_pod_in_time(model, seconds) from None
        finally:
            scaling.awaiting_pods -= 1

    def _can_serve(self, model: str) -> bool:
        return self.models.can_serve(model) and self._has_pods(model)

    def _has_pods(self, model: str | None) -> bool:
        base = (self.models.base_of(model) or self._scaling.base_of(model)) if model else None
        answering = self.models.open_pods(base)
        if not all(pod.engine.role for pod in answering):
            return True
        # These engines answer only split requests.
        return bool(answering) and any(
            pod.spec.role == "prefill" and not pod.spec.drain for pod in self.fleet.serving(base)
        )

    def _on_change(self, pod: Pod, change: Change) -> None:
        if self._scaling.awaiting_pods and change in (Change.HEALTHY, Change.MODELS, Change.DRAIN, Change.ROLE):
            self._changed.set()
            self._changed = asyncio.Event()
