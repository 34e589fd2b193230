"""A member of the fleet, and the changes that listeners hear of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from warmpod_indexer.engines import Engine
from warmpod_indexer.pods import EngineLoad, PodSpec, ServedModels


@dataclass(eq=False, slots=True)
class Pod:
    """Only the fleet writes to it. A new pod at an old address is a new object."""

    spec: PodSpec
    healthy: bool = False
    """False until the first check passes."""
    problem: str | None = None
    """Why it is not healthy, once that is known."""
    unresponsive: bool = False
    """It is ejected, and no route answered its last check: it is frozen or gone, rather than draining or busy."""
    refusing: bool = False
    """Its port refused the last connection: the engine has stopped, or is shutting down."""
    engine: Engine = field(default_factory=Engine)
    """A generic OpenAI server until the pod has said otherwise, which it does before it is first healthy."""
    models: ServedModels | None = None
    load: Mapping[int, EngineLoad] = field(default_factory=dict)
    """By data-parallel rank, from 0. Empty where the engine has no metrics."""
    started_at: float | None = None
    """The engine's `process_start_time_seconds`."""
    id: str = field(init=False)

    def __post_init__(self) -> None:
        self.id = self.spec.id


class Change(Enum):
    ADDED = auto()
    REMOVED = auto()
    MODELS = auto()
    ENGINE = auto()
    """`engine` is a new object, with another name, version or setting."""
    SOURCES = auto()
    """`spec` has other event endpoints or ranks than before."""
    DRAIN = auto()
    """`spec.drain` has changed."""
    ROLE = auto()
    """`spec.role` has changed."""
    LOAD = auto()
    EJECTED = auto()
    HEALTHY = auto()
    """It passed its first check, or came back."""
    SUSPECT = auto()
    """It failed a check, so its cache may be gone."""
    RESTARTED = auto()
    """It has a new `started_at`."""


PodListener = Callable[[Pod, Change], None]
