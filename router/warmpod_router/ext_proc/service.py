"""One gRPC stream for each request that passes the gateway."""

import math
import re
from collections.abc import AsyncIterator, Callable, Iterable

import grpc

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.rpc import Context, Health, new_server
from warmpod_proto.stubs import ext_proc_pb2 as pb
from warmpod_proto.stubs.ext_proc_pb2_grpc import ExternalProcessorServicer, add_ExternalProcessorServicer_to_server
from warmpod_router.bodies import body_too_large
from warmpod_router.ext_proc import replies
from warmpod_router.ext_proc.answer import AnswerReader
from warmpod_router.ext_proc.endpoints import Endpoints, canonical
from warmpod_router.failures import Failure, stalled_client
from warmpod_router.flight import RANK_HEADER, Flight
from warmpod_router.picker import Picker
from warmpod_router.request_ids import REQUEST_ID_HEADER, request_id
from warmpod_router.routes import HEALTH, MODELS, ROUTES, no_such_route
from warmpod_router.settings import RouterSettings
from warmpod_router.tenants import KEY_HEADERS, Door
from warmpod_router.watchdog import Stalled, Watchdog

_SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
_MESSAGE_OVERHEAD_BYTES = 2**20
# Engines answer every path that starts with /metrics, so no prefix may hold that.
_PREFIXED_PATH = re.compile(r"(?!.*/metrics)(?:/\w[\w.-]*){1,8}(/v1/[a-z_/]+)", re.ASCII)
_SUBSET = ("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset")
_SERVED = (replies.LB_NAMESPACE, "x-gateway-destination-endpoint-served")


class EndpointPicker(ExternalProcessorServicer):
    def __init__(
        self,
        settings: RouterSettings,
        fleet: Fleet,
        door: Door,
        picker: Picker,
        endpoints: Endpoints,
        watchdog: Watchdog,
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._door = door
        self._picker = picker
        self._endpoints = endpoints
        self._watchdog = watchdog

    async def Process(self, messages: AsyncIterator[pb.ProcessingRequest], context: Context) -> None:  # type: ignore[override]
        first = await anext(messages, None)
        if first is None:
            return
        if not first.HasField("request_headers"):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "set request_header_mode to SEND")
        headers = replies.read_headers(first.request_headers)
        method, path = headers.get(":method", "POST"), headers.get(":path", "").partition("?")[0]
        route = _route(method, path)
        if route is None:
            await context.write(replies.refusal(no_such_route(method, path), {}))
            return
        flight = self._picker.begin(
            route, request_id(headers.get(REQUEST_ID_HEADER)), headers.get("traceparent"), headers.get("tracestate")
        )
        last_replies: Iterable[pb.ProcessingResponse]
        try:
            await _send(context, await self._route_request(flight, first, headers, messages))
            last_replies = await self._follow_answer(flight, first, messages, context)
        except ApiError as error:
            flight.refuse(error)
            last_replies = [replies.refusal(error, flight.answer_headers())]
        except _GatewayLeft:
            return
        except Exception:
            flight.status = 500
            raise
        finally:
            self._picker.end(flight)
        await _send(context, last_replies)

    async def _route_request(
        self,
        flight: Flight,
        first: pb.ProcessingRequest,
        headers: dict[str, str],
        messages: AsyncIterator[pb.ProcessingRequest],
    ) -> list[pb.ProcessingResponse]:
        """The headers are answered only once the whole body has come, as the choice goes into them."""
        _check_modes(first)
        salt_key = self._door.admit(headers.get("authorization"), headers.get("x-api-key"))
        self._picker.check_room()
        subset, last = _metadata(first, *_SUBSET), first
        try:
            with self._watchdog.watch(self._settings.client_timeout) as watch:
                chunks, size = [], 0
                while not _ends_request(last):
                    last = await _next(messages)
                    watch.quiet = 0.0
                    chunks.append(last.request_body.body)
                    size += len(chunks[-1])
                    if size > self._settings.max_body_bytes:
                        raise body_too_large(self._settings.max_body_bytes)
                watch.limit = math.inf
                flight.body = b"".join(chunks)
                subset = _metadata(last, *_SUBSET) if subset is None else subset
                await self._picker.place(flight, salt_key, headers.get(RANK_HEADER), self._endpoints.within(subset))
        except Stalled as stall:
            raise stalled_client(stall) from None
        sent = [self._destination(flight, edited=len(flight.body) != size and "content-length" in headers)]
        if last is not first:
            sent += replies.request_body(flight.body, is_last=last.HasField("request_body"))
        if last.HasField("request_trailers"):
            sent.append(replies.request_trailers())
        flight.body = b""
        return sent

    def _destination(self, flight: Flight, edited: bool) -> pb.ProcessingResponse:
        placement, pods = flight.placed, self._fleet.pods
        # A rank header that suits the chosen pod could be out of range on a fallback with fewer ranks.
        ranks = self._picker.dispatch.ranks
        others = [pods[name] for name in placement.ticket.fallbacks if ranks.get(name, 0) > placement.ticket.rank]
        chosen = [placement.pod, *others[: self._settings.ext_proc_fallbacks]]
        headers, removed = flight.request_headers(), ["accept-encoding"]
        if edited:
            headers["content-length"] = str(len(flight.body))
        if self._door.checks_keys:
            if self._fleet.api_key:
                headers["authorization"] = f"Bearer {self._fleet.api_key}"
            removed += (name for name in KEY_HEADERS if name not in headers)
        return replies.destination(",".join(filter(None, map(self._endpoints.of, chosen))), headers, removed)

    async def _follow_answer(
        self,
        flight: Flight,
        first: pb.ProcessingRequest,
        messages: AsyncIterator[pb.ProcessingRequest],
        context: Context,
    ) -> Iterable[pb.ProcessingResponse]:
        """Returns the last replies unsent, so that the load is released before the client sees the end."""
        reader = AnswerReader(flight, sees_body=not _skips_response_body(first))
        try:
            while True:
                message = await _next(messages)
                match message.WhichOneof("request"):
                    case "response_body":
                        chunk = message.response_body
                        reader.feed(chunk.body)
                        sent = replies.response_body(chunk.body, is_last=chunk.end_of_stream)
                        is_last = chunk.end_of_stream
                    case "response_headers":
                        self._note_served(flight, message)
                        reader.start(replies.read_headers(message.response_headers))
                        sent = iter([replies.response_headers(flight.answer_headers())])
                        is_last = message.response_headers.end_of_stream
                    case "response_trailers":
                        sent, is_last = iter([replies.response_trailers()]), True
                    case _:
                        continue
                if is_last:
                    reader.complete = True
                    return sent
                await _send(context, sent)
        finally:
            reader.close()

    def _note_served(self, flight: Flight, message: pb.ProcessingRequest) -> None:
        served = _metadata(message, *_SERVED)
        if served and self._endpoints.of(flight.placed.pod) not in served:
            pod = self._endpoints.pod_at(min(served))
            if pod is not None:
                flight.fail(Failure("connect", ApiError(503, "The gateway passed it over.")))
                self._picker.follow(flight, pod)


