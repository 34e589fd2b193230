"""Follows a sidecar's stream. No I/O.

Every message tells where the sidecar's mirror stands: its epoch and its next sequence number. The blocks are shown
while they stand at the same place, and hidden otherwise. A gap within an epoch is filled from replay; anything else
takes a snapshot.
"""

from warmpod_indexer.streams.state.backlog import Backlog
from warmpod_indexer.streams.state.engine_follower import HIDE_SECONDS
from warmpod_indexer.streams.state.mirror import Fetch, Incident, Mirror
from warmpod_indexer.streams.state.snapshot import Snapshot, SnapshotError
from warmpod_proto.kv.framing import Message
from warmpod_proto.kv.stamps import SNAPSHOT_START, SidecarState, Stamp, StampKind, read_snapshot_part
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)

SILENCE_SECONDS = 3.0
_MAX_SNAPSHOT_BYTES = 256 << 20
"""11 million blocks, at 24 bytes each."""
_TRIES = 4
_RETRY_SECONDS = 5.0


class SidecarFollower:
    def __init__(self, mirror: Mirror, has_replay: bool, now: float) -> None:
        self.fetch: Fetch | None = None
        self._mirror = mirror
        self._has_replay = has_replay
        self._backlog = Backlog()
        self._newest: Stamp | None = None
        self._doubted = True
        self._heard_at = self._ended_at = now
        self._failures = 0
        self._without_snapshot = False
        """No snapshot could be had, so batches are applied to an empty mirror meanwhile."""
        self._assembled = bytearray()
        self._assembling = -1
        mirror.heard = True
        mirror.show(hidden=True)

    def receive(self, message: Message, stamp: Stamp, now: float) -> None:
        mirror, newest = self._mirror, self._newest
        if newest is not None and stamp.epoch < newest.epoch:
            mirror.count(Incident.DUPLICATE)
            return
        if newest is None or stamp.epoch > newest.epoch:
            self._enter_epoch(stamp)
        if newest is None or stamp > newest:
            self._newest, self._doubted, self._heard_at = stamp, False, now
        if stamp.kind == StampKind.BATCH:
            self._take_batch(message, stamp)
        elif stamp.kind == StampKind.SNAPSHOT and self._needs_blocks():
            self._take_part(message, stamp)
        self._advance(now)

    def suspect(self, now: float) -> None:
        """The next message proves the epoch, or shows another."""
        self._doubted = True
        self._mirror.show(hidden=True)

    def disconnected(self, now: float) -> None:
        self.suspect(now)
        self._newest = self.fetch = None  # The next sidecar may have another clock.

    def tick(self, now: float, probe_interval: float) -> None:
        silence = now - self._heard_at
        if silence > HIDE_SECONDS:
            self._mirror.drop()
            self._mirror.show(hidden=False)
        elif silence > SILENCE_SECONDS:
            self.suspect(now)

    def on_end(self, now: float, complete: bool) -> None:
        self.fetch, self._ended_at = None, now
        self._failures += 1
        self._advance(now)

    def _enter_epoch(self, stamp: Stamp) -> None:
        self._backlog.take_all()
        self._failures, self.fetch = 0, None
        if stamp.epoch == self._mirror.epoch:
            return
        if self._mirror.epoch is not None:
            self._mirror.count(Incident.RESTART)
        self._mirror.show(hidden=True)
        self._mirror.drop()
        self._without_snapshot = False
        if stamp.next_seq == (1 if stamp.kind == StampKind.BATCH else 0):  # Nothing has been missed.
            self._mirror.start(exact=True, epoch=stamp.epoch)

    def _take_batch(self, message: Message, stamp: Stamp) -> None:
        mirror = self._mirror
        if mirror.epoch != stamp.epoch or message.seq > mirror.next_seq:
            if self._backlog.add(message):
                mirror.count(Incident.OVERFLOW)
        elif message.seq == mirror.next_seq:
            mirror.apply(message)
        else:
            mirror.count(Incident.DUPLICATE)

    def _take_part(self, message: Message, stamp: Stamp) -> None:
        part = read_snapshot_part(message.payload)
        if part is None or part.total > _MAX_SNAPSHOT_BYTES:
            return
        if part.offset == 0:
            self._assembled, self._assembling = bytearray(), stamp.serial
        if (stamp.serial, part.offset) != (self._assembling, len(self._assembled)):
            return
        self._assembled += part.data
        if self.fetch is not None:
            self.fetch.progress += 1
        if len(self._assembled) >= part.total:
            data, self._assembled = self._assembled, bytearray()
            try:
                self._mirror.load(Snapshot.decode(data))
            except SnapshotError as error:
                log.warning("The snapshot of %s is not used: %s", self._mirror, error)
                return
            self._mirror.count(Incident.SNAPSHOT)
            self._without_snapshot, self._failures, self.fetch = False, 0, None

    def _behind(self) -> bool:
        newest = self._newest
        return newest is None or self._mirror.epoch != newest.epoch or self._mirror.next_seq < newest.next_seq

    def _needs_blocks(self) -> bool:
        return self._without_snapshot or self._behind()

    def _advance(self, now: float) -> None:
        mirror, newest = self._mirror, self._newest
        if newest is None:
            return
        while mirror.epoch == newest.epoch and (message := self._backlog.pop(mirror.next_seq)):
            mirror.apply(message)
        if self._failures >= _TRIES and self._behind():
            self._go_on_without_snapshot(newest)
        if not self._needs_blocks():
            self._backlog.take_all()
            self._failures, self.fetch = 0, None
        elif self.fetch is None and newest.trust != SidecarState.RECOVERING and not self._doubted:
            self._ask(newest, now)
        unproven = self._doubted or newest.trust == SidecarState.RECOVERING
        mirror.source_exact = newest.trust == SidecarState.EXACT
        mirror.show(hidden=unproven or self._behind())

    def _go_on_without_snapshot(self, newest: Stamp) -> None:
        """Goes on from the unbroken run of waiting batches that ends with the newest, if there is one."""
        run: list[Message] = []
        while message := self._backlog.pop(newest.next_seq - 1 - len(run)):
            run.append(message)
        self._backlog.take_all()
        self._mirror.drop()
        if run:
            self._mirror.start(exact=False, epoch=newest.epoch)
        for message in reversed(run):
            self._mirror.apply(message)
        self._without_snapshot = True

    def _ask(self, newest: Stamp, now: float) -> None:
        if self._failures >= _TRIES and now - self._ended_at < _RETRY_SECONDS:
            return
        same_epoch = self._mirror.epoch == newest.epoch
        if same_epoch and self._failures == 0:
            self._mirror.count(Incident.GAP)
            if self._has_replay:
                self.fetch = Fetch(self._mirror.next_seq)
                return
        # The replay address may be wrong, or the engine's own, so the two ways take turns.
        through_replay = self._has_replay and (self._failures - same_epoch) % 2 == 0
        self.fetch = Fetch(SNAPSHOT_START if through_replay else None)
