"""Carries messages between two processes, in order. Those of one pass of the event loop travel together."""

import asyncio
import logging
import pickle
from array import array
from collections.abc import Callable
from typing import Any

import msgspec
import zmq

log = logging.getLogger(__name__)

# A peer that is this far behind has stopped reading.
_MOST_UNREAD_BATCHES = 100_000
_BATCHES_A_TURN = 64
_LAST_SEND_MS = 1000
_PICKLED = pickle.PROTO
_NOBLOCK, _EVENTS = int(zmq.NOBLOCK), int(zmq.EVENTS)


def _ids_as_bytes(ids: "array[int]") -> memoryview:
    return memoryview(ids).cast("B")


def _ids_from_bytes(_: type, packed: bytes) -> "array[int]":
    return array("Q", packed)


_encode = msgspec.msgpack.Encoder(enc_hook=_ids_as_bytes).encode


def _packed(batch: list[object]) -> bytes:
    try:
        return _encode(batch)
    except (UnicodeEncodeError, OverflowError):
        # A client can send what MessagePack cannot hold: half a surrogate pair, or a number of over 64 bits.
        return pickle.dumps(batch)


class Channel:
    """The sockets lie in a folder that only the router's user can enter, so the peer is trusted."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        own_path: str,
        peer_path: str,
        expected: Any,
        receive: Callable[[list[Any]], None],
        on_broken: Callable[[str], None],
    ) -> None:
        """`expected` is the union of the messages that may come. `on_broken` is told why some have been lost."""
        self._receive, self._on_broken = receive, on_broken
        self._decode = msgspec.msgpack.Decoder(list[expected], dec_hook=_ids_from_bytes).decode
        self._loop = asyncio.get_running_loop()
        self._unsent: list[object] = []
        # One socket for each direction, since a send can swallow the signal that a socket has something to read.
        self._inbox, self._outbox = context.socket(zmq.PULL), context.socket(zmq.PUSH)
        self._inbox.linger = self._outbox.linger = 0
        self._outbox.sndhwm, self._outbox.reconnect_ivl = _MOST_UNREAD_BATCHES, 20
        self._inbox.bind(f"ipc://{own_path}")
        self._outbox.connect(f"ipc://{peer_path}")
        self._loop.add_reader(self._inbox.fileno(), self.read)
        self._loop.call_soon(self.read)

    def send(self, message: object) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def read(self) -> None:
        inbox = self._inbox
        for _ in range(_BATCHES_A_TURN):
            if inbox.closed or not inbox.get(_EVENTS):
                return
            data = inbox.recv(_NOBLOCK)
            try:
                self._receive(pickle.loads(data) if data.startswith(_PICKLED) else self._decode(data))
            except Exception as error:
                # The rest of the batch is lost, and ZMQ signals nothing more until the socket has been emptied.
                log.exception("cannot take a batch of messages")
                self._on_broken(f"a message cannot be taken ({type(error).__name__})")
                return
        self._loop.call_soon(self.read)

    def close(self, *, flush: bool = False) -> None:
        if flush:
            self._flush()
        self._loop.remove_reader(self._inbox.fileno())
        self._inbox.close()
        self._outbox.close(_LAST_SEND_MS if flush else 0)

    def _flush(self) -> None:
        batch, self._unsent = self._unsent, []
        if not batch or self._outbox.closed:
            return
        try:
            self._outbox.send(_packed(batch), _NOBLOCK)
        except zmq.Again:
            self._on_broken("messages are not being read")
        except Exception as error:
            log.exception("cannot send a batch of messages")
            self._on_broken(f"a message cannot be sent ({type(error).__name__})")
