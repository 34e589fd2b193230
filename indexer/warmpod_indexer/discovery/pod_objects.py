"""Turns Kubernetes Pod objects into the set of pods that can take requests. No I/O."""

import ipaddress
import re
from typing import NamedTuple

import msgspec

from warmpod_indexer.discovery.settings import DiscoverySettings, highest_port
from warmpod_indexer.pods import MAX_RANKS, ROLES, PodSpec, Role
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_proto.runtime.logs import ThrottledLog
from warmpod_proto.runtime.settings import SWITCHES

log = ThrottledLog(__name__)

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"

# The values of the label llm-d.ai/role. A pod that only encodes media serves no request.
_LLM_D_ROLES: dict[str, Role | None] = {
    "prefill": "prefill",
    "encode-prefill": "prefill",
    "decode": "decode",
    "prefill-decode": "both",
    "encode-prefill-decode": "both",
    "both": "both",
    "encode": None,
}


class ObjectMeta(msgspec.Struct, rename="camel"):
    name: str
    uid: str
    resource_version: str
    creation_timestamp: str
    deletion_timestamp: str | None = None
    annotations: dict[str, str] = {}
    labels: dict[str, str] = {}


class PodCondition(msgspec.Struct):
    type: str
    status: str


class PodObjectStatus(msgspec.Struct):
    phase: str = ""
    pod_ip: str = msgspec.field(name="podIP", default="")
    conditions: list[PodCondition] = []


class PodObject(msgspec.Struct):
    """The few fields that matter here."""

    metadata: ObjectMeta
    status: PodObjectStatus = msgspec.field(default_factory=PodObjectStatus)

    @property
    def takes_requests(self) -> bool:
        return (
            self.metadata.deletion_timestamp is None
            and self.status.phase not in ("Succeeded", "Failed")
            and PodCondition("Ready", "True") in self.status.conditions
            and bool(self.status.pod_ip)
        )


class PodReference(NamedTuple):
    name: str
    uid: str
    deletion_cost: int


class ReadyPods:
    """The ready pods among those that a watch has reported."""

    def __init__(self, settings: DiscoverySettings) -> None:
        self._settings = settings
        self._by_uid: dict[str, tuple[str, PodSpec]] = {}
        self._references: dict[str, PodReference] = {}

    def update(self, pod: PodObject, *, deleted: bool = False) -> bool:
        """Returns whether anything changed."""
        uid = pod.metadata.uid
        spec = self._spec_of(pod) if pod.takes_requests and not deleted else None
        if spec is None:
            self._references.pop(uid, None)
            return self._by_uid.pop(uid, None) is not None
        cost = pod.metadata.annotations.get(DELETION_COST, "")
        self._references[uid] = PodReference(
            pod.metadata.name, uid, int(cost) if re.fullmatch(r"-?\d{1,10}", cost) else 0
        )
        entry = (pod.metadata.creation_timestamp, spec)
        changed = self._by_uid.get(uid) != entry
        self._by_uid[uid] = entry
        return changed

    def specs(self) -> list[PodSpec]:
        """One pod per address. A pod on a lost node stays Ready for a while after its IP went to a newer one."""
        oldest_first = sorted(self._by_uid.values(), key=lambda entry: entry[0])
        return list({spec.address: spec for _, spec in oldest_first}.values())

    def references(self) -> dict[str, PodReference]:
        """By the pod's id in the fleet."""
        return {spec.id: self._references[spec.instance] for spec in self.specs()}

    def _spec_of(self, pod: PodObject) -> PodSpec | None:
        try:
            ip = str(ipaddress.ip_address(pod.status.pod_ip))
        except ValueError:
            log.warning("Pod %s is left out: %r is not an IP address", pod.metadata.name, pod.status.pod_ip)
            return None
        if (role := _role(pod)) is None:
            return None
        settings = self._settings
        ranks = _annotation(pod, "ranks", MAX_RANKS) or settings.pod_ranks

        def endpoint(name: str, default: int | None) -> Endpoint | None:
            port = _annotation(pod, name, highest_port(ranks)) or default
            return Endpoint(Address(ip, port)) if port else None

        return PodSpec(
            Address(ip, _annotation(pod, "port", highest_port()) or settings.pod_port),
            events=endpoint("events-port", settings.pod_events_port),
            replay=endpoint("replay-port", settings.pod_replay_port),
            ranks=ranks,
            instance=pod.metadata.uid,
            drain=_drains(pod),
            role=role,
            bootstrap_port=_annotation(pod, "bootstrap-port", highest_port()),
        )


def _role(pod: PodObject) -> Role | None:
    if (text := pod.metadata.annotations.get("warmpod/role")) is not None:
        if role := next((role for role in ROLES if role == text.strip().lower()), None):
            return role
        log.warning(
            "Pod %s: ignoring warmpod/role: expected prefill, decode or both, not %r", pod.metadata.name, text[:40]
        )
    label = pod.metadata.labels.get("llm-d.ai/role") or "both"
    if label.lower() not in _LLM_D_ROLES:
        expected = ", ".join(_LLM_D_ROLES)
        log.warning("Pod %s: ignoring llm-d.ai/role: expected one of %s, not %r", pod.metadata.name, expected, label)
    return _LLM_D_ROLES.get(label.lower(), "both")


def _drains(pod: PodObject) -> bool:
    text = pod.metadata.annotations.get("warmpod/drain", "false")
    if (drains := SWITCHES.get(text.strip().lower())) is None:
        log.warning("Pod %s: ignoring warmpod/drain: expected true or false, not %r", pod.metadata.name, text[:40])
    return bool(drains)


def _annotation(pod: PodObject, name: str, highest: int) -> int | None:
    text = pod.metadata.annotations.get(f"warmpod/{name}")
    if text is None:
        return None
    if text.isdecimal() and len(text) <= 5 and 1 <= int(text) <= highest:
        return int(text)
    log.warning(
        "Pod %s: ignoring the annotation warmpod/%s: expected a number from 1 to %d, not %r",
        *(pod.metadata.name, name, highest, text[:40]),
    )
    return None
