"""Follows an engine's own event stream. No I/O.

Sequence numbers alone prove nothing, since a restarted engine counts from 0 again. So:

- A batch that follows the last one is applied. One at or below it is a duplicate, or a restart if it is newer.
- After a gap or a doubt, the blocks are hidden and replay is asked for everything from the last applied batch on.
  They are kept only if that very batch comes back first.
- What cannot be proven or filled is dropped. Any unbroken run of batches up to the newest is a true lower bound.
- A quiet engine is asked for the same replay now and then, which finds a lost last batch and a silent restart.
"""

import math
from enum import Enum, auto

from warmpod_indexer.streams.state.backlog import Backlog
from warmpod_indexer.streams.state.mirror import Fetch, Incident, Mirror
from warmpod_indexer.streams.state.snapshot import BatchId, timestamp_of
from warmpod_proto.kv.framing import Message

HIDE_SECONDS = 30.0
"""How long hidden blocks wait for an engine that says nothing at all, and so may only be paused."""
_QUIET_SECONDS = 1.0
_TRIES = 2
_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 5.0, 600.0
_STRAGGLER_SECONDS = 5.0


class _FetchPurpose(Enum):
    CATCH_UP = auto()
    """The blocks are hidden, and live batches wait."""
    PROBE = auto()
    """Nothing is known to be wrong. A live batch ends it."""
    REBUILD = auto()
    """The mirror is partial. If replay reaches further back than it does, start again from there."""


