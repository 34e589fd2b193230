"""Maps event topics to pods. No I/O."""

import ipaddress
import math
from enum import Enum

from warmpod_indexer.pods import PodSpec
from warmpod_proto.kv.framing import parse_topic
from warmpod_proto.runtime.addresses import Address

_DEPARTED_SECONDS = 300.0
_DEPARTED_NAMES = 16_384


class IgnoreReason(Enum):
    """Why a message is left out."""

    FRAMING = "expected three frames: a topic, an 8-byte sequence number and a batch"
    TOPIC = "--events needs the topic kv@<pod id>@<model>"
    AMBIGUOUS_TOPIC = "several pods have that IP, so the topic needs the port too"
    DEPARTED = "that pod has left"
    LEFTOVER = "its connection has closed"
    DIALLED = "that pod is dialled instead"
    PUBLISHER_LIMIT = "--max-publishers is reached"


class TopicDirectory:
    """The configured and discovered pods, and those that have just left."""

    def __init__(self) -> None:
        self.specs: dict[str, PodSpec] = {}
        self._by_host: dict[str, dict[int, str]] = {}
        self._departed: dict[str, float] = {}

    def add(self, spec: PodSpec) -> None:
        self.specs[spec.id] = spec
        self._by_host.setdefault(_canonical(spec.address.host), {})[spec.address.port] = spec.id

    def remove(self, pod: str, now: float) -> None:
        if (spec := self.specs.get(pod)) is None:
            return
        for name in self.names_of(spec):
            self._departed.pop(name, None)
            self._departed[name] = now
        while len(self._departed) > _DEPARTED_NAMES:
            del self._departed[next(iter(self._departed))]
        host = _canonical(spec.address.host)
        del self.specs[pod]
        ports = self._by_host.get(host, {})
        ports.pop(spec.address.port, None)
        if not ports:
            self._by_host.pop(host, None)

    def names_of(self, spec: PodSpec) -> set[str]:
        """What `pod_of` calls this pod while it is not in the directory."""
        host = _canonical(spec.address.host)
        alone = len(self._by_host.get(host, ())) <= 1
        return {spec.id, str(Address(host, spec.address.port)), *([host] if alone else [])}

    def pod_of(self, topic: bytes, now: float) -> str | IgnoreReason:
        """A topic names its pod by `HOST:PORT` or, as llm-d's chart has it, by its IP alone."""
        named = parse_topic(topic)
        if named is None:
            return IgnoreReason.TOPIC
        host, port = _split(named[0])
        pods = [pod for its_port, pod in self._by_host.get(host, {}).items() if port in (None, its_port)]
        if len(pods) > 1:
            return IgnoreReason.AMBIGUOUS_TOPIC
        if pods:
            return IgnoreReason.DIALLED if self.specs[pods[0]].events else pods[0]
        name = host if port is None else str(Address(host, port))
        if now - self._departed.pop(name, -math.inf) < _DEPARTED_SECONDS:
            # A pod that is shutting down still publishes. Its events must not bring it back.
            self._departed[name] = now
            return IgnoreReason.DEPARTED
        return name


def _canonical(host: str) -> str:
    try:
        return str(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        return host


def _split(name: str) -> tuple[str, int | None]:
    try:
        address = Address.parse(name)
    except ValueError:
        return _canonical(name), None
    return _canonical(address.host), address.port
