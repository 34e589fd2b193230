"""A publisher's cache, together with where it stands in its stream and how far it can be trusted. No I/O."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

import xxhash

from warmpod_indexer.index import DumpError, FindPrefix, PodCache
from warmpod_indexer.scores import PodState
from warmpod_indexer.streams.state.snapshot import BatchId, Snapshot, SnapshotError
from warmpod_proto.kv.framing import Message
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)

_MISSES_TO_LOSE_EXACT = 3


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
    Incident.MISPREDICTED: "%s: it keeps reporting fewer cached tokens than predicted, so it is no longer exact",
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
    def __init__(self, cache: PodCache, counters: StreamCounters) -> None:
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
        self._misses, self._mispredicts = 0, False
        self._shown_as_it_is = False

    def __str__(self) -> str:
        return f"{self.cache.pod} rank {self.cache.rank}"

    @property
    def next_seq(self) -> int:
        return 0 if self.last is None else self.last.seq + 1

    @property
    def version(self) -> tuple[int, int]:
        return self.generation, self.next_seq

    def count(self, incident: Incident) -> None:
        self._counters.incidents[incident] += 1
        self.interrupted |= incident in (Incident.RESTART, Incident.DISCONNECT)
        if incident in _WARNINGS:
            log.warning(_WARNINGS[incident], self)

    def apply(self, message: Message) -> None:
        cache, last = self.cache, self.last
        if not self._shown_as_it_is:
            cache.state = self._stream_state()  # The cache infers more from events when it has seen them all.
        applied = cache.apply(message.payload, self.find_prefix)
        timestamp = applied.timestamp
        if timestamp is None:
            timestamp = math.nan if last is None else last.timestamp
        self.last = BatchId(message.seq, xxhash.xxh3_64_intdigest(message.payload), timestamp)
        self._counters.batches += 1
        if last is None:
            self.first_seq, self.first_timestamp = message.seq, timestamp
        if applied.cleared:
            self.exact, self._misses, self._mispredicts = True, 0, False
        if applied.cleared or not self._shown_as_it_is:
            self.show(self.hidden)
        else:
            cache.seq = message.seq
        if self.on_applied:
            self.on_applied(message)

    def drop(self) -> None:
        if self.last is not None:
            if self.cache.blocks:
                self.count(Incident.DROPPED)
            self.cache.drop_blocks()
            self._misses, self._mispredicts = 0, False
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

    def note_prediction(self, missed: bool) -> None:
        """Misses count up and hits count down, so that a stray eviction changes nothing."""
        self._misses = min(self._misses + 1, _MISSES_TO_LOSE_EXACT) if missed else max(self._misses - 1, 0)
        if self._misses == (0 if self._mispredicts else _MISSES_TO_LOSE_EXACT):
            self._mispredicts = not self._mispredicts
            if self._mispredicts:
                self.count(Incident.MISPREDICTED)
            self.show(self.hidden)

    def show(self, hidden: bool) -> None:
        """Brings the cache's `state` and `seq` up to date. Hidden blocks are kept, and score nothing."""
        self.hidden = hidden
        state = self._stream_state()
        if hidden:
            shown = PodState.RECOVERING
        elif not self.heard:
            shown = PodState.ESTIMATED
        else:
            shown = state if self.source_exact and not self._mispredicts else PodState.PARTIAL
        if not hidden and (self.last or self.exact):
            self.cache.seq = self.last.seq if self.last else None
        self.cache.state, self._shown_as_it_is = shown, shown is state and not hidden

    def snapshot(self, epoch: int | None = None) -> Snapshot:
        return Snapshot(self.last, epoch or self.epoch, self.exact and self.source_exact, self.cache.dump())

    def load(self, snapshot: Snapshot) -> None:
        """Raises `SnapshotError`, and changes nothing, if the blocks cannot be used."""
        try:
            self.cache.load(snapshot.blocks)
        except DumpError as error:
            raise SnapshotError(str(error)) from None
        self.last, self.epoch, self.exact, self.heard = snapshot.last, snapshot.epoch, snapshot.exact, True
        self.first_seq, self.first_timestamp = 1, math.nan  # Only a replay from batch 0 can add to a snapshot.
        self.generation += 1
        self.show(hidden=True)

    def _stream_state(self) -> PodState:
        return PodState.EXACT if self.exact else PodState.PARTIAL
