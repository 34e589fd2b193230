"""What a request loses, and whether it may be split, on a fleet with roles."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec

from warmpod_indexer import engines
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.tokens.request import Api, InferenceRequest
from warmpod_proto.runtime.errors import ApiError
from warmpod_router.lifecycle.context import RequestContext
from warmpod_router.protocol import bodies
from warmpod_router.protocol.routes import BodyKind

PREFILLER_HEADER = "x-prefiller-host-port"
"""Tells llm-d's sidecar, in front of a decode pod, where to have the request prefilled."""

_SIDECAR_HEADERS = (
    "prefiller-host-port",
    "encoder-hosts-ports",
    "kv-cache-source-host-port",
    "data-parallel-host-port",
)
_HEADERS = (*engines.TRANSFER_HEADERS, *[prefix + name for prefix in ("x-", "x-llm-d-") for name in _SIDECAR_HEADERS])
_WITHOUT_FIELDS = dict.fromkeys(engines.TRANSFER_FIELDS, msgspec.UNSET)


async def remove_own_transfer(
    context: RequestContext, headers: Mapping[str, str], parsed: InferenceRequest | None
) -> None:
    """A client's own parameters would have a pod dial any host, and read another request's blocks."""
    if sent := [name for name in _HEADERS if name in headers]:
        context.caller = replace(context.caller, hidden_headers=(*context.caller.hidden_headers, *sent))
    if context.route.body is BodyKind.JSON or (parsed and not engines.TRANSFER_FIELDS.isdisjoint(parsed.fields)):
        context.body = await bodies.off_loop_if_large(bodies.with_fields, context.body, _WITHOUT_FIELDS)
        if parsed:
            parsed.body = context.body
            for name in engines.TRANSFER_FIELDS:
                parsed.fields.pop(name, None)


def decide_may_split(context: RequestContext, parsed: InferenceRequest, fleet: Fleet) -> None:
    """Raises `ApiError` if the request must be served whole, and no pod can do that."""
    request = context.request
    if engines.can_split(parsed):
        # Both legs of a response get its id, and two requests with one id could get each other's blocks.
        has_own_id = parsed.api is Api.RESPONSES and parsed.fields.get("request_id") is not None
        request.may_split = not has_own_id and (request.max_tokens is None or request.max_tokens > 1)
        return
    answering = [pod for pod in fleet.serving(request.model) if pod.spec.role != "prefill"]
    request.excluded = frozenset([pod.id for pod in answering if pod.engine.role and not pod.engine.can_split(parsed)])
    if answering and len(request.excluded) == len(answering):
        message = "This model's decode pods do not compute the prompt, and so cannot give its log probabilities."
        raise ApiError(400, message, code="unsupported_parameter")
