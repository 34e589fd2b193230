"""Options for finding pods."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from warmpod_indexer.pods import MAX_RANKS, PodSpec
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.settings import Settings

_KEY = r"(?:[a-z0-9.-]+/)?[A-Za-z0-9][\w.-]*"
_VALUE = r"\s*(?:[\w.-]+\s*)?"
_REQUIREMENT = (
    rf"\s*(?:!\s*{_KEY}\s*|{_KEY}\s*(?:(?:==?|!=|<|>){_VALUE}|\b(?:not)?in\s*\({_VALUE}(?:,{_VALUE})*\)\s*)?)"
)
_SELECTOR = re.compile(rf"{_REQUIREMENT}(?:,{_REQUIREMENT})*", re.ASCII)
_NAMESPACE = re.compile(r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?")


def highest_port(count: int = 1) -> int:
    """The highest first port of `count` consecutive ones."""
    return 65536 - count


@dataclass(frozen=True, kw_only=True)
class DiscoverySettings(Settings):
    selector: Annotated[str | None, "Watch the Kubernetes pods that match this label selector, such as app=vllm."] = (
        None
    )
    namespace: Annotated[str | None, "The namespace to watch. Default: that of the service account or context."] = None
    kubeconfig: Annotated[Path | None, "How to reach Kubernetes. Default: $KUBECONFIG, else the service account."] = (
        None
    )
    pod_port: Annotated[int, "The HTTP port of watched pods.", "positive"] = 8000
    pod_events_port: Annotated[int | None, "Their KV event port. Default: ask the engine.", "positive"] = None
    pod_replay_port: Annotated[int | None, "Their replay port. Default: ask the engine.", "positive"] = None
    pod_ranks: Annotated[int, "Their number of data-parallel ranks.", "positive"] = 1
    dns: Annotated[tuple[PodSpec, ...], "Like --pod, but every address behind the host name is a pod."] = ()
    dns_interval: Annotated[float, "Seconds between look-ups of a --dns name.", "positive"] = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.selector is not None and not _SELECTOR.fullmatch(self.selector):
            raise UsageError(f"--selector takes a label selector, such as app=vllm,tier!=test, not {self.selector!r}")
        if self.namespace is not None and not _NAMESPACE.fullmatch(self.namespace):
            raise UsageError(f"--namespace takes the name of one Kubernetes namespace, not {self.namespace!r}")
        if self.selector is None and (self.namespace or self.kubeconfig):
            raise UsageError("--namespace and --kubeconfig need --selector, to say which pods to watch")
        if self.pod_ranks > MAX_RANKS:
            raise UsageError(f"--pod-ranks is at most {MAX_RANKS}, not {self.pod_ranks}")
        for flag, port, count in (
            ("--pod-port", self.pod_port, 1),
            ("--pod-events-port", self.pod_events_port, self.pod_ranks),
            ("--pod-replay-port", self.pod_replay_port, self.pod_ranks),
        ):
            if port is not None and port > highest_port(count):
                raise UsageError(f"{flag} is at most {highest_port(count)}, not {port}")
        for pod in self.dns:
            for endpoint in (pod.events, pod.replay):
                if endpoint and endpoint.address.host != pod.address.host:
                    raise UsageError(f"--dns {pod.url}: {endpoint} must have the same host name, {pod.address.host}")
