"""The indexer's gRPC port: `warmpod.v1`, llm-d's contract, health and reflection."""

import asyncio
import time
from array import array
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TypeVar

import grpc
import msgspec
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry

from warmpod_indexer.api.messages import SERVICE, STATUS_CODES, pods_message, scores_message, unpack_ids
from warmpod_indexer.api.metrics import ApiMetrics
from warmpod_indexer.api.scoring import Scoring, check_pod_count
from warmpod_indexer.indexer import Indexer
from warmpod_indexer.prompt import MediaSpan, Prompt
from warmpod_indexer.scores import PodFilter
from warmpod_indexer.settings import IndexingSettings
from warmpod_indexer.tokens import json_limits
from warmpod_indexer.tokens.request import check_length
from warmpod_indexer.tokens.tokenizers import GroupPrompts
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.port_security import PortSecurity
from warmpod_proto.runtime.rpc import Context, Health, TokenInterceptor, grpc_listening, new_server
from warmpod_proto.runtime.tracing import Tracer
from warmpod_proto.stubs import llm_d_pb2, llm_d_pb2_grpc, warmpod_pb2_grpc
from warmpod_proto.stubs import warmpod_pb2 as pb

_LLM_D_SERVICE = llm_d_pb2.DESCRIPTOR.services_by_name["IndexerService"].full_name
_MAX_MEDIA = 10_000
_TURN_SECONDS = 0.004
_Item = TypeVar("_Item")
_INLINE_BYTES = 2**19


def serve_grpc(
    settings: IndexingSettings,
    security: PortSecurity,
    address: Address,
    scoring: Scoring,
    indexer: Indexer,
    registry: CollectorRegistry,
    tracer: Tracer | None = None,
) -> AbstractAsyncContextManager[None]:
    metrics, tokens = ApiMetrics("grpc", registry), security.admin_tokens
    guards = [TokenInterceptor(tokens, "the admin token", lambda: metrics.refusals.labels(401).inc())] if tokens else []
    server = new_server(settings.max_body_bytes, guards)
    service = _Service(settings, scoring, indexer, metrics, tracer)
    warmpod_pb2_grpc.add_IndexerServicer_to_server(service, server)
    llm_d_pb2_grpc.add_IndexerServiceServicer_to_server(service, server)
    Health([SERVICE, _LLM_D_SERVICE], scoring.ready).add_to(server)
    reflection.enable_server_reflection([SERVICE, _LLM_D_SERVICE, Health.NAME, reflection.SERVICE_NAME], server)
    return grpc_listening(server, address, "--grpc", security.grpc_tls())


