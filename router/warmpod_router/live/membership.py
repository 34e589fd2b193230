"""Tells the scheduler which pods and ranks there are, from the fleet and from the index's listing."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Change, Pod
from warmpod_indexer.scorer import Scorer, ScorerUnavailable
from warmpod_indexer.scores import PodScore
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_router.live.driver import Driver
from warmpod_router.scheduling.messages import LoadMeasured, PodChanged

log = ThrottledLog(__name__, interval=60.0)

_LISTING_SECONDS = 1.0
_LISTED_PODS_RATE = 400


class Membership:
    def __init__(self, fleet: Fleet, scorer: Scorer, driver: Driver, indexer_timeout: float) -> None:
        self._fleet, self._scorer, self._driver = fleet, scorer, driver
        self._indexer_timeout = indexer_timeout
        self._block_sizes: dict[str, dict[int, int | None]] = {}
        self._announced: dict[str, PodChanged] = {}
        self._awaited: set[tuple[str, int]] = set()
        self._unlisted: set[str] = set()
        fleet.subscribe(self._on_change)

    async def run(self) -> None:
        while True:
            await self._read_listing()
            await asyncio.sleep(max(_LISTING_SECONDS, len(self._fleet.pods) / _LISTED_PODS_RATE))

    async def catch_up(self, scores: Sequence[PodScore]) -> None:
        """Reads the listing early at the first hit on a rank, whose block size the prediction needs."""
        if not scores or not (best := scores[0]).cached_tokens or self._block_sizes.get(best.pod, {}).get(best.rank):
            return
        if best.pod in self._announced and (best.pod, best.rank) not in self._awaited:
            self._awaited.add((best.pod, best.rank))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._indexer_timeout):
                    await self._read_listing()

    def _announce(self, pod: Pod, *, always: bool = True) -> None:
        listed = self._block_sizes.get(pod.id, {})
        ranks = max(pod.spec.ranks, max(pod.load or listed, default=0) + 1)
        slots = pod.engine.slots if pod.healthy else None  # A pod that comes back may have lost their contents.
        sizes = {rank: 1 if slots else listed.get(rank) for rank in range(ranks)}
        change = PodChanged(
            pod.id,
            pod.models.names[0] if pod.models else "",
            sizes,
            slots,
            pod.spec.role,
            pod.engine.transfer_rules(pod.spec),
        )
        if always or change != self._announced.get(pod.id):
            self._announced[pod.id] = change
            self._driver.send(change)

    def _on_change(self, pod: Pod, change: Change) -> None:
        if change is Change.REMOVED:
            self._block_sizes.pop(pod.id, None)
            self._driver.send(PodChanged(pod.id, self._announced.pop(pod.id).pool, {}))
            return
        self._announce(pod, always=change is not Change.LOAD)
        for rank, load in pod.load.items() if change is Change.LOAD else ():
            self._driver.send(LoadMeasured(pod.id, rank, load))

    async def _read_listing(self) -> None:
        try:
            listing = await self._scorer.list_pods()
        except ScorerUnavailable:
            return
        sizes: defaultdict[str, dict[int, int | None]] = defaultdict(dict)
        for status in listing:
            sizes[status.pod][status.rank] = status.block_size
        self._block_sizes = sizes
        self._awaited = {(pod, rank) for pod, rank in self._awaited if rank in sizes.get(pod, ())}
        self._compare_names(set(sizes))
        for pod in self._fleet.pods.values():
            self._announce(pod, always=False)

    def _compare_names(self, listed: set[str]) -> None:
        """Warns of a pod that the indexer knows by another address. One listing may be behind, so it takes two."""
        unlisted, unknown = self._fleet.pods.keys() - listed, listed - self._fleet.pods.keys()
        if unknown and (still_unlisted := unlisted & self._unlisted):
            log.warning(
                "the indexer lists no pod %s, so its hits are only estimated. If that is its %s, give both one address",
                min(still_unlisted),
                min(unknown),
            )
        self._unlisted = unlisted
