"""Event observers see a probe's events: on sockets of our own, or through a running indexer that holds the port."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

import zmq
import zmq.asyncio

from warmpod.doctor.reported import listens
from warmpod.doctor.wiring import DialResult
from warmpod_indexer.client.asynchronous import AsyncClient
from warmpod_indexer.index.index import Index
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.streams.sockets import Curve
from warmpod_proto.kv import framing
from warmpod_proto.runtime.addresses import Endpoint

_LARGEST_MESSAGE = 64 << 20
_MOST_BLOCKS, _MOST_TOPICS = 5_000_000, 16_384
# A sequence number past every batch, so that a replay is only its end marker.
_FAR_FUTURE = 2**62
# All events are filed under one model, so that a probe is found whatever its topic says.
_ANY_MODEL = "\0"


class ObservedHit(NamedTuple):
    """The hit that events predict for a probe on one rank."""

    rank: int
    tokens: int
    topic: str | None = None
    pod: str | None = None
    """Set instead of `topic` by a running indexer, which reports the pod that it credits."""


class EventObserver(Protocol):
    async def hits(self, probe: Prompt, adapter: bool) -> list[ObservedHit]: ...


class IndexerObserver:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client

    async def hits(self, probe: Prompt, adapter: bool) -> list[ObservedHit]:
        scores = await self._client.score(probe.model, probe.tokens, cache_salt=probe.salt)
        held = (score for score in scores.pods if score.cached_tokens and score.seq is not None)
        return [ObservedHit(score.rank, score.cached_tokens, pod=score.pod) for score in held]


class SocketObserver:
    """Feeds an index of its own, of the kind that the router has."""

    def __init__(self) -> None:
        self.dials: dict[int, DialResult] = {}
        self._index = Index(_MOST_BLOCKS)
        self._topics: set[str] = set()

    async def hits(self, probe: Prompt, adapter: bool) -> list[ObservedHit]:
        scores = self._index.score(Prompt(probe.model if adapter else _ANY_MODEL, probe.tokens, probe.salt))
        return [
            ObservedHit(score.rank, score.cached_tokens, topic=score.pod) for score in scores if score.cached_tokens
        ]

    async def follow(self, socket: zmq.asyncio.Socket, rank: int) -> None:
        while True:
            with contextlib.suppress(framing.FramingError):
                message = framing.parse_live(await socket.recv_multipart())
                topic = message.topic[:1000].decode(errors="replace")
                if topic in self._topics or len(self._topics) < _MOST_TOPICS:
                    self._topics.add(topic)
                    self._index.add(topic, rank, _ANY_MODEL).apply(message.payload)
            await asyncio.sleep(0)


class ObserverSockets:
    def __init__(self, context: zmq.asyncio.Context, curve: Curve | None, wait: float) -> None:
        self._context = context
        self._curve = curve
        self._wait = wait

    @contextlib.asynccontextmanager
    async def subscribed(self, endpoint: Endpoint, ranks: int, *, bind: bool) -> AsyncIterator[SocketObserver]:
        """Raises `zmq.ZMQError` if it cannot bind."""
        subscriber = SocketObserver()
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(self._open(zmq.SUB, endpoint, bind)) for _ in range(ranks)]
            for rank, socket in enumerate(sockets):
                socket.subscribe(b"")
                if bind:
                    socket.bind(str(endpoint.for_rank(rank)))
            if not bind:
                dials = (self._dial(socket, endpoint.for_rank(rank)) for rank, socket in enumerate(sockets))
                subscriber.dials = dict(enumerate(await asyncio.gather(*dials)))
            for rank, socket in enumerate(sockets):
                stack.callback(asyncio.create_task(subscriber.follow(socket, rank)).cancel)
            yield subscriber

    async def replays(self, endpoint: Endpoint) -> bool:
        if not await listens(endpoint):
            return False
        with self._open(zmq.DEALER, endpoint, bind=False) as socket:
            socket.connect(str(endpoint))
            try:
                async with asyncio.timeout(self._wait):
                    await socket.send_multipart(framing.replay_request(_FAR_FUTURE))
                    framing.parse_replay(await socket.recv_multipart())
            except (TimeoutError, framing.FramingError):
                return False
        return True

    async def _dial(self, socket: zmq.asyncio.Socket, endpoint: Endpoint) -> DialResult:
        if not await listens(endpoint):
            return DialResult.CLOSED
        with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            socket.connect(str(endpoint))
            shaken = await monitor.poll(round(1000 * self._wait))
            socket.disable_monitor()
        return DialResult.SUBSCRIBED if shaken else DialResult.NOT_A_PUBLISHER

    def _open(self, kind: int, endpoint: Endpoint, bind: bool) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.linger, socket.maxmsgsize, socket.ipv6 = 0, _LARGEST_MESSAGE, ":" in endpoint.address.host
        if self._curve:
            self._curve.protect(socket, bind)
        return socket
