"""Works out why a pod's events do not reach the router. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto

from warmpod.doctor.findings import Cause, Code, Finding, failure, warning
from warmpod.doctor.fixes import Fixes
from warmpod_indexer.engines.base import Engine, EventConfig
from warmpod_indexer.pods import PodSpec
from warmpod_proto.kv.framing import parse_topic
from warmpod_proto.runtime.addresses import Address, Endpoint


class DialResult(Enum):
    """How far dialling a pod's event port got."""

    CLOSED = auto()
    NOT_A_PUBLISHER = auto()
    SUBSCRIBED = auto()


def colliding_ports(pods: Sequence[PodSpec], engines: Mapping[str, Engine]) -> Iterator[tuple[str, Finding]]:
    """Rank r takes port + r for both of its sockets. Yields each pod that shares a port, with itself or another."""
    users: defaultdict[Address, list[tuple[str, str]]] = defaultdict(list)
    widths = {}
    for pod in pods:
        engine = engines.get(pod.id, Engine())
        told = engine.events or EventConfig(None)
        widths[pod.id] = ranks = max(pod.ranks, engine.ranks or 1)
        users[pod.address].append((pod.id, "the HTTP port"))
        bound = {
            "events": pod.events or _on_pod(pod, told.endpoint if told.binds else None),
            "replay": pod.replay or _on_pod(pod, told.replay),
        }
        for name, endpoint in bound.items():
            for rank, ranked in enumerate(map(endpoint.for_rank, range(ranks)) if endpoint else ()):
                users[ranked.address].append((pod.id, f"rank {rank}'s {name} port"))
    reported: set[str] = set()
    for address, sharers in users.items():
        for pod_id in {pod_id for pod_id, _ in sharers if len(sharers) > 1} - reported:
            reported.add(pod_id)
            roles = " and ".join(role if user == pod_id else f"{role} of {user}" for user, role in sharers[:2])
            apart = max(widths[user] for user, _ in sharers)
            fix = f"Rank r takes port + r. Put the events= and replay= ports on one host at least {apart} apart, "
            causes = [Cause(Code.RANK_PORTS_COLLIDE, fix + "in --pod and in the engine's flags.")] if apart > 1 else []
            own = Cause(Code.WRONG_PORT, "Give each events= and replay= in --pod the port that its engine binds.")
            yield pod_id, failure(f"{address} is both {roles}.", *(causes or [own]))


def wrong_topic(fixes: Fixes, topic: str, names: Sequence[str]) -> Finding | None:
    """A pod that connects is identified only by its topic."""
    pod, model = parse_topic(topic.encode()) or (None, None)
    if pod is None:
        return failure(f"Its topic is {topic!r}, not kv@<pod id>@<model>.", fixes.wrong_topic())
    if not is_name_of(fixes.pod, pod):
        return failure(f"Its topic {topic!r} names the pod {pod}, not {fixes.pod.id}.", fixes.wrong_topic())
    if model not in names:
        return failure(f"Its topic {topic!r} names a model that it does not serve.", fixes.wrong_topic())
    return None


def is_name_of(pod: PodSpec, name: str) -> bool:
    return name in (pod.id, pod.address.host)


def no_events(fixes: Fixes, rank: int, dial: DialResult | None, cache_hit: bool, topics_seen: bool) -> Finding:
    """Why no event came for a probe. `dial` is None if the pod was not dialled."""
    pod, engine, reported = fixes.pod, fixes.engine, fixes.reported
    if engine.publishes is False:
        return failure("The engine says that it publishes no KV events.", fixes.events_off())
    # With caching off nothing is published, however well the sockets are set up.
    caching = [] if cache_hit or engine.prefix_caching else [fixes.caching_off()]
    if fixes.central:
        return _no_central_events(fixes, fixes.central.for_rank(pod.first_rank + rank), caching, topics_seen)
    if pod.events is None:
        if reported.endpoint:
            return failure(
                f"The engine connects to {reported.endpoint}, and no --events is given.", fixes.bind_connect()
            )
        evidence = "No event port is given for this pod, and the engine tells of none."
        return failure(evidence, fixes.events_off())
    return _no_dialled_events(fixes, pod.events.for_rank(rank), dial, caching)


def unobserved(fixes: Fixes) -> Finding | None:
    """A finding from the engine's own event settings, for when its events cannot be observed."""
    central, told = fixes.central, fixes.reported.endpoint
    if central is None or told is None:
        return None
    if fixes.reported.binds:
        return warning(f"The engine binds {told}, so only a sidecar could bring its events.", fixes.bind_connect())
    if told.address.port != central.address.port + fixes.pod.first_rank:
        return failure(f"The engine connects to {told}, not to {central}.", fixes.wrong_port())
    return None


def _no_dialled_events(fixes: Fixes, dialled: Endpoint, dial: DialResult | None, caching: list[Cause]) -> Finding:
    reported, given = fixes.reported, fixes.pod.events
    evidence = {
        DialResult.NOT_A_PUBLISHER: f"What listens on {dialled} does not answer as an event publisher.",
        DialResult.SUBSCRIBED: f"{dialled} took the subscription, and sent no event for the probe.",
    }.get(dial or DialResult.CLOSED, f"Nothing accepts a connection on {dialled}.")
    key = [fixes.wrong_key()] if dial is DialResult.NOT_A_PUBLISHER else []
    if reported.endpoint is None or given is None:
        if dial is DialResult.CLOSED:
            return failure(evidence, fixes.events_off(), fixes.bind_connect(), fixes.wrong_port())
        return failure(evidence, fixes.wrong_port(), *(key or [fixes.silent_behind_sidecar(), *caching]))
    port = reported.endpoint.address.port
    if not reported.binds or (reported.endpoint == given and dial is DialResult.NOT_A_PUBLISHER):
        return failure(f"{evidence} The engine connects to {reported.endpoint}.", fixes.bind_connect(), *key)
    if port != given.address.port:
        cause = fixes.wrong_port(port)
        cause = fixes.unless_sidecar(cause, port) if dial is DialResult.SUBSCRIBED else cause
        return failure(f"{evidence} The engine binds port {port}.", cause, *key)
    if dial is DialResult.CLOSED:
        return failure(f"{evidence} The engine says that it binds that port.", fixes.blocked())
    return failure(evidence, *(key or caching or [fixes.wrong_port()]))


def _no_central_events(fixes: Fixes, central: Endpoint, caching: list[Cause], topics_seen: bool) -> Finding:
    reported, evidence = fixes.reported, f"No event for the probe came to {central}."
    if reported.endpoint is None:
        topic = [] if topics_seen else [fixes.wrong_topic()]
        return failure(evidence, fixes.events_off(), fixes.bind_connect(), fixes.wrong_port(), *topic, *caching)
    if reported.binds:
        cause = fixes.unless_sidecar(fixes.bind_connect(), reported.endpoint.address.port)
        return failure(f"{evidence} The engine binds {reported.endpoint}.", cause)
    evidence += f" The engine connects to {reported.endpoint}."
    if fixes.central and reported.endpoint.address.port != fixes.central.address.port + fixes.pod.first_rank:
        return failure(evidence, fixes.wrong_port())
    return failure(evidence, fixes.wrong_port(), fixes.blocked(), *caching)


def _on_pod(pod: PodSpec, endpoint: Endpoint | None) -> Endpoint | None:
    return endpoint and Endpoint(Address(pod.address.host, endpoint.address.port))
