"""Follows an engine's own event stream. No I/O.

Sequence numbers alone prove nothing, since a restarted engine counts from 0 again. So:

- A batch that follows the last one is applied. One at or below it is a duplicate, or a restart if it is newer.
- After a gap or a doubt, the blocks are hidden and replay is asked for everything from the last applied batch on.
  They are kept only if that very batch comes back first.
- What cannot be proven or filled is dropped. Any unbroken run of batches up to the newest is a true lower bound.
- A quiet engine is asked the same question now and then, which finds a lost last batch and a silent restart.
"""

import math
from enum import Enum, auto

from warmpod_indexer.streams.backlog import Backlog
from warmpod_indexer.streams.mirror import Fetch, Incident, Mirror
from warmpod_indexer.streams.snapshot import Mark, timestamp_of
from warmpod_proto.framing import Message

PATIENCE_SECONDS = 30.0
"""How long hidden blocks wait for an engine that says nothing at all, and so may only be paused."""
_QUIET_SECONDS = 1.0
_TRIES = 2
_REBUILDS = 3
_REBUILD_SECONDS = 5.0
_STRAGGLER_SECONDS = 5.0


class _Goal(Enum):
    CATCH_UP = auto()
    """The blocks are hidden, and live batches wait."""
    PROBE = auto()
    """Nothing is known to be wrong. A live batch ends it."""
    REBUILD = auto()
    """Replay has failed before. If it now reaches further back than the mirror does, start again from it."""


class EngineFollower:
    def __init__(self, mirror: Mirror, has_replay: bool, now: float) -> None:
        self.fetch: Fetch | None = None
        self._mirror = mirror
        self._has_replay = has_replay
        self._goal: _Goal | None = None
        self._backlog = Backlog()
        self._replies = 0
        self._progressed = False
        self._failures = 0
        self._doubted = False
        self._replay_failed = False
        self._rebuilds_left = _REBUILDS
        self._hidden_at = self._asked_at = self._heard_at = now
        self._stale_before, self._stale_until = -math.inf, -math.inf
        if has_replay:
            self.suspect(now)

    def receive(self, message: Message, now: float) -> None:
        self._heard_at = now
        if self._goal is _Goal.PROBE:
            self._goal = self.fetch = None
        if self._goal is not None:
            self._hold(message)
        if self._goal is not _Goal.CATCH_UP:
            self._take(message, now, self._has_replay)

    def suspect(self, now: float) -> None:
        """The engine may have restarted."""
        self._backlog.take_all()
        if self._has_replay:
            self._doubted = True
            self._catch_up(now)
        else:
            self._drop(now)

    def disconnected(self, now: float) -> None:
        self.suspect(now)
        # Nothing old can arrive on a new connection, and the next engine may have another clock.
        self._stale_until = -math.inf
        self._rebuilds_left = _REBUILDS

    def tick(self, now: float, probe_interval: float) -> None:
        if not self._has_replay or self._goal is not None:
            return
        if self._replay_failed:
            if self._rebuilds_left and now - self._asked_at >= max(probe_interval, _REBUILD_SECONDS):
                self._ask(_Goal.REBUILD, now)
        elif now - self._heard_at >= _QUIET_SECONDS and now - self._asked_at >= probe_interval:
            self._ask(_Goal.PROBE, now)

    def on_reply(self, message: Message, now: float) -> None:
        mirror = self._mirror
        self._replies += 1
        if self._goal is _Goal.REBUILD and not self._start_rebuild(message, now):
            return
        last = mirror.last
        if last is None:
            mirror.start(exact=message.seq == 0)
        elif self._replies == 1 and last.same_batch(Mark.of(message)):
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
        mirror, goal = self._mirror, self._goal
        self._failures = 0 if self._progressed else self._failures + 1
        if complete and not self._replies and mirror.last is None:
            mirror.start(exact=True)  # The engine has published nothing yet.
            self._replay_failed = self._doubted = False
            self._settle(now, may_fetch=self._failures < _TRIES)
        elif goal is _Goal.REBUILD or (goal is _Goal.PROBE and not complete and not self._replies):
            self._rest()
        elif complete and not self._replies:
            self._start_over(now, Incident.RESTART)
        elif complete:
            self._replay_failed = False
            self._settle(now, may_fetch=self._failures < _TRIES)
        elif self._failures < _TRIES or self._may_be_paused(now):
            self._catch_up(now)
        else:
            self._drop(now)
            self._replay_failed = True
            self._settle(now, may_fetch=False)

    def _take(self, message: Message, now: float, may_fetch: bool) -> None:
        mirror = self._mirror
        last = mirror.last
        if last is not None and message.seq == last.seq + 1:
            mirror.apply(message)
            return
        mark = Mark.of(message)
        if last is None:
            if now < self._stale_until and mark.timestamp < self._stale_before:
                mirror.count(Incident.DUPLICATE)
                return
        elif message.seq > last.seq:
            mirror.count(Incident.GAP)
            if mark.timestamp < last.timestamp:  # From before a restart, or the engine's clock was set back.
                self.suspect(now)
                return
        elif _is_restart(mark, last):
            mirror.count(Incident.RESTART)
            self._drop(now)
        else:
            mirror.count(Incident.DUPLICATE)
            return
        if may_fetch and message.seq > 0:
            self._hold(message)
            self._catch_up(now)
            return
        self._replay_failed = self._has_replay and message.seq > 0
        self._drop(now)
        mirror.start(exact=message.seq == 0)
        mirror.apply(message)

    def _hold(self, message: Message) -> None:
        if self._backlog.add(message):
            self._mirror.count(Incident.OVERFLOW)

    def _drop(self, now: float) -> None:
        if self._mirror.last is not None:
            self._stale_before, self._stale_until = self._mirror.last.timestamp, now + _STRAGGLER_SECONDS
        self._mirror.drop()

    def _ask(self, goal: _Goal, now: float) -> None:
        last = self._mirror.last
        self.fetch = Fetch(0 if last is None or goal is _Goal.REBUILD else last.seq)
        self._goal, self._replies, self._progressed, self._asked_at = goal, 0, False, now

    def _catch_up(self, now: float) -> None:
        self._hide(now)
        self._ask(_Goal.CATCH_UP, now)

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
            self._replay_failed = False
            self._rest()
            return False
        self._rebuilds_left -= 1
        self._goal = _Goal.CATCH_UP
        self._hide(now)
        self._drop(now)
        return True

    def _may_be_paused(self, now: float) -> bool:
        return self._mirror.last is not None and not self._backlog and now - self._hidden_at < PATIENCE_SECONDS

    def _rest(self) -> list[Message]:
        self._goal = self.fetch = None
        return self._backlog.take_all()

    def _settle(self, now: float, may_fetch: bool) -> None:
        for message in self._rest():
            last = self._mirror.last
            if self.fetch is not None:
                self._hold(message)
            elif last is None or not timestamp_of(message.payload) < last.timestamp:
                self._take(message, now, may_fetch)
        if self.fetch is None:
            self._mirror.show(hidden=False)


def _is_restart(mark: Mark, last: Mark) -> bool:
    if mark.seq == last.seq:
        return mark.digest != last.digest and not mark.timestamp < last.timestamp
    return mark.timestamp > last.timestamp
