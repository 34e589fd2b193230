"""On which pod a listed adapter is loaded, when it gets another, and which ones make room for it."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import xxhash

from warmpod_router.scheduling.state.ledger import Ledger
from warmpod_router.scheduling.state.target import Target

# These were chosen with `benchmarks/adapters.py`. Spreading adapters at half the load made a quarter more loads.
_MEMORY_SECONDS = 20.0  # A request counts towards its adapter's worth for about so long.
_LEAST_REQUESTS = 8  # An adapter gets no further pod with fewer requests on each of its own.
_WAIT = 5.0  # A second of a pod's queue weighs as much as unloading an adapter with so many recent requests.
_CROWDING = 0.05  # The same for a pod with the mean number of requests.


class AdapterLoad(NamedTuple):
    pod: str
    unload: list[str]
    """The adapters that make room first."""


class AdapterPlacer:
    """It knows only the copies that routers have loaded, and never names another for unloading."""

    def __init__(self, ledger: Ledger) -> None:
        self.waiting: Counter[str] = Counter()
        """For each adapter, the requests that have no pod yet."""
        self._ledger = ledger
        self._on_pod: dict[str, set[str]] = {}
        self._copies: Counter[str] = Counter()
        self._uses: dict[str, tuple[float, float]] = {}
        """For each adapter, a fading count of its requests, and when that was taken."""

    def adapters_on(self, pod: str) -> Collection[str]:
        return self._on_pod.get(pod, ())

    def set_adapters(self, pod: str, adapters: Collection[str]) -> None:
        self._copies.subtract(self._on_pod.pop(pod, ()))
        if adapters:
            self._on_pod[pod] = set(adapters)
            self._copies.update(adapters)

    def note_use(self, adapter: str, now: float) -> None:
        self._uses[adapter] = self._recent_uses(adapter, now) + 1, now

    def needs_another_pod(self, adapter: str, holders: Collection[str], pods: Collection[str]) -> bool:
        """Whether it alone gives each pod that has it more requests than a mean pod has."""
        targets = self._targets(holders)
        # Other routers are taken to send each pod the same mix of adapters.
        shares = [each.adapters[adapter] / each.in_flight * each.running for each in targets if each.in_flight]
        requests_each = (sum(shares) + self.waiting[adapter]) / max(1, len(targets))
        return requests_each > _LEAST_REQUESTS and requests_each > self._mean_running(pods)

    def place(self, adapter: str, seats: Mapping[str, int], now: float) -> AdapterLoad:
        """`seats` has the pods that could take the adapter, each with the number of adapters that it runs at once."""
        crowd = self._mean_running(seats) + 1

        def cost(pod: str) -> tuple[bool, float, int, int]:
            unload, short = self._make_room(pod, seats[pod], now)
            lost = sum([self._worth(each, now) for each in unload])
            # The hash makes routers that see the same fleet choose the same pod.
            drawn = xxhash.xxh3_64_intdigest(f"{adapter} {pod}".encode())
            wait = max([0.0, *[target.busy_until - now for target in self._targets([pod])]])
            load = _WAIT * wait + _CROWDING * self._mean_running([pod]) / crowd
            return short, lost + load, len(self.adapters_on(pod)), drawn

        pod = min(seats, key=cost)
        return AdapterLoad(pod, self._make_room(pod, seats[pod], now)[0])

    def _make_room(self, pod: str, seats: int, now: float) -> tuple[list[str], bool]:
        """The idle adapters to unload, and whether a seat is still lacking. The engine then swaps adapters itself."""
        own, running = self.adapters_on(pod), set[str]()
        for target in self._targets([pod]):
            running.update(target.adapters, target.engine.active_adapters if target.engine else ())
        if (excess := len(running.union(own)) + 1 - seats) <= 0:
            return [], False
        idle = [each for each in own if each not in running and not self.waiting[each]]
        return sorted(idle, key=lambda each: (self._worth(each, now), each))[:excess], len(idle) < excess

    def _worth(self, adapter: str, now: float) -> float:
        """The loss of one copy among several costs no load until the adapter is hot again, and so counts for less."""
        return self._recent_uses(adapter, now) / self._copies[adapter] ** 2

    def _recent_uses(self, adapter: str, now: float) -> float:
        uses, at = self._uses.get(adapter, (0.0, now))
        return uses * math.exp((at - now) / _MEMORY_SECONDS)

    def _targets(self, pods: Collection[str]) -> list[Target]:
        return [target for pod in pods for target in self._ledger.pods.get(pod, {}).values()]

    def _mean_running(self, pods: Collection[str]) -> float:
        targets = self._targets(pods)
        return sum([target.running for target in targets]) / max(1, len(targets))
