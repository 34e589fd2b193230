"""The client for asyncio."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Self

import aiohttp
import grpc

from warmpod_indexer.api.messages import read_packed_scores, read_pods
from warmpod_indexer.client.common import AnswerT, Messages, Query, ServerHandle
from warmpod_indexer.scorer import PodList, PodStatus
from warmpod_indexer.scores import Scores
from warmpod_proto.runtime.rpc import channel_options
from warmpod_proto.runtime.security import ClientTls
from warmpod_proto.stubs import warmpod_pb2 as pb
from warmpod_proto.stubs.warmpod_pb2_grpc import IndexerStub

if TYPE_CHECKING:
    from warmpod_proto.stubs.warmpod_pb2_grpc import IndexerAsyncStub


class AsyncClient:
    """`Client` for asyncio. It connects on first use, and belongs to that event loop."""

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: ClientTls | None = None,
        timeout: float = 30.0,
    ) -> None:
        self._server = ServerHandle(address, token, tls, timeout)
        self._channel: grpc.aio.Channel | None = None
        self._session: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        channel, session, self._channel, self._session = self._channel, self._session, None, None
        if channel:
            await channel.close(None)
        if session:
            await session.close()

    async def score(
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
        """See `Client.score`."""
        query, server = Query(model, prompt, messages, cache_salt, pods, fields, limit), self._server
        if not server.is_grpc:
            return query.limited(await self._http("/v1/score", query.http(), Scores))
        with server.errors():
            answer = await self._connected().Score(query.grpc(), timeout=server.timeout, metadata=server.metadata)
        return query.limited(read_packed_scores(answer))

    async def pods(self) -> list[PodStatus]:
        """See `Client.pods`."""
        server = self._server
        if not server.is_grpc:
            return (await self._http("/v1/pods", None, PodList)).pods
        with server.errors():
            request = pb.ListPodsRequest()
            return read_pods(
                await self._connected().ListPods(request, timeout=server.timeout, metadata=server.metadata)
            )

    async def explain(
        self,
        model: str,
        prompt: str | Sequence[int] | None = None,
        *,
        messages: Messages | None = None,
        cache_salt: str | None = None,
        pods: Collection[str] | None = None,
        **fields: Any,
    ) -> dict[str, Any]:
        """See `Client.explain`."""
        if self._server.is_grpc:
            raise ValueError("explain needs the URL of a router's admin port")
        query = Query(model, prompt, messages, cache_salt, pods, fields)
        return await self._http("/v1/explain", query.http(), dict[str, Any])

    async def past_request(self, request_id: str) -> dict[str, Any]:
        """Where a router sent a request, why, and where its time went. Needs the URL of its admin port."""
        return await self._http(self._server.request_path(request_id), None, dict[str, Any])

    def _connected(self) -> "IndexerAsyncStub":
        if self._channel is None:
            address, credentials = self._server.address, self._server.credentials
            self._channel = (
                grpc.aio.secure_channel(address, credentials, channel_options())
                if credentials
                else grpc.aio.insecure_channel(address, channel_options())
            )
            self._stub = IndexerStub(self._channel)
        return self._stub

    async def _http(self, path: str, body: bytes | None, kind: type[AnswerT]) -> AnswerT:
        server = self._server
        if self._session is None:
            self._session = aiohttp.ClientSession(headers=server.headers, timeout=aiohttp.ClientTimeout(server.timeout))
        with server.errors():
            async with self._session.request(
                "POST" if body else "GET",
                server.address + path,
                data=body,
                ssl=server.ssl or True,
                allow_redirects=False,
            ) as response:
                return server.read(response.status, await response.read(), kind)
