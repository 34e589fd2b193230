"""Options for naming and checking pods."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from warmpod_indexer.discovery.settings import DiscoverySettings
from warmpod_indexer.pods import PodSpec
from warmpod_proto.runtime.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class FleetSettings(DiscoverySettings):
    pod: Annotated[
        tuple[PodSpec, ...],
        "A serving pod: http://H:P[,events=tcp://H:P][,replay=tcp://H:P][,ranks=N][,role=prefill|decode|both]"
        "[,bootstrap-port=P][,drain=true].",
        "reloads",
    ] = ()
    engine_api_key_file: Annotated[Path | None, "File with the API key that engines ask for."] = None
    health_interval: Annotated[
        float, "Seconds between health checks of a pod. Longer in a large fleet.", "positive"
    ] = 2.0
    health_timeout: Annotated[float, "Seconds that a pod has to answer a check.", "positive"] = 3.0
    models_interval: Annotated[float, "Seconds between reads of a pod's /v1/models. Longer too.", "positive"] = 5.0
    metrics_interval: Annotated[float, "Seconds between reads of a pod's /metrics. Longer too.", "positive"] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for pod_id, count in Counter(pod.id for pod in set(self.pod)).items():
            if count > 1:
                raise UsageError(f"--pod names {pod_id} more than once, with different options")

    @property
    def finds_event_sources(self) -> bool:
        """Whether to ask an engine where it publishes, when neither configuration nor discovery says."""
        return True
