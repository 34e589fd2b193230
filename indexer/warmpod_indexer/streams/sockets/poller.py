"""ZMQ sockets that are read on the event loop, in turns, so that no flood starves another pod or a request."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

import zmq

from warmpod_indexer.streams.sockets.curve import Curve
from warmpod_proto.kv.framing import Payload

_TURN_SECONDS, _LONGEST_TURN_SECONDS = 0.004, 0.03
_SHARE = 0.5
_REFILL_MS = 1
_COPIED_BYTES = 1 << 20
_QUEUED_PER_PEER = 64
"""Beyond this, TCP pushes back, and the engine's own queue fills and then drops."""


Pause = Callable[[], bool]
"""While it is true, the socket that it was returned for is not read."""


def content(frame: zmq.Frame) -> Payload:
    return frame.bytes if len(frame) <= _COPIED_BYTES else frame.buffer


class TurnTaker(Protocol):
    def take_turn(self, deadline: float) -> None: ...


class Poller:
    """Makes receiving sockets, and gives each that has messages its turn."""

    def __init__(self, max_message_bytes: int, curve: Curve | None = None) -> None:
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, self.context.get(zmq.SOCKET_LIMIT))
        self.loop = asyncio.get_running_loop()
        self._max_message_bytes = min(max_message_bytes, 2**62)
        self._curve = curve
        self._ready: deque[TurnTaker] = deque()
        self._scheduled = False
        self._ended_at = time.monotonic()

    def open(self, kind: int, host: str, binds: bool) -> zmq.Socket[bytes]:
        socket = self.context.socket(kind)
        socket.linger, socket.rcvhwm, socket.maxmsgsize = 0, _QUEUED_PER_PEER, self._max_message_bytes
        socket.ipv6 = ":" in host
        socket.backlog, socket.reconnect_ivl_max = 2048, 400
        # Notices a peer that vanished. ZMQ's own heartbeats would also cut off one that is only paused.
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 10
        socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 5, 3
        if self._curve:
            self._curve.protect(socket, binds)
        return socket

    async def close(self) -> None:
        """Every reader must have been closed."""
        await asyncio.to_thread(self.context.destroy, 0)

    def queue(self, taker: TurnTaker) -> None:
        self._ready.append(taker)
        if not self._scheduled:
            self._scheduled = True
            self.loop.call_soon(self._take_turns)

    def _take_turns(self) -> None:
        # On a loop that requests saturate, turns are far apart. Longer ones then keep intake's share of the time.
        started = time.monotonic()
        deadline = started + min(max(_TURN_SECONDS, _SHARE * (started - self._ended_at)), _LONGEST_TURN_SECONDS)
        try:
            while self._ready and time.monotonic() < deadline:
                self._ready.popleft().take_turn(deadline)
        finally:
            self._ended_at, self._scheduled = time.monotonic(), bool(self._ready)
            if self._scheduled:
                self.loop.call_soon(self._take_turns)


class SocketReader:
    """Calls `read_one` until it raises `zmq.Again`. ZMQ signals only that something changed, not that more waits."""

    def __init__(self, poller: Poller, socket: zmq.Socket[bytes], read_one: Callable[[], Pause | None]) -> None:
        self._poller = poller
        self._socket = socket
        self._read_one = read_one
        self._descriptor = socket.fileno()
        self._open = True
        self._queued = False
        self._pause: Pause | None = None
        self.backlogged = False
        """Whether the last turn may have left messages waiting, here or in TCP's buffers."""
        poller.loop.add_reader(self._descriptor, self.wake)
        self.wake()

    def wake(self) -> None:
        """Also call this after a send: ZMQ's descriptor is edge-triggered, and a send can consume its signal."""
        if not self._queued:
            self._queued = True
            self._poller.queue(self)

    def take_turn(self, deadline: float) -> None:
        self._queued, self.backlogged = False, True
        try:
            while (count := self._read_until(deadline)) is not None:
                # A full queue has stopped ZMQ's I/O thread, which needs a moment to fill it again.
                if count < _QUEUED_PER_PEER or not self._socket.poll(_REFILL_MS):
                    self.backlogged = False
                    return
        finally:
            if self._open and self.backlogged:
                self.wake()

    def _read_until(self, deadline: float) -> int | None:
        """The number of messages read until none was left, or None if some are."""
        read_one, clock, count = self._read_one, time.monotonic, 0
        try:
            while self._open and clock() < deadline and not (self._pause and self._pause()):
                self._pause = read_one()
                count += 1
        except zmq.Again:
            return count
        return None

    def close(self) -> None:
        if self._open:
            self._open = False
            self._poller.loop.remove_reader(self._descriptor)
            self._socket.close()
