"""The client for code without an event loop."""

import http.client
from collections.abc import Collection, Sequence
from typing import Any, Self

import grpc

from warmpod_indexer.api.messages import read_packed_scores, read_pods
from warmpod_indexer.client.common import AnswerT, Messages, Query, ServerHandle
from warmpod_indexer.scorer import PodList, PodStatus
from warmpod_indexer.scores import Scores
from warmpod_proto.runtime.rpc import channel_options
from warmpod_proto.runtime.security import ClientTls
from warmpod_proto.stubs import warmpod_pb2 as pb
from warmpod_proto.stubs.warmpod_pb2_grpc import IndexerStub


class Client:
    """Asks an indexer or a router how much of a prompt each pod holds. Safe to share between threads.

    `address` is `HOST:PORT` for gRPC, or the URL of an indexer's HTTP port or a router's admin port. Calls raise
    `ClientError`.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: ClientTls | None = None,
        timeout: float = 30.0,
    ) -> None:
        self._server = server = ServerHandle(address, token, tls, timeout)
        self._channel: grpc.Channel | None = None
        if server.credentials:
            self._channel = grpc.secure_channel(address, server.credentials, channel_options())
        elif server.is_grpc:
            self._channel = grpc.insecure_channel(address, channel_options())
        self._stub = IndexerStub(self._channel) if self._channel else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def score(
        self,
        model: str,
        prompt: str | Sequence[int] | None = None,
        *,
        messages: Messages | None = None,
        cache_salt: str | None = None,
        pods: Collection[str] | None = None,
        limit: int | None = None,
        **fields: Any,
    ) -> Scores:
        """Scores text, token ids or a chat, for a base model or an adapter.

        `pods` narrows the answer, unless it is empty, and `limit` keeps only so many of the best pods. `fields` are
        further keys of the body, such as `tools`, a Messages request's `system`, or a Responses request's `input` in
        place of `prompt` and `messages`.
        """
        query, server = Query(model, prompt, messages, cache_salt, pods, fields, limit), self._server
        if self._stub is None:
            return query.limited(self._http("/v1/score", query.http(), Scores))
        with server.errors():
            answer = self._stub.Score(query.grpc(), timeout=server.timeout, metadata=server.metadata)
        return query.limited(read_packed_scores(answer))

    def pods(self) -> list[PodStatus]:
        """Every rank of every known pod."""
        if self._stub is None:
            return self._http("/v1/pods", None, PodList).pods
        server = self._server
        with server.errors():
            return read_pods(
                self._stub.ListPods(pb.ListPodsRequest(), timeout=server.timeout, metadata=server.metadata)
            )

    def explain(
        self,
        model: str,
        prompt: str | Sequence[int] | None = None,
        *,
        messages: Messages | None = None,
        cache_salt: str | None = None,
        pods: Collection[str] | None = None,
        **fields: Any,
    ) -> dict[str, Any]:
        """Where a router would send this request now, and why. Needs the URL of its admin port."""
        if self._stub is not None:
            raise ValueError("explain needs the URL of a router's admin port")
        query = Query(model, prompt, messages, cache_salt, pods, fields)
        return self._http("/v1/explain", query.http(), dict[str, Any])

    def past_request(self, request_id: str) -> dict[str, Any]:
        """Where a router sent a request, why, and where its time went. Needs the URL of its admin port."""
        return self._http(self._server.request_path(request_id), None, dict[str, Any])

    def _http(self, path: str, body: bytes | None, kind: type[AnswerT]) -> AnswerT:
        server = self._server
        connection = (
            http.client.HTTPSConnection(server.url.netloc, timeout=server.timeout, context=server.ssl)
            if server.ssl
            else http.client.HTTPConnection(server.url.netloc, timeout=server.timeout)
        )
        try:
            with server.errors():
                connection.request("POST" if body else "GET", server.url.path + path, body, server.headers)
                response = connection.getresponse()
                return server.read(response.status, response.read(), kind)
        finally:
            connection.close()
