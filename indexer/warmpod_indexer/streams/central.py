"""A bound event port: sorts its messages by topic."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from warmpod_indexer.pods import MAX_RANKS
from warmpod_indexer.streams.inlet import Inlet
from warmpod_indexer.streams.link import Link
from warmpod_indexer.streams.roster import Refusal
from warmpod_indexer.streams.sockets import Sockets
from warmpod_proto.kv.framing import Message
from warmpod_proto.runtime.addresses import Endpoint

_THREE_ELEMENTS, _ZERO_OR_NIL = b"\x93", b"\x00\xc0"  # How most batches start and end, in msgpack.
_MAX_ROUTES = 65_536


class CentralPort:
    def __init__(
        self,
        sockets: Sockets,
        endpoint: Endpoint,
        rank: int,
        find_link: Callable[[bytes, int], Link | None],
        refuse: Callable[[Refusal], None],
    ) -> None:
        self._rank = rank
        self._find_link = find_link
        self._routes: dict[tuple[bytes, int], Link] = {}
        self._by_connection: dict[int, set[Link]] = {}
        self._inlet = Inlet(sockets, endpoint.for_rank(rank), self, refuse, binds=True)

    def close(self) -> None:
        self._inlet.close()

    def forget_routes(self) -> None:
        """Due whenever a topic may have come to mean another pod."""
        self._routes.clear()

    def release(self, link: Link) -> None:
        if link.connection is not None:
            self._by_connection.get(link.connection, set()).discard(link)

    def hand_over(self, old: Link, new: Link) -> None:
        if old.inlet is self._inlet and old.connection is not None:
            new.inlet, new.connection = self._inlet, old.connection
            self._by_connection.setdefault(old.connection, set()).add(new)

    def on_message(self, message: Message, connection: int) -> None:
        route = message.topic, self._rank or _rank_in(message.payload)
        if (link := self._routes.get(route)) is None:
            if (link := self._find_link(*route)) is None:
                return
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            self._routes[route] = link
        if link.connection != connection:
            self.release(link)
            self._by_connection.setdefault(connection, set()).add(link)
            link.inlet = self._inlet
        link.on_message(message, connection)

    def on_connect(self) -> None:
        """Only its first message tells who it is."""

    def on_disconnect(self, connection: int) -> None:
        for link in self._by_connection.pop(connection, ()):
            if link.connection == connection:
                link.on_disconnect(connection)


class _Ranked(msgspec.Struct, array_like=True):
    timestamp: msgspec.Raw
    events: msgspec.Raw
    rank: Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]


def _rank_in(batch: bytes) -> int:
    """Keeps apart ranks that were all pointed at the first port."""
    if batch[:1] != _THREE_ELEMENTS or batch[-1] in _ZERO_OR_NIL:
        return 0
    try:
        return msgspec.msgpack.decode(batch, type=_Ranked).rank
    except (msgspec.DecodeError, RecursionError):
        return 0
