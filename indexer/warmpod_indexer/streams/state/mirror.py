"""A publisher's cache, together with where it stands in its stream and how far it can be trusted. No I/O."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

import xxhash

from warmpod_indexer.index import Applied, DumpError, FindPrefix, PodCache, batch_timestamp, is_one_slice
from warmpod_indexer.scores import PodState
from warmpod_indexer.streams.state.diagnosis import Diagnosis
from warmpod_indexer.streams.state.predictions import PredictionCheck
from warmpod_indexer.streams.state.snapshot import BatchId, Snapshot, SnapshotError
from warmpod_indexer.streams.state.work_queue import WorkQueue
from warmpod_proto.kv.framing import Message
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)


class Incident(StrEnum):
    GAP = "gap"
    DUPLICATE = "duplicate"
    RESTART = "restart"
    DISCONNECT = "disconnect"
    OVERFLOW = "overflow"
    DROPPED = "dropped"
    REPLAYED = "replayed"
    SNAPSHOT = "snapshot"
    ADOPTED = "adopted"
    MISPREDICTED = "mispredicted"


_WARNINGS = {
    Incident.GAP: "%s: event batches were missed",
    Incident.RESTART: "%s: its events started afresh",
    Incident.OVERFLOW: "%s: more events arrive than can wait for a replay",
    Incident.DROPPED: "%s: its blocks are dropped, since it may have lost them",
    Incident.MISPREDICTED: "%s: its cached tokens keep differing from the predictions, so it is no longer exact",
}


@dataclass(slots=True)
class StreamCounters:
    batches: int = 0
    incidents: Counter[Incident] = field(default_factory=Counter)


@dataclass(slots=True, eq=False)
class Fetch:
    """A request for missed events. The subscription sends it, and reports the replies and then their end."""

    start: int | None
    """For the replay socket. None asks a sidecar for a snapshot through its event socket."""
    progress: int = 0
    """While this grows, the fetch does not time out."""


class Mirror:
    def __init__(self, cache: PodCache, counters: StreamCounters, *, defers: bool = False) -> None:
        """With `defers`, long work goes to `work`, and the owner must call `step` until that is empty."""
        self.work = WorkQueue()
        self._defers = defers
        self.cache = cache
        self.last: BatchId | None = None
        self.first_seq = 0
        self.first_timestamp = math.nan
        """These two describe the first batch applied since the blocks were last dropped."""
        self.epoch: int | None = None
        self.generation = 0
        """Grows whenever the blocks change other than by the next batch."""
        self.exact = False
        """Whether every batch since the engine's cache was empty has been applied."""
        self.source_exact = True
        self.heard = False
        self.hidden = False
        self.interrupted = False
        """Whether the stream has shown a restart or a disconnect since the pod last reported a new start time."""
        self.find_prefix: FindPrefix | None = None
        self.on_applied: Callable[[Message], None] | None = None
        self._counters = counters
        self._predictions = PredictionCheck()
        self._delivery_faults: set[Diagnosis] = set()
        self._shown_as_it_is = False

    def __str__(self) -> str:
        return f"{self.cache.pod} rank {self.cache.rank}"

    @property
    def next_seq(self) -> int:
        return 0 if self.last is None else self.last.seq + 1

    @property
    def settled(self) -> bool:
        """Whether the blocks are confirmed, and every batch up to `last` is in them."""
        return not self.hidden and not self.work

    @property
    def version(self) -> tuple[int, int]:
        return self.generation, self.next_seq

    def count(self, incident: Incident) -> None:
        self._counters.incidents[incident] += 1
        self.interrupted |= incident in (Incident.RESTART, Incident.DISCONNECT)
        if incident in _WARNINGS:
            log.warning(_WARNINGS[incident], self)

    def apply(self, message: Message) -> None:
        payload, last = message.payload, self.last
        # A replay and the batches that waited for it arrive in bursts, so they are queued like a large batch.
        if deferred := self._defers and (self.hidden or bool(self.work) or not is_one_slice(payload)):
            self.work.add(map(self._note_clear, self.cache.apply_in_slices(payload, self.find_prefix)), len(payload))
            timestamp = batch_timestamp(payload)
        else:
            if not self._shown_as_it_is:
                self.cache.state = self._stream_state()  # The cache infers more from events when it has seen them all.
            timestamp = self._note_clear(self.cache.apply(payload, self.find_prefix)).timestamp
        if timestamp is None:
            timestamp = math.nan if last is None else last.timestamp
        self.last = BatchId(message.seq, xxhash.xxh3_64_intdigest(payload), timestamp)
        self._counters.batches += 1
        if last is None:
            self.first_seq, self.first_timestamp = message.seq, timestamp
        if deferred or not self._shown_as_it_is:
            self.show(self.hidden)
        else:
            self.cache.seq = message.seq
        if self.on_applied:
            self.on_applied(message)

    def step(self) -> None:
        """Does one slice of the queued work."""
        self.cache.state = self._stream_state()
        self.work.step()
        self.show(self.hidden)

    def drop(self) -> None:
        self.work.clear()
        if self.last is not None:
            if self.cache.blocks:
                self.count(Incident.DROPPED)
            self.cache.drop_blocks()
            self._predictions = PredictionCheck()
            self.generation += 1
        self.last = self.epoch = None
        self.exact = False
        self.first_timestamp = math.nan
        self.show(self.hidden)

    def start(self, exact: bool, epoch: int | None = None) -> None:
        """Starts from an empty mirror. `exact` means that the engine's cache is empty too."""
        if (exact, epoch) != (self.exact, self.epoch):
            self.generation += 1
        self.exact, self.epoch, self.heard = exact, epoch, True
        self.show(self.hidden)

    def note_outcome(self, predicted: int, reported: int) -> None:
        engine, before = self.cache.engine, self._predictions.diagnosis
        if engine.unannounced_state:
            return
        if engine.event_delay_steps and predicted:
            reported = min(reported, predicted)  # A chat's next turn can hit the last answer before that is published.
        self._predictions.add(predicted, reported)
        if self._predictions.diagnosis is not before:
            if before is None:
                self.count(Incident.MISPREDICTED)
            self.show(self.hidden)

    def flag(self, fault: Diagnosis, present: bool) -> None:
        """Notes a fault in how events are delivered. While one is present, the publisher is not exact."""
        if present != (fault in self._delivery_faults):
            self._delivery_faults ^= {fault}
            self.show(self.hidden)

    def show(self, hidden: bool) -> None:
        """Brings the cache's `state` and `seq` up to date. Hidden blocks are kept, and score nothing."""
        self.hidden = hidden
        state = self._stream_state()
        if not self.settled:
            shown = PodState.RECOVERING
        elif not self.heard:
            shown = PodState.ESTIMATED
        elif self._delivery_faults or self._predictions.diagnosis or not self.source_exact:
            shown = PodState.PARTIAL
        else:
            shown = state
        if self.settled and (self.last or self.exact):
            self.cache.seq = self.last.seq if self.last else None
        self.cache.state, self._shown_as_it_is = shown, shown is state

    def diagnose(self) -> Diagnosis | None:
        """Why the state is not `exact`."""
        state = self.cache.state
        if state is PodState.EXACT:
            return None
        if self._delivery_faults:
            return next(fault for fault in Diagnosis if fault in self._delivery_faults)
        if state is PodState.RECOVERING:
            return Diagnosis.CATCHING_UP
        if state is PodState.ESTIMATED:
            if self.heard:
                return Diagnosis.UNANNOUNCED_STATE
            return Diagnosis.NO_EVENTS if self.cache.engine.can_publish else Diagnosis.CANNOT_PUBLISH
        if not self.source_exact:
            return Diagnosis.SIDECAR_NOT_EXACT
        if not self.exact:
            return Diagnosis.EVENTS_MISSED if self.last or self.cache.seq is not None else Diagnosis.NO_BATCH_YET
        if not self.cache.layout.understood:
            return Diagnosis.UNKNOWN_LAYOUT
        return self._predictions.diagnosis or Diagnosis.EVENTS_UNUSABLE

    def snapshot(self, epoch: int | None = None) -> Snapshot:
        return Snapshot(self.last, epoch or self.epoch, self.exact and self.source_exact, memoryview(self.cache.dump()))

    def load(self, snapshot: Snapshot) -> None:
        """Raises `SnapshotError`, and changes nothing, if the blocks cannot be used."""
        try:
            loading = self.cache.start_loading(snapshot.blocks)
        except DumpError as error:
            raise SnapshotError(str(error)) from None
        self.work.clear()
        self.work.add(loading, len(snapshot.blocks))
        while self.work and not self._defers:
            self.work.step()
        self.last, self.epoch, self.exact, self.heard = snapshot.last, snapshot.epoch, snapshot.exact, True
        self.first_seq, self.first_timestamp = 1, math.nan  # Only a replay from batch 0 can add to a snapshot.
        self.generation += 1
        self.show(hidden=True)

    def _note_clear(self, applied: Applied) -> Applied:
        if applied.cleared:
            self.exact, self._predictions, self._shown_as_it_is = True, PredictionCheck(), False
        return applied

    def _stream_state(self) -> PodState:
        return PodState.EXACT if self.exact else PodState.PARTIAL
