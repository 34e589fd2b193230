"""The sockets of one data-parallel rank: the engine's on one side, the indexers' on the other."""

import time
from collections.abc import Callable
from typing import Any

import zmq

from warmpod_indexer.streams.sockets import Curve
from warmpod_indexer.streams.sockets.subscription import FetchLimiter, Subscription
from warmpod_indexer.streams.state.stream import Stream
from warmpod_indexer.streams.state.topics import IgnoreReason
from warmpod_proto.kv import framing, stamps
from warmpod_proto.kv.framing import Message
from warmpod_proto.kv.publisher import Publisher, PublisherSettings
from warmpod_worker.sidecar.republisher import Republisher
from warmpod_worker.sidecar.settings import SidecarSettings

# A subscriber that is further behind than this catches up faster from a snapshot.
_KEPT_BYTES = 4 << 20
_KEPT_BATCHES = 2000
_QUEUED_PER_SUBSCRIBER = 512
_SUBSCRIPTION = b"\x01"


class SidecarRank:
    def __init__(self, settings: SidecarSettings, stream: Stream, fetches: FetchLimiter, curve: Curve | None) -> None:
        self.number = stream.mirror.cache.rank
        self._settings = settings
        self._curve = curve
        self.publisher = Publisher(
            PublisherSettings(
                events=settings.events,
                events_to=settings.events_to,
                replay=settings.replay,
                replay_batches=_KEPT_BATCHES,
            ),
            framing.make_topic(stream.mirror.cache.pod, ""),
            rank=self.number,
            kept_bytes=_KEPT_BYTES,
            configure=self._configure,
            on_request=self._answer,
            on_upstream=self._on_upstream,
        )
        self._republisher = Republisher(stream.mirror, self)
        replay = settings.engine_replay and settings.engine_replay.for_rank(self.number)
        self.subscription = Subscription(stream, fetches, replay, self._send_due)
        self._model: str | None = None

    def start(self, refuse: Callable[[IgnoreReason], None]) -> None:
        self.subscription.dial(self._settings.engine_events.for_rank(self.number), refuse)
        self.subscription.follow_up()

    def publish(self, seq: int, payload: bytes) -> None:
        if self._can_be_placed():
            self.publisher.publish(payload, seq)

    def announce(self, seq: int, payload: bytes) -> None:
        if self._can_be_placed():
            self.publisher.send(framing.live_frames(Message(self.publisher.topic, seq, payload)))

    def forget(self) -> None:
        self.publisher.restart_at(0)

    def _can_be_placed(self) -> bool:
        """A central indexer needs the model in the topic. It catches up by a snapshot once that is known."""
        cache = self.subscription.stream.mirror.cache
        model = next(iter(cache.names.base_names), None)
        if model != self._model:
            self._model, self.publisher.topic = model, framing.make_topic(cache.pod, model or "")
        return model is not None or self._settings.events is not None

    def _send_due(self) -> None:
        self._republisher.send_due(time.monotonic())

    def _configure(self, socket: zmq.Socket[Any], binds: bool) -> None:
        if socket.type != zmq.ROUTER:
            socket.sndhwm = _QUEUED_PER_SUBSCRIBER  # A stalled indexer must not cost the pod its memory.
        if self._curve:
            self._curve.protect(socket, binds)

    def _on_upstream(self, message: bytes) -> None:
        if stamps.requests_snapshot(message, self.publisher.topic):
            self._republisher.want_snapshot()
        elif message.startswith(_SUBSCRIPTION):
            self._republisher.note_subscriber()
        self._send_due()

    async def _answer(self, request: list[bytes]) -> list[list[bytes]]:
        identity, start = framing.parse_replay_request(request)
        topic, republisher = self.publisher.topic, self._republisher
        if start == stamps.SNAPSHOT_START:
            messages = [Message(topic, republisher.last_seq, part) for part in republisher.snapshot()]
        else:
            messages = self.publisher.kept(start)
        # The heartbeat tells an empty replay from that of an engine that has published nothing.
        messages.append(Message(topic, republisher.last_seq, republisher.heartbeat()))
        return [*(framing.replay_frames(identity, message) for message in messages), framing.replay_end(identity)]
