"""Scores from indexers in other processes."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import grpc
from prometheus_client import CollectorRegistry, Counter, Gauge

from warmpod_indexer.api.messages import prompt_message, read_packed_scores, read_pods
from warmpod_indexer.client.replica import Replica, ReplicaState
from warmpod_indexer.discovery.dns import follow_name
from warmpod_indexer.pods import PodSpec
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import PodStatus, ScorerUnavailable
from warmpod_indexer.scores import PodScore, best_pods
from warmpod_indexer.settings import RemoteSettings
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.rpc import bearer
from warmpod_proto.runtime.security import read_secret
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_proto.runtime.tracing import current_span
from warmpod_proto.stubs import warmpod_pb2 as pb

log = ThrottledLog(__name__)

_LOOK_UP_SECONDS = 2.0
_LIST_SECONDS = 2.0
_Answer = TypeVar("_Answer")


class RemoteScorer:
    """Asks one replica, within a deadline, and tells every replica what was routed."""

    def __init__(
        self, settings: RemoteSettings, registry: CollectorRegistry, reloader: Reloader[Any] | None = None
    ) -> None:
        self._settings = settings
        self._addresses: dict[Address, list[Address]] = {}
        self._replicas: dict[Replica, asyncio.Task[None]] = {}
        self._tasks = BackgroundTasks()
        self._errors = Counter(
            "warmpod_remote_errors", "Failed calls to a remote indexer, by gRPC code.", ["code"], registry=registry
        )
        self._dropped_reports = Counter(
            "warmpod_remote_reports_dropped", "Reports that a replica never got.", registry=registry
        )
        Gauge("warmpod_remote_replicas", "Indexer replicas that answer.", registry=registry).set_function(
            lambda: len(self._usable())
        )
        reloader, tls, flag = reloader or Reloader(settings), settings.indexer_tls(), "--indexer-token-file"
        reloader.follow(flag, lambda: read_secret(settings.indexer_token_file, flag), self._set_token)
        reloader.follow("--indexer-ca-file", lambda: tls.grpc() if tls else None, self._set_credentials)

    async def __aenter__(self) -> Self:
        await self._tasks.__aenter__()
        for name in dict.fromkeys(self._settings.indexer):
            self._tasks.start(follow_name(PodSpec(name), _LOOK_UP_SECONDS, partial(self._found, name)))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.__aexit__()

    def ready(self) -> bool:
        return any(replica.state is ReplicaState.READY for replica in self._replicas)

    async def score(
        self, prompt: Prompt, pods: Collection[str] | None = None, limit: int | None = None, also: Collection[str] = ()
    ) -> list[PodScore]:
        if pods is not None and not pods:
            return []
        request = pb.ScoreRequest(
            prompt=prompt_message(prompt), pods=pods, packed=True, limit=limit or 0, also_pods=also
        )
        span = current_span()
        metadata = (*self._metadata, ("traceparent", span.traceparent)) if span else self._metadata
        answer = await self._ask(
            lambda replica, left: replica.stub.Score(request, timeout=left, metadata=metadata),
            self._settings.indexer_timeout,
        )
        scores = read_packed_scores(answer).pods
        # An older indexer ignores the limit.
        return best_pods(scores, limit, also) if limit and len(scores) > limit + len(also) else scores

    async def list_pods(self) -> list[PodStatus]:
        answer = await self._ask(
            lambda replica, left: replica.stub.ListPods(pb.ListPodsRequest(), timeout=left, metadata=self._metadata),
            max(_LIST_SECONDS, self._settings.indexer_timeout),
        )
        return read_pods(answer)

    def note_routed(self, pod: str, rank: int, prompt: Prompt) -> None:
        if prompt.reads_cache and not prompt.estimated:
            self._report(pb.ReportRequest(routed=[pb.Routed(pod=pod, rank=rank, prompt=prompt_message(prompt))]))

    def note_outcome(self, pod: str, rank: int, predicted: int, reported: int) -> None:
        if 0 <= reported < 2**64:
            outcome = pb.Outcome(pod=pod, rank=rank, predicted_tokens=predicted, reported_tokens=reported)
            self._report(pb.ReportRequest(outcomes=[outcome]))

    def _report(self, request: pb.ReportRequest) -> None:
        encoded = request.SerializeToString()
        for replica in self._replicas:
            replica.report(encoded)

    async def _ask(self, call: Callable[[Replica, float], Awaitable[_Answer]], seconds: float) -> _Answer:
        deadline, cause = time.monotonic() + seconds, "no indexer answers"
        for replica in self._usable():
            if (left := deadline - time.monotonic()) <= 0:
                break
            try:
                return await call(replica, left)
            except grpc.aio.AioRpcError as error:
                cause = f"the indexer at {replica.address} gave {error.code().name}: {error.details()}"
                self._errors.labels(error.code().name.lower()).inc()
                replica.failed(error)
                log.warning("%s", cause)
            except asyncio.CancelledError:
                task = asyncio.current_task()
                if task is None or task.cancelling():
                    raise
                # Not this request's cancellation: the replica left its name, and its channel was closed.
        raise ScorerUnavailable(cause)

    def _usable(self) -> list[Replica]:
        """The ready ones first, in random order to spread the work."""
        replicas = [replica for replica in self._replicas if replica.state is not ReplicaState.UNREACHABLE]
        return sorted(replicas, key=lambda replica: (-replica.state, random.random()))

    def _set_token(self, token: str | None) -> None:
        self._metadata = bearer(token)
        for replica in self._replicas:
            replica.metadata = self._metadata

    def _set_credentials(self, credentials: grpc.ChannelCredentials | None) -> None:
        self._credentials = credentials
        for replica in self._replicas:
            replica.renew(credentials)

    def _found(self, name: Address, found: Sequence[PodSpec]) -> None:
        self._addresses[name] = [spec.address for spec in found]
        wanted = {address: name for name, addresses in self._addresses.items() for address in addresses}
        for replica in list(self._replicas):
            if wanted.pop(replica.address, None) is None:
                self._replicas.pop(replica).cancel()
        for address, its_name in wanted.items():
            replica = Replica(its_name, address, self._credentials, self._metadata, self._dropped_reports)
            self._replicas[replica] = self._tasks.start(replica.run())