class _Service(warmpod_pb2_grpc.IndexerServicer, llm_d_pb2_grpc.IndexerServiceServicer):
    def __init__(
        self, settings: IndexingSettings, scoring: Scoring, indexer: Indexer, metrics: ApiMetrics, tracer: Tracer | None
    ) -> None:
        self._settings = settings
        self._scoring = scoring
        self._indexer = indexer
        self._metrics = metrics
        self._tracer = tracer

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with self._scoring_call(f"{SERVICE}/Score", context):
            check_pod_count(len(request.pods) + len(request.also_pods))
            wanted = PodFilter(list(request.pods) or None, request.limit, list(request.also_pods))
            scores = await self._scoring.score(await self._prompts(request.prompt), wanted)
            return scores_message(scores, request.packed)

    async def ListPods(self, request: pb.ListPodsRequest, context: Context) -> pb.ListPodsResponse:
        return pods_message(await self._indexer.list_pods())

    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        try:
            prompts = [self._prompt_of_ids(routed.prompt) async for routed in _in_turns(request.routed)]
        except ApiError as error:
            await self._refuse(error, context)
        async for routed, prompt in _in_turns(zip(request.routed, prompts, strict=True)):
            self._indexer.note_routed(routed.pod, routed.rank, prompt)
        async for outcome in _in_turns(request.outcomes):
            self._indexer.note_outcome(outcome.pod, outcome.rank, outcome.predicted_tokens, outcome.reported_tokens)
        return pb.ReportResponse()

    async def GetPodScores(
        self, request: llm_d_pb2.GetPodScoresRequest, context: Context
    ) -> llm_d_pb2.GetPodScoresResponse:
        async with self._scoring_call(f"{_LLM_D_SERVICE}/GetPodScores", context):
            check_pod_count(len(request.pod_identifiers))
            prompts = await self._prompts(pb.Prompt(model=request.model_name, text=request.prompt))
            if all(prompt.estimated for prompt, _ in prompts):
                await self._scoring.score(prompts, PodFilter())  # Refuses it, unless no pod could have a score.
            best: dict[str, float] = {}
            # A pod holds blocks only in its own tokens, so its best score is that of its own group's prompt.
            for prompt in (prompt for prompt, _ in prompts if not prompt.estimated):
                for pod, score in self._indexer.llm_d_scores(prompt, request.pod_identifiers).items():
                    best[pod] = max(score, best.get(pod, score))
            answer = llm_d_pb2.GetPodScoresResponse()
            for pod, score in best.items():
                answer.scores.add(pod=pod, score=score)
            return answer

    @asynccontextmanager
    async def _scoring_call(self, name: str, context: Context) -> AsyncIterator[None]:
        started = time.perf_counter()
        try:
            with self._tracer.start(name, _traceparent(context)) if self._tracer else nullcontext():
                yield
        except ApiError as error:
            await self._refuse(error, context)
        self._metrics.score_seconds.observe(time.perf_counter() - started)

    async def _refuse(self, error: ApiError, context: Context) -> None:
        self._metrics.refusals.labels(error.status).inc()
        await context.abort(STATUS_CODES.get(error.status, grpc.StatusCode.UNKNOWN), error.message)

    async def _prompts(self, message: pb.Prompt) -> GroupPrompts:
        kind = message.WhichOneof("content")
        if kind not in ("text", "body"):
            return [(self._prompt_of_ids(message), None)]
        if message.ByteSize() <= _INLINE_BYTES:
            body = self._json_body(message)
        else:
            body = await asyncio.to_thread(self._json_body, message)
        prompts, _ = await self._scoring.read_prompts(body)
        return prompts

    def _json_body(self, message: pb.Prompt) -> bytes:
        given = {name: value for name in ("model", "cache_salt") if (value := getattr(message, name))}
        if message.HasField("text"):
            return msgspec.json.encode({"prompt": message.text} | given)
        return msgspec.json.encode(json_limits.raw_fields(message.body.encode(), self._settings.max_json_depth) | given)

    def _prompt_of_ids(self, message: pb.Prompt) -> Prompt:
        if not message.model:
            raise ApiError(400, "`model` must name a model.")
        if message.HasField("token_ids"):
            check_length(len(message.token_ids.ids), self._settings)
            tokens = array("Q", message.token_ids.ids)
        elif message.HasField("packed_token_ids"):
            try:
                tokens = unpack_ids(message.packed_token_ids)
            except ValueError:
                raise ApiError(400, "`packed_token_ids` must hold 8 bytes for each token.") from None
            check_length(len(tokens), self._settings)
        else:
            raise ApiError(400, "The prompt has no content: set `token_ids`, or for a score `text` or `body`.")
        if len(message.media) > _MAX_MEDIA:
            raise ApiError(400, f"A prompt holds at most {_MAX_MEDIA:,} media spans.")
        media = tuple(MediaSpan(span.identifier, span.offset, span.length) for span in message.media)
        if any(span.offset + span.length > len(tokens) for span in media):
            raise ApiError(400, "Media spans must lie within the prompt.")
        return Prompt(message.model, tokens, message.cache_salt or None, media)


def _traceparent(context: Context) -> str | None:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == "traceparent"), None)


async def _in_turns(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    """Lets other calls run during a long report."""
    deadline = time.monotonic() + _TURN_SECONDS
    for item in items:
        yield item
        if time.monotonic() > deadline:
            await asyncio.sleep(0)
            deadline = time.monotonic() + _TURN_SECONDS
