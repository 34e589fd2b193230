"""Joins one publisher's stream to its sockets, and carries out the fetches that it asks for."""

import asyncio
import time
from collections.abc import Callable, Iterable

import zmq

from warmpod_indexer.index import Index
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.streams.sockets.event_socket import EventSocket
from warmpod_indexer.streams.sockets.poller import Pause, Poller, SocketReader, content
from warmpod_indexer.streams.state.diagnosis import Diagnosis
from warmpod_indexer.streams.state.lag import LagMeter
from warmpod_indexer.streams.state.mirror import Fetch
from warmpod_indexer.streams.state.stream import Stream
from warmpod_indexer.streams.state.topics import IgnoreReason
from warmpod_proto.kv import framing
from warmpod_proto.kv.framing import FramingError, Message
from warmpod_proto.runtime.addresses import Endpoint
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)

_CHECK_SECONDS, _SILENT_CHECKS = 0.5, 3
_FETCHES_AT_ONCE = 256
_REPLY_FRAMES = 4
_CONNECT_SECONDS = 10.0
"""How long after an engine is up its event socket may take. Loading a model can take any time before that."""


class FetchLimiter:
    """Bounds the fetches under way, and with them sockets and memory."""

    def __init__(self, poller: Poller) -> None:
        self.poller = poller
        self._running: set[Subscription] = set()
        self._waiting: dict[Subscription, None] = {}

    def enter(self, subscription: "Subscription") -> None:
        if len(self._running) < _FETCHES_AT_ONCE:
            self._running.add(subscription)
            subscription.begin_fetch()
        else:
            self._waiting[subscription] = None

    def leave(self, subscription: "Subscription") -> None:
        self._waiting.pop(subscription, None)
        self._running.discard(subscription)
        if self._waiting and len(self._running) < _FETCHES_AT_ONCE:
            following = next(iter(self._waiting))
            del self._waiting[following]
            self.enter(following)