def ext_proc_server(service: EndpointPicker, ready: Callable[[], bool], max_body_bytes: int) -> grpc.aio.Server:
    # A gateway may send a whole body as one message.
    server = new_server(max_body_bytes + _MESSAGE_OVERHEAD_BYTES)
    add_ExternalProcessorServicer_to_server(service, server)
    Health([_SERVICE], ready).add_to(server)
    return server


class _GatewayLeft(Exception):
    pass


async def _next(messages: AsyncIterator[pb.ProcessingRequest]) -> pb.ProcessingRequest:
    message = await anext(messages, None)
    if message is None:
        raise _GatewayLeft
    return message


async def _send(context: Context, messages: Iterable[pb.ProcessingResponse]) -> None:
    for message in messages:
        await context.write(message)


def _route(method: str, path: str) -> str | None:
    """The gateway forwards the client's own spelling of a path, so only the exact one is let through.

    But Envoy rewrites a path after its filters, so a route's prefix is still there, as in /team-a/v1/completions.
    """
    if prefixed := _PREFIXED_PATH.fullmatch(path):
        path = prefixed[1]
    if method == "POST":
        return path if path in ROUTES else None
    return path if method in ("GET", "HEAD") and path in (MODELS, HEALTH) else None


def _ends_request(message: pb.ProcessingRequest) -> bool:
    return (
        message.request_headers.end_of_stream
        or message.request_body.end_of_stream
        or message.HasField("request_trailers")
    )


def _skips_response_body(first: pb.ProcessingRequest) -> bool:
    return first.HasField("protocol_config") and first.protocol_config.response_body_mode == pb.NONE


def _check_modes(first: pb.ProcessingRequest) -> None:
    """In any other mode, picker and gateway would wait for each other. Older gateways do not state theirs."""
    modes = first.protocol_config
    if first.HasField("protocol_config") and (
        modes.request_body_mode != pb.FULL_DUPLEX_STREAMED
        or modes.response_body_mode not in (pb.FULL_DUPLEX_STREAMED, pb.NONE)
    ):
        raise ApiError(
            500,
            "The gateway's ext_proc filter needs request_body_mode FULL_DUPLEX_STREAMED, "
            "and response_body_mode FULL_DUPLEX_STREAMED or NONE.",
            code="gateway_misconfigured",
        )


def _metadata(message: pb.ProcessingRequest, namespace: str, key: str) -> frozenset[str] | None:
    """The endpoints under a key, given as a list or as one text with commas. None if the key is absent."""
    namespaces = message.metadata_context.filter_metadata
    if namespace not in namespaces or key not in namespaces[namespace].fields:
        return None
    value = namespaces[namespace].fields[key]
    texts = [item.string_value for item in value.list_value.values] or value.string_value.split(",")
    return frozenset(canonical(text) for text in texts if text)
