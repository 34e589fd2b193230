"""The picker's messages to the gateway."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.stubs import ext_proc_pb2 as pb

LB_NAMESPACE = "envoy.lb"
DESTINATION = "x-gateway-destination-endpoint"
# Gateways take a body back in chunks of under 64 KiB.
_CHUNK_BYTES = 62_000


def read_headers(message: pb.HttpHeaders) -> dict[str, str]:
    """Where a name comes twice, the first counts, as it does for the engines."""
    headers = reversed(message.headers.headers)
    return {header.key.lower(): header.value or header.raw_value.decode(errors="replace") for header in headers}


def destination(endpoints: str, headers: Mapping[str, str], removed: Sequence[str]) -> pb.ProcessingResponse:
    reply = pb.ProcessingResponse()
    common = reply.request_headers.response
    _set_headers(common.header_mutation, {DESTINATION: endpoints, **headers})
    common.header_mutation.remove_headers.extend(removed)
    common.clear_route_cache = True
    reply.dynamic_metadata.update({LB_NAMESPACE: {DESTINATION: endpoints}})
    return reply


def body_parts(body: bytes, *, is_last: bool) -> Iterator[pb.PhaseResponse]:
    for start in range(0, max(1, len(body)), _CHUNK_BYTES):
        part = pb.PhaseResponse()
        chunk = part.response.body_mutation.streamed_response
        chunk.body = body[start : start + _CHUNK_BYTES]
        chunk.end_of_stream = is_last and start + _CHUNK_BYTES >= len(body)
        yield part


def response_headers(headers: Mapping[str, str], removed: Sequence[str]) -> pb.ProcessingResponse:
    reply = pb.ProcessingResponse()
    _set_headers(reply.response_headers.response.header_mutation, headers)
    reply.response_headers.response.header_mutation.remove_headers.extend(removed)
    return reply


def body_modes(*, with_answer: bool) -> pb.ProcessingMode:
    return pb.ProcessingMode(
        request_body_mode=pb.FULL_DUPLEX_STREAMED,
        response_body_mode=pb.FULL_DUPLEX_STREAMED if with_answer else pb.NONE,
        request_trailer_mode=pb.ProcessingMode.SEND,
        response_trailer_mode=pb.ProcessingMode.SEND,
    )


def immediate(status: int, body: object | None, headers: Mapping[str, str]) -> pb.ProcessingResponse:
    reply = pb.ProcessingResponse()
    answer = reply.immediate_response
    answer.status.code = status
    if body is not None:
        answer.body, headers = msgspec.json.encode(body), {"content-type": "application/json", **headers}
    _set_headers(answer.headers, headers)
    return reply


def refusal(error: ApiError, path: str, headers: Mapping[str, str]) -> pb.ProcessingResponse:
    reply = immediate(error.status, error.body(path), {**error.headers, **headers})
    reply.immediate_response.details = f"warmpod_{error.code or error.status}"
    return reply


def _set_headers(mutation: pb.HeaderMutation, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        mutation.set_headers.add(
            header=pb.HeaderValue(key=name.lower(), raw_value=value.encode()),
            append_action=pb.HeaderValueOption.OVERWRITE_OR_ADD,
        )