class Subscription:
    def __init__(
        self,
        stream: Stream,
        fetches: FetchLimiter,
        replay: Endpoint | None,
        on_change: Callable[[], None] | None = None,
    ) -> None:
        """`on_change` is called after every call of the stream."""
        self.stream = stream
        self.event_socket: EventSocket | None = None
        self.connection: int | None = None
        self._dialled: Endpoint | None = None
        self._connected = self._closed = self._engine_up = self._queued = False
        self._lag = LagMeter()
        self._connect_by: float | None = None
        self._fetches = fetches
        self._replay = replay
        self._on_change = on_change
        self._fetch: Fetch | None = None
        self._replies: SocketReader | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def caught_up(self) -> bool:
        return self._reachable and self.stream.mirror.settled

    @property
    def _reachable(self) -> bool:
        return self._connected or not self._dialled

    def dial(self, events: Endpoint, refuse: Callable[[IgnoreReason], None]) -> None:
        self.event_socket, self._dialled = EventSocket(self._fetches.poller, events, self, refuse, binds=False), events
        self._set_connected(False)

    def set_engine_up(self, up: bool) -> None:
        """Whether the engine answers over HTTP. Each time that it comes up, a wrong event port is reported once."""
        if up != self._engine_up:
            self._engine_up = up
            self._connect_by = time.monotonic() + _CONNECT_SECONDS if up and not self._reachable else None

    def close(self) -> None:
        self._closed = True
        self._end_fetch()
        if self.event_socket and self._dialled:
            self.event_socket.close()

    def tick(self, probe_interval: float) -> None:
        if not self._closed:
            self.stream.tick(time.monotonic(), probe_interval)
            self._measure_lag()
            self.follow_up()
            if self._connect_by is not None and time.monotonic() > self._connect_by:
                self._connect_by = None
                log.warning(
                    "%s is up, but its events at %s cannot be reached. Check the port (events= in --pod, "
                    "--pod-events-port, or a sidecar's --engine-events), or run warmpod doctor",
                    self.stream,
                    self._dialled,
                )

    def on_message(self, message: Message, connection: int) -> Pause | None:
        stream = self.stream
        if connection != self.connection:
            if self.connection is not None:
                stream.disconnected(time.monotonic())
            self.connection = connection
        stream.receive(message, time.monotonic())
        if stream.fetch is not self._fetch or self._on_change or stream.mirror.work:
            self.follow_up()
            return stream.mirror.work.is_full
        return None

    def on_connect(self) -> None:
        self._connect_by = None
        self._set_connected(True)
        self.stream.connected(time.monotonic())
        self.follow_up()

    def on_disconnect(self, connection: int) -> None:
        log.warning("Lost the events of %s: it stopped, or sent a frame above --max-event-bytes", self.stream)
        self.connection = None
        self.stream.disconnected(time.monotonic())
        self._set_connected(False)
        self.follow_up()

    def follow_up(self) -> None:
        """Starts the fetch and the work that the stream asks for. Call it after every call of the stream."""
        if self.stream.fetch is not self._fetch:
            self._end_fetch()
            self._fetch = self.stream.fetch
            if self._fetch is not None:
                self._fetches.enter(self)
        if self.stream.mirror.work and not self._queued:
            self._queued = True
            self._fetches.poller.queue(self)
        if self._on_change:
            self._on_change()

    def take_turn(self, deadline: float) -> None:
        mirror, self._queued = self.stream.mirror, False
        try:
            while mirror.work and time.monotonic() < deadline:
                mirror.step()
        finally:
            if not self._closed:
                self.follow_up()

    def _set_connected(self, connected: bool) -> None:
        self._connected = connected
        self.stream.mirror.flag(Diagnosis.EVENTS_UNREACHABLE, not self._reachable)

    def _measure_lag(self) -> None:
        mirror, backlogged = self.stream.mirror, bool(self.event_socket and self.event_socket.backlogged)
        lags = mirror.last is not None and self._lag.lags(mirror.last.timestamp, time.monotonic(), backlogged)
        mirror.flag(Diagnosis.LAGGING, lags)

    def _end_fetch(self) -> None:
        if self._replies:
            self._replies.close()
        if self._timer:
            self._timer.cancel()
        self._fetch = self._replies = self._timer = None
        self._fetches.leave(self)

    def begin_fetch(self) -> None:
        assert self._fetch is not None
        self._watch(self._fetch)
        if self._fetch.start is None:
            if self.event_socket:
                self.event_socket.ask_for_snapshot(self.stream.topic)
            return
        try:
            self._ask_replay(self._fetch, self._fetch.start)
        except zmq.ZMQError as error:
            log.warning("Cannot ask %s for a replay: %s", self._replay, error)

    def _ask_replay(self, fetch: Fetch, start: int) -> None:
        # A socket of its own keeps late replies to an earlier request out.
        assert self._replay is not None
        poller = self._fetches.poller
        socket = poller.open(zmq.DEALER, self._replay.address.host, binds=False)
        self._replies = SocketReader(poller, socket, lambda: self._read_reply(fetch, socket))
        socket.connect(str(self._replay))
        socket.send_multipart(framing.replay_request(start), zmq.NOBLOCK)

    def _read_reply(self, fetch: Fetch, socket: zmq.Socket[bytes]) -> Pause:
        frames = [content(socket.recv(zmq.NOBLOCK, copy=False))]
        while socket.rcvmore and len(frames) <= _REPLY_FRAMES:  # One too many ends the fetch, and the rest is not read.
            frames.append(content(socket.recv(zmq.NOBLOCK, copy=False)))
        fetch.progress += 1
        try:
            message = framing.parse_replay(frames)
        except FramingError as error:
            log.warning("The replay of %s cannot be read: %s", self.stream, error)
            self.stream.on_end(time.monotonic(), complete=False)
        else:
            if message is None:
                self.stream.on_end(time.monotonic(), complete=True)
            else:
                self.stream.on_reply(message, time.monotonic())
        self.follow_up()
        return self.stream.mirror.work.is_full

    def _watch(self, fetch: Fetch, silent_checks: int = 0) -> None:
        """Counts checks, not seconds, so that a pause of this process does not pass for the engine's silence."""
        loop = self._fetches.poller.loop
        self._timer = loop.call_later(_CHECK_SECONDS, self._check, fetch, fetch.progress, silent_checks)

    def _check(self, fetch: Fetch, progress: int, silent_checks: int) -> None:
        silent_checks = 0 if fetch.progress > progress or self.stream.mirror.work.is_full() else silent_checks + 1
        if silent_checks < _SILENT_CHECKS:
            self._watch(fetch, silent_checks)
            return
        if fetch.start is not None and self._reachable:  # A pod that is down was logged already.
            log.warning("%s gets no answer from its replay socket, %s", self.stream, self._replay)
        self.stream.on_end(time.monotonic(), complete=False)
        self.follow_up()


def set_models(index: Index, pod: str, models: ServedModels, subscriptions: Iterable[Subscription]) -> None:
    """A cache drops its blocks when its base model changes, so the new engine's blocks are fetched again."""
    holding = [subscription for subscription in subscriptions if subscription.stream.mirror.cache.blocks]
    index.set_models(pod, models)
    for cache in index.caches(pod):
        cache.model = None  # The pod's /v1/models overrides the model in its topic.
    for subscription in holding:
        if not subscription.stream.mirror.cache.blocks:
            subscription.stream.start_over(time.monotonic())
            subscription.follow_up()
