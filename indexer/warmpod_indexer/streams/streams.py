"""Every publisher's stream: opens the sockets, and joins them to the index."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Self

import zmq
from prometheus_client import CollectorRegistry

from warmpod_indexer.index import Index
from warmpod_indexer.pods import PodSpec, ServedModels
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.streams.checkpoints import Checkpoints
from warmpod_indexer.streams.metrics import StreamMetrics
from warmpod_indexer.streams.settings import StreamSettings
from warmpod_indexer.streams.sockets import Curve
from warmpod_indexer.streams.sockets.central import CentralPort
from warmpod_indexer.streams.sockets.poller import Poller
from warmpod_indexer.streams.sockets.subscription import FetchLimiter, Subscription, set_models
from warmpod_indexer.streams.state.diagnosis import Diagnosis
from warmpod_indexer.streams.state.routed_prompts import RoutedPrompts
from warmpod_indexer.streams.state.snapshot import Snapshot, SnapshotError
from warmpod_indexer.streams.state.stream import Stream
from warmpod_indexer.streams.state.topics import IgnoreReason, TopicDirectory
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_proto.runtime.tasks import BackgroundTasks

log = ThrottledLog(__name__)

_TICK_SECONDS = 0.25
_TICKS_PER_TURN = 256
_PROBE_SECONDS = 2.0
_PROBES_PER_SECOND = 50
_FORGET_SECONDS = 60.0
_CONNECT_SECONDS = 0.5
"""After binding, how long pods get to connect before the index counts as ready. They retry faster than this."""
_LAST_SAVE_SECONDS = 3.0


class Streams:
    """An async context manager. Its methods return at once, and may be called only inside it."""

    def __init__(self, settings: StreamSettings, index: Index, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._index = index
        self._directory = TopicDirectory()
        self._subscriptions: dict[str, dict[int, Subscription]] = {}
        self._publishers = 0
        self._tasks = BackgroundTasks()
        self._ports: list[CentralPort] = []
        self._routed = RoutedPrompts()
        self._unheard_since: dict[str, float] = {}
        self._loading: dict[Subscription, asyncio.Task[None]] = {}
        self._metrics = StreamMetrics(registry, self._streams)
        self._curve = Curve(settings.curve_key_file) if settings.curve_key_file else None
        self._checkpoints = Checkpoints(settings, registry) if settings.redis else None

    async def __aenter__(self) -> Self:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            self._poller = Poller(settings.max_event_bytes, self._curve)
            self._fetches = FetchLimiter(self._poller)
            stack.push_async_callback(self._poller.close)
            stack.callback(self._close_subscriptions)
            for rank in range(settings.ranks) if settings.events else ():
                assert settings.events is not None
                port = CentralPort(self._poller, settings.events, rank, self._subscription_for, self._metrics.refuse)
                stack.callback(port.close)
                self._ports.append(port)
            if self._checkpoints:
                stack.push_async_callback(self._save_and_close, self._checkpoints)
                await self._checkpoints.check_server()
            await stack.enter_async_context(self._tasks)
            self._tasks.start(self._keep_ticking())
            self._tasks.start(self._keep_tidying())
            if self._checkpoints:
                self._tasks.start(self._checkpoints.keep_saving(self._streams))
            self._exit, self._bound_at = stack.pop_all(), time.monotonic()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit.aclose()

    def add_pod(self, spec: PodSpec) -> None:
        if self._directory.specs.get(spec.id) == spec:
            return
        if spec.id in self._directory.specs:
            self.remove_pod(spec.id)
        self._directory.add(spec)
        # The pod's events may have arrived before it was discovered, under its id or only its IP.
        heard = [
            subscription
            for name in self._directory.names_of(spec)
            for subscription in self._subscriptions.get(name, {}).values()
        ]
        carried = {
            subscription.stream.mirror.cache.rank: (subscription, subscription.stream.hand_over())
            for subscription in heard
            if not spec.events
        }
        for subscription in heard:
            self._close(subscription)
        for rank in sorted({*range(spec.ranks), *carried}):
            if (opened := self._open(spec.id, rank)) and rank in carried:
                self._carry_on(opened, *carried[rank])
        self._forget_routes()

    def remove_pod(self, pod: str) -> None:
        self._directory.remove(pod, time.monotonic())
        for subscription in list(self._subscriptions.get(pod, {}).values()):
            self._close(subscription)
        self._index.remove(pod)
        self._forget_routes()

    def set_models(self, pod: str, models: ServedModels) -> None:
        set_models(self._index, pod, models, self._subscriptions.get(pod, {}).values())

    def set_healthy(self, pod: str, healthy: bool) -> None:
        for subscription in self._subscriptions.get(pod, {}).values():
            subscription.set_engine_up(healthy)

    def suspect(self, pod: str, started_at: float | None = None) -> None:
        """The pod has just failed a health check, or is a new process, which started at `started_at` (Unix time)."""
        for subscription in self._subscriptions.get(pod, {}).values():
            subscription.stream.suspect(time.monotonic(), started_at)
            subscription.follow_up()

    def note_routed(self, pod: str, rank: int, prompt: Prompt) -> None:
        subscription = self._subscriptions.get(pod, {}).get(rank)
        if subscription and (subscription.event_socket or self._ports):
            subscription.stream.note_routed(prompt, time.monotonic())

    def note_outcome(self, pod: str, rank: int, predicted: int, reported: int) -> None:
        if subscription := self._subscriptions.get(pod, {}).get(rank):
            subscription.stream.mirror.note_outcome(predicted, reported)

    def diagnose(self, pod: str, rank: int) -> Diagnosis | None:
        subscription = self._subscriptions.get(pod, {}).get(rank)
        return subscription.stream.mirror.diagnose() if subscription else None

    def ready(self) -> bool:
        """Whether every dialled pod has been reached, and every stream has caught up as far as it can."""
        awaits_pods = self._ports and any(spec.events is None for spec in self._directory.specs.values())
        if awaits_pods and time.monotonic() - self._bound_at < _CONNECT_SECONDS:
            return False
        return not self._loading and all(subscription.caught_up for subscription in self._each_subscription())

    def _each_subscription(self) -> Iterator[Subscription]:
        return (subscription for ranks in self._subscriptions.values() for subscription in ranks.values())

    def _streams(self) -> Iterator[Stream]:
        return (subscription.stream for subscription in self._each_subscription())

    def _forget_routes(self) -> None:
        for port in self._ports:
            port.forget_routes()

    def _subscription_for(self, topic: bytes, rank: int) -> Subscription | None:
        pod = self._directory.pod_of(topic, time.monotonic())
        if isinstance(pod, IgnoreReason):
            self._metrics.refuse(pod)
            log.warning(f"Ignored events with the topic %r: {pod.value}", topic[:200])
            return None
        if spec := self._directory.specs.get(pod):
            rank = spec.local_rank(rank)
        return self._subscriptions.get(pod, {}).get(rank) or self._open(pod, rank)

    def _open(self, pod: str, rank: int) -> Subscription | None:
        if self._publishers >= self._settings.max_publishers:
            self._metrics.refuse(IgnoreReason.PUBLISHER_LIMIT)
            log.warning(f"Ignored the events of %r: {IgnoreReason.PUBLISHER_LIMIT.value}", pod)
            return None
        spec = self._directory.specs.get(pod)
        replay = spec.replay.for_rank(rank) if spec and spec.replay else None
        cache, now = self._index.add(pod, rank), time.monotonic()
        stream = Stream(
            cache, self._metrics.counters, now, has_replay=replay is not None, routed=self._routed, defers=True
        )
        subscription = self._subscriptions.setdefault(pod, {})[rank] = Subscription(stream, self._fetches, replay)
        self._publishers += 1
        if spec and spec.events:
            try:
                subscription.dial(spec.events.for_rank(rank), self._metrics.refuse)
            except zmq.ZMQError as error:
                log.warning("Cannot dial %s for the events of %s: %s", spec.events, stream, error)
        if spec and self._checkpoints:
            self._loading[subscription] = self._tasks.start(self._load_checkpoint(self._checkpoints, subscription))
        subscription.follow_up()
        return subscription

    def _close(self, subscription: Subscription) -> None:
        cache = subscription.stream.mirror.cache
        if loading := self._loading.pop(subscription, None):
            loading.cancel()
        for port in self._ports:
            port.release(subscription)
        subscription.close()
        self._index.remove(cache.pod, cache.rank)
        subscription.stream.mirror.drop()  # A checkpoint under way must not save the empty cache as exact.
        self._publishers -= 1
        del self._subscriptions[cache.pod][cache.rank]
        if not self._subscriptions[cache.pod]:
            del self._subscriptions[cache.pod]

    def _close_subscriptions(self) -> None:
        for subscription in list(self._each_subscription()):
            self._close(subscription)

    def _carry_on(self, subscription: Subscription, old: Subscription, blocks: Snapshot | None) -> None:
        with contextlib.suppress(SnapshotError):
            subscription.stream.take_over(old.stream.topic, blocks, time.monotonic())
        for port in self._ports:
            port.hand_over(old, subscription)
        subscription.follow_up()

    async def _load_checkpoint(self, checkpoints: Checkpoints, subscription: Subscription) -> None:
        await checkpoints.load(subscription.stream)
        del self._loading[subscription]
        subscription.follow_up()

    async def _save_and_close(self, checkpoints: Checkpoints) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVE_SECONDS):
                await checkpoints.save_all(self._streams())
        await checkpoints.close()

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            probe_interval = max(_PROBE_SECONDS, self._publishers / _PROBES_PER_SECOND)
            for count, subscription in enumerate(list(self._each_subscription()), 1):
                subscription.tick(probe_interval)
                if count % _TICKS_PER_TURN == 0:
                    await asyncio.sleep(0)
            self._routed.expire(time.monotonic())
            self._forget_the_unheard(time.monotonic())

    async def _keep_tidying(self) -> None:
        while True:
            more = self._index.tidy()
            await asyncio.sleep(0 if more else _TICK_SECONDS)

    def _forget_the_unheard(self, now: float) -> None:
        """A pod that is known only from its topic is forgotten a while after its connection closes."""
        self._unheard_since = {
            pod: self._unheard_since.get(pod, now)
            for pod in self._subscriptions.keys() - self._directory.specs.keys()
            if all(subscription.connection is None for subscription in self._subscriptions[pod].values())
        }
        for pod, since in self._unheard_since.items():
            if now - since > _FORGET_SECONDS:
                self.remove_pod(pod)
