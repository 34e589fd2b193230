"""The sending side of KV events, as vLLM has it: a PUB socket, and a ROUTER that replays recent batches."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import zmq
import zmq.asyncio

from warmpod_proto.kv import framing
from warmpod_proto.kv.framing import FramingError, Message
from warmpod_proto.runtime.addresses import Endpoint
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.http import cannot_listen
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_proto.runtime.settings import Settings
from warmpod_proto.runtime.tasks import BackgroundTasks

_log = ThrottledLog(__name__)

_QUEUED_PER_SUBSCRIBER = 10_000
_KEPT_BYTES = 256 << 20
_LARGEST_REQUEST = 4096
_REPLIES_PER_TURN = 128
_LINGER_MS = 200

RequestHook = Callable[[list[bytes]], Awaitable[Sequence[Sequence[bytes]] | None]]
"""Given a request's frames on the replay socket, identity first: its replies, or None to treat it as a replay."""


@dataclass(frozen=True, kw_only=True)
class PublisherSettings(Settings):
    events: Annotated[Endpoint | None, "Bind here and publish KV events, for indexers that dial this pod."] = None
    events_to: Annotated[tuple[Endpoint, ...], "Connect to a central indexer here, and publish KV events to it."] = ()
    replay: Annotated[Endpoint | None, "Bind here and replay recent event batches to whoever missed them."] = None
    replay_batches: Annotated[int, "How many event batches to keep for replay.", "positive"] = 10_000
    topic: Annotated[str | None, "The events' topic. By default, kv@<pod id>@<model>."] = None


class Publisher:
    """Never waits: a subscriber that falls far behind loses batches, and sees the gap in their numbers."""

    def __init__(
        self,
        settings: PublisherSettings,
        topic: bytes,
        *,
        rank: int = 0,
        kept_bytes: int = _KEPT_BYTES,
        configure: Callable[[zmq.Socket[Any], bool], None] = lambda socket, binds: None,
        on_request: RequestHook | None = None,
        on_upstream: Callable[[bytes], None] | None = None,
    ) -> None:
        """A topic in `settings` overrides `topic`. `configure` is called on a socket before each bind or connect."""
        self.topic = topic if settings.topic is None else settings.topic.encode()
        self.next_seq = 0
        self._settings = settings
        self._rank = rank
        self._configure = configure
        self._on_request = on_request
        self._on_upstream = on_upstream
        self._kept: deque[Message] = deque()
        self._room = kept_bytes
        self._live: zmq.Socket[bytes] | None = None
        self._exit = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            context = zmq.Context()
            stack.push_async_callback(asyncio.to_thread, context.term)
            if settings.events or settings.events_to:
                self._live = stack.enter_context(context.socket(zmq.XPUB if self._on_upstream else zmq.PUB))
                self._prepare(self._live, _QUEUED_PER_SUBSCRIBER)
                if self._on_upstream:
                    self._live.xpub_verbose = True
                    loop = asyncio.get_running_loop()
                    loop.add_reader(self._live.fileno(), self._read_upstream)
                    loop.call_soon(self._read_upstream)
                    stack.callback(loop.remove_reader, self._live.fileno())
                if settings.events:
                    self._attach(self._live, settings.events, "--events", bind=True)
                for endpoint in settings.events_to:
                    self._attach(self._live, endpoint, "--events-to", bind=False)
            if settings.replay:
                router = stack.enter_context(zmq.asyncio.Socket(context, zmq.ROUTER))
                self._prepare(router, 2 * (settings.replay_batches + 1))
                self._attach(router, settings.replay, "--replay", bind=True)
                tasks = await stack.enter_async_context(BackgroundTasks())
                tasks.start(self._serve_replay(router))
            self._exit = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._live = None
        await self._exit.aclose()

    def publish(self, payload: bytes, seq: int | None = None) -> None:
        """Sends a batch and keeps it. A `seq` that does not follow the last one starts the kept batches afresh."""
        if seq is not None and seq != self.next_seq:
            self.restart_at(seq)
        message = Message(self.topic, self.next_seq, payload)
        self.next_seq += 1
        self.send(framing.live_frames(message))
        if self._settings.replay:
            self._kept.append(message)
            self._room -= len(payload)
            while len(self._kept) > self._settings.replay_batches or (self._room < 0 and len(self._kept) > 1):
                self._room += len(self._kept.popleft().payload)

    def send(self, frames: Sequence[bytes]) -> None:
        """Sends frames to the subscribers, unnumbered and not kept."""
        if self._live is not None:
            self._live.send_multipart(frames, zmq.NOBLOCK)

    def kept(self, start: int) -> list[Message]:
        return [message for message in self._kept if message.seq >= start]

    def restart_at(self, seq: int) -> None:
        self._room += sum(len(message.payload) for message in self._kept)
        self._kept.clear()
        self.next_seq = seq

    def _prepare(self, socket: zmq.Socket[Any], queue: int) -> None:
        socket.sndhwm, socket.linger, socket.maxmsgsize = min(queue, 2**31 - 1), _LINGER_MS, _LARGEST_REQUEST
        # Lets a connection to a peer that vanished be noticed, and made anew.
        socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 30, 10

    def _attach(self, socket: zmq.Socket[Any], endpoint: Endpoint, flag: str, *, bind: bool) -> None:
        endpoint = endpoint.for_rank(self._rank)
        socket.ipv6 = ":" in endpoint.address.host
        self._configure(socket, bind)
        try:
            (socket.bind if bind else socket.connect)(str(endpoint))
        except zmq.ZMQError as error:
            if bind:
                raise cannot_listen(endpoint, flag, error.errno) from None
            raise UsageError(f"{flag} cannot connect to {endpoint}: {zmq.strerror(error.errno or 0)}") from None

    def _read_upstream(self) -> None:
        with contextlib.suppress(zmq.Again):
            for _ in range(_REPLIES_PER_TURN):
                if self._live is None or self._live.closed or self._on_upstream is None:
                    return
                self._on_upstream(self._live.recv(zmq.NOBLOCK))
            asyncio.get_running_loop().call_soon(self._read_upstream)

    async def _serve_replay(self, router: zmq.asyncio.Socket) -> None:
        while True:
            request = await router.recv_multipart()
            try:
                replies = await self._on_request(request) if self._on_request else None
                if replies is None:
                    replies = self._replay(*framing.parse_replay_request(request))
            except FramingError as error:
                _log.warning("Ignored a request on the replay socket: %s", error)
                continue
            for count, frames in enumerate(replies, 1):
                await router.send_multipart(frames, copy=False)
                if count % _REPLIES_PER_TURN == 0:
                    await asyncio.sleep(0)
            await asyncio.sleep(0)

    def _replay(self, identity: bytes, start: int) -> list[list[bytes]]:
        replies = [framing.replay_frames(identity, message) for message in self.kept(start)]
        return [*replies, framing.replay_end(identity)]