class EngineFollower:
    def __init__(self, mirror: Mirror, has_replay: bool, now: float) -> None:
        self.fetch: Fetch | None = None
        self._mirror = mirror
        self._has_replay = has_replay
        self._purpose: _FetchPurpose | None = None
        self._backlog = Backlog()
        self._replies = 0
        self._progressed = False
        self._failures = 0
        self._doubted = False
        self._heard_live = False
        """Whether a batch has arrived on this connection."""
        self._from_start = False
        self._log_works = False
        """Whether replay has ever returned a batch."""
        self._log_searched = -1
        """The mirror's generation when replay was last found to reach no further back."""
        self._rebuild_at, self._rebuild_pause = now, _BACKOFF_SECONDS
        self._hidden_at = self._asked_at = self._heard_at = self._backoff_until = now
        self._newest: BatchId | None = None
        """The newest batch that was dropped or held. While the mirror is empty, it tells late batches from new ones."""
        self._dropped_at = now
        if has_replay:
            self.suspect(now)

    @property
    def probe_found_batches(self) -> bool:
        return self._purpose is _FetchPurpose.PROBE and self._progressed

    def receive(self, message: Message, now: float) -> None:
        self._heard_at, self._heard_live = now, True
        if self._purpose is _FetchPurpose.PROBE:
            self._purpose = self.fetch = None
        elif self._purpose is _FetchPurpose.CATCH_UP and message.seq == 0 and self._mirror.last is None:
            self._hold(message)
            if not self._is_straggler(BatchId.of(message), now):  # The very first batch leaves nothing to catch up on.
                self._settle(now, may_fetch=True)
            return
        if self._purpose is not None:
            self._hold(message)
        if self._purpose is not _FetchPurpose.CATCH_UP:
            self._take(message, now, self._has_replay)

    def suspect(self, now: float) -> None:
        """The engine may have restarted."""
        self._backlog.take_all()
        if self._has_replay:
            self._doubted = True
            self._catch_up(now)
        else:
            self._drop(now)

    def connected(self, now: float) -> None:
        """An engine that has just come up may have published before it was heard."""
        self._backoff_until, self._asked_at = now, -math.inf

    def disconnected(self, now: float) -> None:
        self.suspect(now)
        # Nothing old can arrive on a new connection, and the next engine may have another clock.
        self._newest, self._heard_live = None, False

    def tick(self, now: float, probe_interval: float) -> None:
        if not self._has_replay or self._purpose is not None or now < self._backoff_until:
            return
        if now - self._asked_at < probe_interval:
            return
        mirror = self._mirror
        if not mirror.exact and now >= self._rebuild_at and self._log_searched != mirror.generation:
            self._ask(_FetchPurpose.REBUILD, now)
        elif now - self._heard_at >= _QUIET_SECONDS:
            self._ask(_FetchPurpose.PROBE, now)

    def on_reply(self, message: Message, now: float) -> None:
        mirror = self._mirror
        self._replies, self._log_works = self._replies + 1, True
        if self._purpose is _FetchPurpose.REBUILD and not self._start_rebuild(message, now):
            return
        last = mirror.last
        if last is None:
            mirror.start(exact=message.seq == 0)
        elif self._replies == 1 and last.same_batch(BatchId.of(message)):
            self._doubted = False
            return
        elif self._replies == 1 and (self._doubted or message.seq != last.seq + 1):
            self._start_over(now, Incident.RESTART if message.seq <= last.seq else Incident.GAP)
            return
        elif message.seq != last.seq + 1:
            self.on_end(now, complete=False)  # Older engines lose replies to a slow reader.
            return
        self._doubted, self._progressed = False, True
        mirror.count(Incident.REPLAYED)
        mirror.apply(message)

    def on_end(self, now: float, complete: bool) -> None:
        """`complete` is false if the replies stopped before their end marker."""
        mirror = self._mirror
        self._failures = 0 if self._progressed else self._failures + 1
        if complete and not self._replies and mirror.last is not None:
            self._start_over(now, Incident.RESTART)
        elif complete and not self._replies and self._log_works and self._backlog.take_all():
            self._catch_up(now)  # What was waiting is from before a restart, or will be in the next answer.
        elif complete:
            if not self._replies:  # The engine has published nothing yet, unless its log keeps nothing.
                mirror.start(exact=self._log_works or not self._heard_live)
            elif self._from_start:
                self._log_searched, self._rebuild_at, self._rebuild_pause = mirror.generation, now, _BACKOFF_SECONDS
            self._doubted = False
            self._settle(now, may_fetch=self._failures < _TRIES)
        elif self._purpose is not _FetchPurpose.CATCH_UP and not self._replies:
            self._end_fetch()
            self._backoff_until = now + _BACKOFF_SECONDS
        elif self._failures < _TRIES or self._may_be_paused(now):
            self._catch_up(now)
        else:
            self._drop(now)
            self._backoff_until = now + _BACKOFF_SECONDS
            self._settle(now, may_fetch=False)

    def _take(self, message: Message, now: float, may_fetch: bool) -> None:
        mirror = self._mirror
        last = mirror.last
        if last is not None and message.seq == last.seq + 1:
            mirror.apply(message)
            return
        batch_id = BatchId.of(message)
        if last is None:
            if self._is_straggler(batch_id, now):
                mirror.count(Incident.DUPLICATE)
                return
        elif message.seq > last.seq:
            mirror.count(Incident.GAP)
            if batch_id.timestamp < last.timestamp:  # From before a restart, or the engine's clock was set back.
                self.suspect(now)
                return
        elif _is_restart(batch_id, last):
            mirror.count(Incident.RESTART)
            self._drop(now)
        else:
            mirror.count(Incident.DUPLICATE)
            return
        if may_fetch and message.seq > 0:
            self._hold(message)
            self._catch_up(now)
            return
        if self._has_replay and message.seq > 0:
            self._backoff_until = now + _BACKOFF_SECONDS
        self._drop(now)
        mirror.start(exact=message.seq == 0)
        mirror.apply(message)

    def _hold(self, message: Message) -> None:
        self._note(BatchId.of(message))
        if self._backlog.add(message):
            self._mirror.count(Incident.OVERFLOW)

    def _drop(self, now: float) -> None:
        if self._mirror.last is not None and self._heard_live:
            self._note(self._mirror.last)
        self._dropped_at = now
        self._mirror.drop()

    def _note(self, batch_id: BatchId) -> None:
        if self._newest is None or not batch_id.timestamp < self._newest.timestamp:
            self._newest = batch_id

    def _is_straggler(self, batch_id: BatchId, now: float) -> bool:
        """An older batch with a higher number predates a restart. If such keep coming, the clock was set back."""
        newest = self._newest
        if newest is None or not batch_id.timestamp < newest.timestamp:
            return False
        return batch_id.seq <= newest.seq or now - self._dropped_at < _STRAGGLER_SECONDS

    def _ask(self, purpose: _FetchPurpose, now: float) -> None:
        last = self._mirror.last
        self.fetch = Fetch(0 if last is None or purpose is _FetchPurpose.REBUILD else last.seq)
        self._purpose, self._replies, self._progressed, self._asked_at = purpose, 0, False, now
        self._from_start = last is None or purpose is _FetchPurpose.REBUILD

    def _catch_up(self, now: float) -> None:
        self._hide(now)
        self._ask(_FetchPurpose.CATCH_UP, now)

    def _hide(self, now: float) -> None:
        if not self._mirror.hidden:
            self._hidden_at, self._failures = now, 0
            self._mirror.show(hidden=True)

    def _start_over(self, now: float, cause: Incident) -> None:
        self._mirror.count(cause)
        self._hide(now)
        self._drop(now)
        self._catch_up(now)

    def _start_rebuild(self, first: Message, now: float) -> bool:
        last = self._mirror.last
        if (
            last is not None
            and first.seq >= self._mirror.first_seq
            and not timestamp_of(first.payload) > last.timestamp
        ):
            self._log_searched = self._mirror.generation
            self._end_fetch()
            return False
        # A rebuild that fails halfway loses the known blocks, so rebuilds back off exponentially.
        self._rebuild_at = now + self._rebuild_pause
        self._rebuild_pause = min(2 * self._rebuild_pause, _LONGEST_BACKOFF_SECONDS)
        self._purpose = _FetchPurpose.CATCH_UP
        self._hide(now)
        self._drop(now)
        return True

    def _may_be_paused(self, now: float) -> bool:
        return self._mirror.last is not None and not self._backlog and now - self._hidden_at < HIDE_SECONDS

    def _end_fetch(self) -> list[Message]:
        self._purpose = self.fetch = None
        return self._backlog.take_all()

    def _settle(self, now: float, may_fetch: bool) -> None:
        for message in self._end_fetch():
            last = self._mirror.last
            if self.fetch is not None:
                self._hold(message)
            elif last is None or not timestamp_of(message.payload) < last.timestamp:
                self._take(message, now, may_fetch)
        if self.fetch is None:
            self._mirror.show(hidden=False)


def _is_restart(batch_id: BatchId, last: BatchId) -> bool:
    if batch_id.seq == last.seq:
        return batch_id.digest != last.digest and not batch_id.timestamp < last.timestamp
    return batch_id.timestamp > last.timestamp
