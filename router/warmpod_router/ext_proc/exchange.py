"""Has a gateway move one request's bytes, over one gRPC stream."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from itertools import chain

import grpc

from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.rpc import Context
from warmpod_proto.stubs import ext_proc_pb2 as pb
from warmpod_router.ext_proc import replies
from warmpod_router.ext_proc.endpoints import Endpoints, canonical
from warmpod_router.ext_proc.sampling import MODE_OVERRIDE, StreamSample
from warmpod_router.lifecycle.context import CLIENT_LEFT, LONGEST_DOCUMENT_BYTES, Leg, RequestContext
from warmpod_router.lifecycle.roles import PREFILLER_HEADER
from warmpod_router.lifecycle.verdict import unreachable
from warmpod_router.protocol.cors import ALLOW_ORIGIN
from warmpod_router.protocol.routes import BodyKind

Messages = AsyncIterator[pb.ProcessingRequest]
_SUBSET = ("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset")
_SERVED = (replies.LB_NAMESPACE, "x-gateway-destination-endpoint-served")
_LONGEST_KEPT_BYTES = 16 * 1024


class GatewayLeft(asyncio.CancelledError):
    """The gateway has closed its side of the stream. For the request, that is the same as a cancelled stream."""


class GatewayExchange:
    fallbacks = 0
    may_read_whole_body = True
    sends_prefills = False

    def __init__(
        self,
        first: pb.ProcessingRequest,
        messages: Messages,
        stream: Context,
        endpoints: Endpoints,
        sample: StreamSample | None,
    ) -> None:
        """`sample` is given where the gateway lets the picker choose which bodies it sees."""
        self.headers: Mapping[str, str] = replies.read_headers(first.request_headers)
        self._messages, self._stream, self._endpoints = messages, stream, endpoints
        self._last = first
        self._subset = _metadata(first, *_SUBSET)
        self._sent = False
        self._unsent: list[Iterable[pb.ProcessingResponse]] = []
        self._complete = self._has_body = False
        self._sees_answer = not first.HasField("protocol_config") or first.protocol_config.response_body_mode != pb.NONE
        self._sample = sample
        if sample is not None and not first.request_headers.end_of_stream:
            self._unsent.append([pb.ProcessingResponse(mode_override=replies.body_modes(with_answer=False))])

    def accept(self) -> None:
        if self._sample is not None:
            _check_modes_to_override(self._last.protocol_config)
        elif self._last.HasField("protocol_config"):
            _check_modes(self._last.protocol_config)

    async def read(self) -> bytes:
        while not _ends_request(self._last):
            await self._receive()
            self._subset = _metadata(self._last, *_SUBSET) if self._subset is None else self._subset
            if chunk := self._last.request_body.body:
                if len(chunk) > _LONGEST_KEPT_BYTES:  # Only a new message frees the old one's memory.
                    self._last = pb.ProcessingRequest(request_body=pb.HttpBody(end_of_stream=_ends_request(self._last)))
                return chunk
        return b""

    def sees_tokens(self, context: RequestContext) -> bool:
        if self._sample is not None and not self._sent:
            # A tenant is charged by its usage, and a stored response is found again by its id.
            self._sees_answer = bool(context.request.tenant) or context.is_stored or self._sample.join(self)
        return self._sees_answer

    def reachable(self) -> frozenset[str] | None:
        return self._endpoints.pods_within(self._subset)

    def refuse(self, context: RequestContext, error: ApiError) -> None:
        self._unsent = [[replies.refusal(error, context.route.name, context.answer_headers())]]

    async def flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        try:
            for reply in chain.from_iterable(unsent):
                await self._stream.write(reply)
        except grpc.aio.InternalError:  # A write can fail before gRPC cancels the task.
            raise GatewayLeft from None

    async def send(self, context: RequestContext, leg: Leg) -> None:
        """The gateway does its own retries. So a second leg only follows it to the fallback that it has used."""
        if not self._sent:
            self._sent = True
            self._name_destination(context, leg)
            await self.flush()
            context.memory.resize(context.memory.size - len(context.body))
            context.body = leg.body = b""
            while not self._last.HasField("response_headers"):
                await self._receive()
        headers = replies.read_headers(self._last.response_headers)
        status = headers.get(":status", "")
        leg.answered(int(status) if len(status) == 3 and status.isdecimal() else 200, headers.get("content-type", ""))
        served, self._subset = _metadata(self._last, *_SERVED), frozenset()
        if served and self._endpoints.of(leg.pod.id) not in served and self._endpoints.pods_within(served):
            leg.failure, self._subset = unreachable("the gateway passed it over"), served
            return
        self._take(context, leg)
        # The verdict needs a stream's first output, or the start of a document.
        while self._sees_answer and not self._complete and (leg.events.is_open if leg.events else not self._has_body):
            await self._receive()
            self._take(context, leg)
            if context.is_replayed and self._has_body:
                break

    async def send_prefill(self, context: RequestContext, leg: Leg) -> None:
        raise NotImplementedError("a gateway sends a request to one pod")

    async def relay(self, context: RequestContext, leg: Leg) -> None:
        """Leaves the last reply unsent, so that the load is released before the client sees the end."""
        if self._last.HasField("response_headers") and not self._unsent:
            self._take(context, leg)
        try:
            while not self._complete:
                await self._receive()
                self._take(context, leg)
        except asyncio.CancelledError:
            if context.status == 200 and self._sees_answer and not (leg.events and leg.events.concluded()):
                context.status = CLIENT_LEFT
            raise

    def _name_destination(self, context: RequestContext, leg: Leg) -> None:
        """Replies to the request's headers, which had to wait for the choice, and gives its body back."""
        headers, last = context.request_headers(leg), self._last
        if leg.prefill:
            headers[PREFILLER_HEADER] = self._endpoints.of(leg.prefill.pod.id) or leg.prefill.pod.id
        if "content-length" in self.headers:
            headers["content-length"] = str(len(leg.body))
        removed = [
            name
            for name in ("accept-encoding", "content-encoding", *context.caller.hidden_headers)
            if name not in headers
        ]
        chosen = map(self._endpoints.of, (leg.pod.id, *leg.assignment.fallbacks))
        self._unsent.append([replies.destination(",".join(filter(None, chosen)), headers, removed)])
        if not last.HasField("request_headers"):
            parts = replies.body_parts(leg.body, is_last=last.HasField("request_body"))
            self._unsent.append(pb.ProcessingResponse(request_body=part) for part in parts)
        if last.HasField("request_trailers"):
            self._unsent.append([pb.ProcessingResponse(request_trailers=pb.TrailersResponse())])

    def _take(self, context: RequestContext, leg: Leg) -> None:
        """Reads the latest part of the answer, and prepares the reply that passes it on."""
        match (message := self._last).WhichOneof("request"):
            case "response_headers":
                # Engines allow every origin by default.
                removed = [ALLOW_ORIGIN] if context.cors_headers and ALLOW_ORIGIN not in context.cors_headers else []
                reply = replies.response_headers(context.answer_headers(), removed)
                if self._sample is not None and (self._sees_answer or leg.events is None):
                    self._sees_answer = True
                    reply.mode_override.CopyFrom(replies.body_modes(with_answer=True))
                self._unsent.append([reply])
                self._complete = message.response_headers.end_of_stream
            case "response_body":
                data, self._complete = message.response_body.body, message.response_body.end_of_stream
                self._has_body = True
                parts = replies.body_parts(data, is_last=self._complete)
                self._unsent.append(pb.ProcessingResponse(response_body=part) for part in parts)
                if leg.events is not None:
                    if leg.events.feed(data) and leg.events.has_output and leg.first_output_at is None:
                        leg.first_output_at = time.monotonic()
                elif (
                    # The verdict needs the start of any answer, and the usage needs all of it.
                    (context.route.body is BodyKind.PROMPT or leg.request.tenant or not leg.document)
                    and len(leg.document) < LONGEST_DOCUMENT_BYTES
                    and context.memory.try_add(len(data))
                ):
                    leg.document += data
            case "response_trailers":
                self._unsent.append([pb.ProcessingResponse(response_trailers=pb.TrailersResponse())])
                self._complete = True

    async def _receive(self) -> None:
        await self.flush()
        if (message := await anext(self._messages, None)) is None:
            raise GatewayLeft
        self._last = message


