"""A bound event port: sorts its messages by topic."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from warmpod_indexer.pods import MAX_RANKS
from warmpod_indexer.streams.sockets.event_socket import EventSocket
from warmpod_indexer.streams.sockets.poller import Pause, Poller
from warmpod_indexer.streams.sockets.subscription import Subscription
from warmpod_indexer.streams.state.topics import IgnoreReason
from warmpod_proto.kv.framing import Message, Payload
from warmpod_proto.runtime.addresses import Endpoint

_THREE_ELEMENTS, _ZERO_OR_NIL = b"\x93", b"\x00\xc0"  # How most batches start and end, in msgpack.
_MAX_ROUTES = 65_536
_DECODED_BYTES = 1 << 20


class CentralPort:
    def __init__(
        self,
        poller: Poller,
        endpoint: Endpoint,
        rank: int,
        find_subscription: Callable[[bytes, int], Subscription | None],
        refuse: Callable[[IgnoreReason], None],
    ) -> None:
        self._rank = rank
        self._find_subscription = find_subscription
        self._routes: dict[tuple[bytes, int], Subscription] = {}
        self._by_connection: dict[int, set[Subscription]] = {}
        self._event_socket = EventSocket(poller, endpoint.for_rank(rank), self, refuse, binds=True)

    def close(self) -> None:
        self._event_socket.close()

    def forget_routes(self) -> None:
        """Call this when pods come or go, since a topic may then name another pod."""
        self._routes.clear()

    def release(self, subscription: Subscription) -> None:
        if subscription.connection is not None:
            self._by_connection.get(subscription.connection, set()).discard(subscription)

    def hand_over(self, old: Subscription, new: Subscription) -> None:
        if old.event_socket is self._event_socket and old.connection is not None:
            new.event_socket, new.connection = self._event_socket, old.connection
            self._by_connection.setdefault(old.connection, set()).add(new)

    def on_message(self, message: Message, connection: int) -> Pause | None:
        route = message.topic, self._rank or _rank_in(message.payload)
        if (subscription := self._routes.get(route)) is None:
            if (subscription := self._find_subscription(*route)) is None:
                return None
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            self._routes[route] = subscription
        if subscription.connection != connection:
            self.release(subscription)
            self._by_connection.setdefault(connection, set()).add(subscription)
            subscription.event_socket = self._event_socket
        return subscription.on_message(message, connection)

    def on_connect(self) -> None:
        """A peer is unknown until the topic of its first message names it."""

    def on_disconnect(self, connection: int) -> None:
        for subscription in self._by_connection.pop(connection, ()):
            if subscription.connection == connection:
                subscription.on_disconnect(connection)


class _Ranked(msgspec.Struct, array_like=True):
    timestamp: msgspec.Raw
    events: msgspec.Raw
    rank: Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]


def _rank_in(batch: Payload) -> int:
    """The rank that a batch names. It tells ranks apart when they all connect to rank 0's port."""
    if batch[:1] != _THREE_ELEMENTS or batch[-1] in _ZERO_OR_NIL:
        return 0
    if len(batch) > _DECODED_BYTES:
        return batch[-1]  # The rank ends the batch, and decoding up to it would stall the event loop.
    try:
        return msgspec.msgpack.decode(batch, type=_Ranked).rank
    except (msgspec.DecodeError, RecursionError):
        return 0
