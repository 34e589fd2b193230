"""One socket on which events arrive: dialled to a pod, or bound for many."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from warmpod_indexer.streams.sockets.poller import Pause, Poller, SocketReader, content
from warmpod_indexer.streams.state.connections import Connections
from warmpod_indexer.streams.state.topics import IgnoreReason
from warmpod_proto.kv.framing import Message
from warmpod_proto.kv.stamps import snapshot_request
from warmpod_proto.runtime.addresses import Endpoint
from warmpod_proto.runtime.http import cannot_listen
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)

_NOBLOCK, _SRCFD = int(zmq.NOBLOCK), int(zmq.SRCFD)
_SUBSCRIBE_TO_ALL = b"\x01"
_REDIAL_SECONDS = 1.0
_GATHER_SECONDS = 0.005
_monitor_numbers = itertools.count()


class EventListener(Protocol):
    """A connection is a number that tells apart the peers of a bound socket."""

    def on_message(self, message: Message, connection: int) -> Pause | None: ...
    def on_connect(self) -> None: ...
    def on_disconnect(self, connection: int) -> None: ...


class EventSocket:
    def __init__(
        self,
        poller: Poller,
        endpoint: Endpoint,
        listener: EventListener,
        refuse: Callable[[IgnoreReason], None],
        *,
        binds: bool,
    ) -> None:
        self._loop = poller.loop
        self._endpoint = endpoint
        self._listener = listener
        self._refuse = refuse
        self._binds = binds
        self._peers = 0
        self._connections = Connections()
        self._discarding = False
        self._wanted_snapshots: list[bytes] = []
        self._redial: asyncio.TimerHandle | None = None
        with contextlib.ExitStack() as undo:
            # An XSUB can also send, which is how a sidecar that only connects is asked for a snapshot.
            self._socket = undo.enter_context(poller.open(zmq.XSUB, endpoint.address.host, binds))
            self._monitor = undo.enter_context(poller.context.socket(zmq.PAIR))
            self._monitor.linger = self._monitor.rcvhwm = 0  # A full monitor would block ZMQ's I/O thread.
            address = f"inproc://monitor-{next(_monitor_numbers)}"
            arrival = zmq.EVENT_ACCEPTED if binds else zmq.EVENT_HANDSHAKE_SUCCEEDED
            self._socket.monitor(address, arrival | zmq.EVENT_DISCONNECTED)
            undo.callback(self._socket.disable_monitor)
            self._monitor.connect(address)
            self._socket.send(_SUBSCRIBE_TO_ALL)
            self._attach()
            undo.pop_all()
        self._receive = self._socket.recv
        self._messages = SocketReader(poller, self._socket, self._read_message)
        self._changes = SocketReader(poller, self._monitor, self._read_change)

    @property
    def backlogged(self) -> bool:
        return self._messages.backlogged

    def close(self) -> None:
        if self._redial:
            self._redial.cancel()
        self._wanted_snapshots.clear()
        self._socket.disable_monitor()
        self._changes.close()
        self._messages.close()

    def ask_for_snapshot(self, topic: bytes) -> None:
        """Requests are gathered, since a bound socket sends each to all of its peers."""
        if not self._wanted_snapshots:
            self._loop.call_later(_GATHER_SECONDS, self._send_requests)
        self._wanted_snapshots.append(topic)

    def _send_requests(self) -> None:
        if self._wanted_snapshots:
            self._socket.send(snapshot_request(self._wanted_snapshots), _NOBLOCK)
            self._wanted_snapshots.clear()
            self._messages.wake()

    def _attach(self) -> None:
        if not self._binds:
            self._socket.connect(str(self._endpoint))
            return
        try:
            self._socket.bind(str(self._endpoint).replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            raise cannot_listen(self._endpoint, "--events", error.errno) from None

    def _read_message(self) -> Pause | None:
        receive = self._receive
        try:
            topic = receive(_NOBLOCK, False)
        except zmq.Again:
            self._connections.drained()
            raise
        if self._discarding:  # One frame a call, since a message may have millions.
            self._discarding = topic.more
            return None
        seq = receive(_NOBLOCK, False) if topic.more else topic
        payload = receive(_NOBLOCK, False) if seq.more else seq
        if payload is seq or payload.more or len(seq) != 8:
            self._discarding = payload.more
            self._refuse(IgnoreReason.FRAMING)
            log.warning("Ignored a message on %s: %s", self._endpoint, IgnoreReason.FRAMING.value)
            return None
        connection, message = topic.get(_SRCFD), Message(topic.bytes, int.from_bytes(seq.bytes), content(payload))
        if not self._connections.continues(connection, message):
            # The end of the descriptor's last connection must be seen before this message, not after it.
            with contextlib.suppress(zmq.Again):
                while True:
                    self._read_change()
        if not self._connections.admit(connection, message):
            self._refuse(IgnoreReason.LEFTOVER)
            return None
        return self._listener.on_message(message, connection)

    def _read_change(self) -> None:
        change = parse_monitor_message(self._monitor.recv_multipart(_NOBLOCK))
        if change["event"] != zmq.EVENT_DISCONNECTED:
            self._peers = self._peers + 1 if self._binds else 1
            self._connections.opened(change["value"] if self._binds else None)
            self._listener.on_connect()
            return
        if not self._binds:
            if self._redial:
                self._redial.cancel()
            self._redial = self._loop.call_later(_REDIAL_SECONDS, self._dial_again)
            if not self._peers:
                log.warning(
                    "%s broke off the handshake: is it a ZMQ event port, with the same CURVE key?", self._endpoint
                )
                return
        self._peers -= 1
        self._connections.closed(change["value"], self._peers)
        self._messages.wake()
        self._listener.on_disconnect(change["value"])

    def _dial_again(self) -> None:
        """ZMQ gives up for good after a protocol error, such as a message above the limit."""
        if self.backlogged:  # ZMQ aborts the process if a connection is dropped while its message is half read.
            self._redial = self._loop.call_later(_REDIAL_SECONDS, self._dial_again)
        elif not self._peers:
            with contextlib.suppress(zmq.ZMQError):
                self._socket.disconnect(str(self._endpoint))
            self._attach()
            self._messages.wake()