def _check_modes(modes: pb.ProtocolConfiguration) -> None:
    """In any other mode, picker and gateway would wait for each other. Older gateways do not state theirs."""
    duplex = pb.FULL_DUPLEX_STREAMED
    if modes.request_body_mode != duplex or modes.response_body_mode not in (duplex, pb.NONE):
        raise ApiError(
            500,
            "The gateway's ext_proc filter needs request_body_mode FULL_DUPLEX_STREAMED, "
            "and response_body_mode FULL_DUPLEX_STREAMED or NONE.",
            code="gateway_misconfigured",
        )


def _check_modes_to_override(modes: pb.ProtocolConfiguration) -> None:
    """Envoy ignores an override of a filter that has a full-duplex mode of its own."""
    if modes.request_body_mode != pb.NONE or modes.response_body_mode != pb.NONE:
        message = f"With {MODE_OVERRIDE}, the gateway's ext_proc filter needs both body modes to be NONE."
        raise ApiError(500, message, code="gateway_misconfigured")


def _ends_request(message: pb.ProcessingRequest) -> bool:
    ends = message.request_headers.end_of_stream or message.request_body.end_of_stream
    return ends or message.HasField("request_trailers")


def _metadata(message: pb.ProcessingRequest, namespace: str, key: str) -> frozenset[str] | None:
    """The endpoints under a key, given as a list or as one text with commas. None if the key is absent."""
    namespaces = message.metadata_context.filter_metadata
    if namespace not in namespaces or key not in namespaces[namespace].fields:
        return None
    value = namespaces[namespace].fields[key]
    texts = [item.string_value for item in value.list_value.values] or value.string_value.split(",")
    return frozenset(canonical(text) for text in texts if text)
