"""A router's connection to one indexer replica."""

import asyncio
import contextlib
import logging
from collections import deque
from enum import IntEnum

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from prometheus_client import Counter

from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.rpc import Metadata, channel_options
from warmpod_proto.stubs import warmpod_pb2 as pb
from warmpod_proto.stubs.warmpod_pb2_grpc import IndexerStub

log = logging.getLogger(__name__)

_PROBE_SECONDS = 1.0
_PROBE_GAP_SECONDS = 0.1
_REPORT_SECONDS = 2.0
_REPORT_BYTES = 4 * 2**20
_QUEUE_BYTES = 32 * 2**20


class ReplicaState(IntEnum):
    """Higher is better."""

    UNREACHABLE = 0
    CATCHING_UP = 1
    READY = 2


class Replica:
    """`name` is what its certificate must say, and `address` one of that name's addresses."""

    def __init__(
        self,
        name: Address,
        address: Address,
        credentials: grpc.ChannelCredentials | None,
        metadata: Metadata,
        dropped_reports: Counter,
    ) -> None:
        self.address = address
        self.state = ReplicaState.UNREACHABLE
        self._name = name
        self._connect(credentials)
        self._renewed: grpc.ChannelCredentials | None = None
        self.metadata = metadata
        self._dropped_reports = dropped_reports
        self._reports: deque[bytes] = deque()
        self._queued_bytes = 0
        self._has_reports = asyncio.Event()
        self._probe_now = asyncio.Event()
        self._complained = False

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._probe())
                group.create_task(self._send_reports())
        finally:
            await self._channel.close()

    def renew(self, credentials: grpc.ChannelCredentials | None) -> None:
        """An open connection goes on. The new credentials are used once it is lost."""
        self._renewed = credentials

    def _connect(self, credentials: grpc.ChannelCredentials | None) -> None:
        options = [*channel_options(), ("grpc.default_authority", str(self._name))]
        self._channel = (
            grpc.aio.secure_channel(str(self.address), credentials, options)
            if credentials
            else grpc.aio.insecure_channel(str(self.address), options)
        )
        self.stub = IndexerStub(self._channel)

    def failed(self, error: grpc.aio.AioRpcError) -> None:
        """One slow answer may be a large prompt's, so only a probe decides that a slow replica is gone."""
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            self._lost(error)
        self._probe_now.set()

    def report(self, encoded: bytes) -> None:
        """Queues an encoded `ReportRequest`."""
        if self.state is ReplicaState.UNREACHABLE or self._queued_bytes + len(encoded) > _QUEUE_BYTES:
            self._dropped_reports.inc()
            return
        self._reports.append(encoded)
        self._queued_bytes += len(encoded)
        self._has_reports.set()

    async def _probe(self) -> None:
        while True:
            if self._renewed and self.state is ReplicaState.UNREACHABLE:
                lost, credentials, self._renewed = self._channel, self._renewed, None
                self._connect(credentials)
                await lost.close(_REPORT_SECONDS)
            check = health_pb2_grpc.HealthStub(self._channel).Check  # type: ignore[attr-defined]  # Not in its stubs.
            self._probe_now.clear()
            try:
                answer = await check(HealthCheckRequest(), timeout=_PROBE_SECONDS)
            except grpc.aio.AioRpcError as error:
                self._lost(error)
            else:
                if self.state is ReplicaState.UNREACHABLE:
                    log.info("the indexer at %s answers", self.address)
                serving = answer.status == HealthCheckResponse.SERVING
                self.state, self._complained = ReplicaState.READY if serving else ReplicaState.CATCHING_UP, False
            await asyncio.sleep(_PROBE_GAP_SECONDS)
            if self.state is ReplicaState.READY:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PROBE_SECONDS):
                        await self._probe_now.wait()

    def _lost(self, error: grpc.aio.AioRpcError) -> None:
        self.state = ReplicaState.UNREACHABLE
        if not self._complained:
            self._complained = True
            log.warning("cannot reach the indexer at %s: %s", self.address, error.details())

    async def _send_reports(self) -> None:
        while True:
            await self._has_reports.wait()
            request, count, size = pb.ReportRequest(), 0, 0
            while self._reports and (not count or size + len(self._reports[0]) <= _REPORT_BYTES):
                size += request.MergeFromString(self._reports.popleft())
                count += 1
            self._queued_bytes -= size
            if not self._reports:
                self._has_reports.clear()
            try:
                await self.stub.Report(request, timeout=_REPORT_SECONDS, metadata=self.metadata)
            except grpc.aio.AioRpcError as error:
                self._dropped_reports.inc(count)
                self.failed(error)
