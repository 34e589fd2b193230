"""Keeps a request waiting for as long as a pod for its model may yet turn up."""

import asyncio
import contextlib
from dataclasses import dataclass

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_router.live.models import ModelDirectory

_FIRST_CHECKS_SECONDS = 2.0


@dataclass
class PodArrivals:
    fleet: Fleet
    models: ModelDirectory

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
        if not self.fleet.serving(model):
            raise self.models.unavailable(model)
