"""Between the indexer's own types and the messages of `warmpod.v1`."""

import sys
from array import array
from collections.abc import Iterable

import grpc
import msgspec

from warmpod_indexer.prompt import Prompt, TokenIds
from warmpod_indexer.scorer import PodStatus
from warmpod_indexer.scores import PodScore, PodState, Scores
from warmpod_proto.stubs import warmpod_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Indexer"].full_name
STATUS_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.FAILED_PRECONDITION,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
"""The gRPC code of each HTTP status that the API answers with."""

_STATE_NUMBERS = {state: pb.PodState.Value(f"POD_STATE_{state.name}") for state in PodState}
_STATES = {number: state for state, number in _STATE_NUMBERS.items()}
_unpack_scores = msgspec.msgpack.Decoder(list[PodScore]).decode


def pack_ids(ids: Iterable[int]) -> bytes:
    packed = array("Q", ids)
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tobytes()


def unpack_ids(packed: bytes) -> TokenIds:
    """Raises `ValueError` unless the length is a multiple of 8."""
    ids = array("Q", packed)
    if sys.byteorder == "big":
        ids.byteswap()
    return ids


def prompt_message(prompt: Prompt) -> pb.Prompt:
    if prompt.estimated or not prompt.reads_cache:
        # With no ids, each pod answers with its state and no hit.
        return pb.Prompt(model=prompt.model, packed_token_ids=b"")
    return pb.Prompt(
        model=prompt.model,
        packed_token_ids=pack_ids(prompt.tokens),
        cache_salt=prompt.salt or "",
        media=[pb.MediaSpan(**span._asdict()) for span in prompt.media],
    )


def scores_message(scores: Scores, packed: bool) -> pb.ScoreResponse:
    answer = pb.ScoreResponse(prompt_tokens=scores.prompt_tokens)
    if packed:
        answer.packed_pods = msgspec.msgpack.encode(scores.pods)
    else:
        for score in scores.pods:
            answer.pods.add(**msgspec.structs.asdict(score) | {"state": _STATE_NUMBERS[score.state]})
    return answer


def read_packed_scores(answer: pb.ScoreResponse) -> Scores:
    return Scores(answer.prompt_tokens, _unpack_scores(answer.packed_pods))


def pods_message(pods: Iterable[PodStatus]) -> pb.ListPodsResponse:
    answer = pb.ListPodsResponse()
    for pod in pods:
        answer.pods.add(**msgspec.structs.asdict(pod) | {"state": _STATE_NUMBERS[pod.state]})
    return answer


def read_pods(answer: pb.ListPodsResponse) -> list[PodStatus]:
    return [
        PodStatus(
            pod=pod.pod,
            rank=pod.rank,
            state=_STATES.get(pod.state, PodState.PARTIAL),
            seq=pod.seq if pod.HasField("seq") else None,
            healthy=pod.healthy if pod.HasField("healthy") else None,
            engine=pod.engine,
            engine_version=pod.engine_version,
            role=pod.role or "both",
            cause=pod.cause,
            remedy=pod.remedy,
            models=list(pod.models),
            adapters=list(pod.adapters),
            blocks=pod.blocks,
            block_size=pod.block_size if pod.HasField("block_size") else None,
        )
        for pod in answer.pods
    ]
