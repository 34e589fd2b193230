"""The changes to a body that depend on the pod that it goes to."""

from warmpod_indexer.engines.handshake import BodyChanges
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_router.lifecycle.context import Leg, RequestContext
from warmpod_router.live.responses import ResponseDirectory
from warmpod_router.protocol import bodies


async def write_body(context: RequestContext, leg: Leg, fleet: Fleet, handshake: BodyChanges | None = None) -> None:
    changes, fallbacks = _changes_for(leg.pod, context), leg.assignment.fallbacks
    if context.is_stored and (stored_as := response_id(context, leg)):
        changes["request_id"] = stored_as
    if handshake:
        changes |= handshake
    # A gateway sends a fallback the same body, so only a pod that needs the same changes can be one.
    fallbacks[:] = [pod for pod in fallbacks if pod in fleet.pods and _changes_for(fleet.pods[pod], context) == changes]
    if changes and context.body:
        context.memory.resize(context.memory.size + len(context.body) * (len(context.legs) == 1))
        leg.body = await bodies.off_loop_if_large(bodies.with_fields, context.body, changes)
    else:
        leg.body = context.body


def response_id(context: RequestContext, leg: Leg) -> str | None:
    """A new id that names the leg's pod, if that may store the response."""
    if not context.is_stored or context.keeps_own_id:
        return None
    model, identity = context.request.model or "", context.caller.identity
    return ResponseDirectory.new_id(leg.pod.id, leg.assignment.rank, model, identity)


def _changes_for(pod: Pod, context: RequestContext) -> dict[str, object]:
    changes: dict[str, object] = {}
    if (adapter := context.request.adapter) and context.own_model and pod.models:
        name = pod.engine.adapter_model(pod.models.names[0], adapter)
        if name and name != context.own_model:
            changes["model"] = name
    if (tenant := context.caller.tenant) is not None:
        # A priority that the client set is replaced, also where the router passes none on.
        priority = pod.engine.priority_value(tenant.priority, context.route.name)
        if priority is not None or context.has_own_priority:
            changes["priority"] = priority or 0
    return changes
