"""Turns one rank's mirror into the batches, heartbeats and snapshots that a sidecar sends. No I/O."""

import time
from collections.abc import Callable
from typing import Protocol

from warmpod_indexer.scores import PodState
from warmpod_indexer.streams.state.mirror import Mirror
from warmpod_proto.kv import stamps
from warmpod_proto.kv.framing import Message
from warmpod_proto.kv.stamps import SidecarState, Stamp, StampKind

HEARTBEAT_SECONDS = 0.5
_SNAPSHOT_SECONDS = 0.25
"""Every subscriber gets a snapshot that one asks for, so requests this close together share one."""
_TRUST = {PodState.EXACT: SidecarState.EXACT, PodState.RECOVERING: SidecarState.RECOVERING}


class BatchSink(Protocol):
    def publish(self, seq: int, payload: bytes) -> None:
        """Sends a batch, and keeps it for replay."""

    def announce(self, seq: int, payload: bytes) -> None:
        """Sends a message that is not kept."""

    def forget(self) -> None:
        """The kept batches belong to an earlier epoch."""


class Republisher:
    def __init__(self, mirror: Mirror, sink: BatchSink, wall_clock: Callable[[], float] = time.time) -> None:
        self._mirror = mirror
        self._sink = sink
        self._wall_clock = wall_clock
        self._generation = -1
        self._epoch = self._serial = 0
        self._told: tuple[int, int] | None = None
        self._beat_at = self._snapshot_at = -float("inf")
        self._snapshot_wanted = False
        mirror.on_applied = self._forward

    def note_subscriber(self) -> None:
        """A new subscriber should not have to wait for the next heartbeat."""
        self._told = None

    def want_snapshot(self) -> None:
        self._snapshot_wanted = True

    def send_due(self, now: float) -> None:
        """Sends whatever is due. To be called after anything that touches the mirror, and several times a second."""
        if self._snapshot_wanted and now - self._snapshot_at >= _SNAPSHOT_SECONDS:
            self._snapshot_wanted, self._snapshot_at = False, now
            for part in self.snapshot():
                self._sink.announce(self.last_seq, part)
        standing = self._mirror.generation, self._trust()
        if standing != self._told or now - self._beat_at >= HEARTBEAT_SECONDS:
            self._told, self._beat_at = standing, now
            self._sink.announce(self.last_seq, self.heartbeat())

    @property
    def last_seq(self) -> int:
        return max(0, self._mirror.next_seq - 1)

    def heartbeat(self) -> bytes:
        return stamps.notice(self._timestamp(), self._mirror.cache.rank, self._stamp(StampKind.HEARTBEAT))

    def snapshot(self) -> list[bytes]:
        stamp = self._stamp(StampKind.SNAPSHOT)
        data = self._mirror.snapshot(stamp.epoch).encode()
        return list(stamps.snapshot_parts(data, self._timestamp(), self._mirror.cache.rank, stamp))

    def _forward(self, message: Message) -> None:
        stamp = self._stamp(StampKind.BATCH)
        # An unreadable batch is replaced by an empty one, so that subscribers see no gap.
        payload = stamps.stamped(message.payload, stamp) or stamps.notice(self._timestamp(), 0, stamp)
        self._sink.publish(message.seq, payload)

    def _stamp(self, kind: StampKind) -> Stamp:
        if self._generation != self._mirror.generation:
            self._generation = self._mirror.generation
            self._epoch = max(self._epoch + 1, int(self._wall_clock() * 1e9))
            self._sink.forget()
        self._serial += 1
        return Stamp(self._epoch, self._serial, min(self._mirror.next_seq, 2**64 - 1), kind, self._trust())

    def _trust(self) -> SidecarState:
        return _TRUST.get(self._mirror.cache.state, SidecarState.PARTIAL)

    def _timestamp(self) -> float:
        """The last batch's timestamp, so that other consumers take a heartbeat for a duplicate, not for a restart."""
        return self._mirror.last.timestamp if self._mirror.last else 0.0
