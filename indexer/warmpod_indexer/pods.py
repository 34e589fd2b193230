"""What is known about a serving pod: where it is, what it serves and how busy it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_proto.runtime.settings import SWITCHES

_DEFAULT_PORTS = {"http": 80, "https": 443}
MAX_RANKS = 256

Role = Literal["prefill", "decode", "both"]
"""A prefill pod only computes prompts for other pods. The others answer requests, split or whole."""
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True, slots=True)
class PodSpec:
    """A pod as configuration or discovery names it."""

    address: Address
    scheme: str = "http"
    events: Endpoint | None = None
    replay: Endpoint | None = None
    ranks: int = 1
    instance: str = ""
    """Tells a new pod from an earlier one at the same address: the UID, on Kubernetes."""
    first_rank: int = 0
    """The engine's own number for the pod's rank 0, where several pods share one data-parallel group.

    Everywhere else in warmpod a rank is its number within its pod, as in the `X-data-parallel-rank` header.
    """
    drain: bool = False
    """Whether it is to get no new work."""
    role: Role = "both"
    bootstrap_port: int | None = None
    """Where a prefill pod's KV connector tells decode pods how to reach it, if the engine itself does not say."""

    METAVAR = "POD"
    SEPARATOR = r"(?i)[\s,]+(?=https?://)"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `http://H:P[,events=tcp://H:P][,replay=tcp://H:P][,ranks=N][,role=ROLE][,drain=true]` and so on."""
        url, *parts = (part.strip() for part in text.split(","))
        scheme, _, location = url.rstrip("/").removesuffix("/v1").partition("://")
        if (scheme := scheme.lower()) not in _DEFAULT_PORTS:
            raise ValueError(f"a pod starts with http:// or https://, as in http://127.0.0.1:8000, not {url!r}")
        if ":" not in location.rpartition("]")[2]:
            location += f":{_DEFAULT_PORTS[scheme]}"
        options: dict[str, Any] = {}
        for part in parts:
            key, _, value = (side.strip() for side in part.partition("="))
            if (key := key.lower()) in options:
                raise ValueError(f"{key}= is given twice for {url}")
            if key in ("events", "replay"):
                options[key] = Endpoint.parse(value)
            elif key == "ranks" and value.isdecimal() and 1 <= int(value) <= MAX_RANKS:
                options[key] = int(value)
            elif key == "drain" and value.lower() in SWITCHES:
                options[key] = SWITCHES[value.lower()]
            elif key == "role" and value.lower() in ROLES:
                options[key] = value.lower()
            elif key == "bootstrap-port" and value.isdecimal() and 1 <= int(value) <= 65535:
                options[key] = int(value)
            else:
                expected = (
                    f"events=ENDPOINT, replay=ENDPOINT, role={'|'.join(ROLES)}, bootstrap-port=PORT, "
                    f"drain=true or ranks=1..{MAX_RANKS}"
                )
                raise ValueError(f"expected {expected}, not {part!r}")
        address = Address.parse(location)
        for key in ("events", "replay"):
            if key in options and options[key].address.host == "*":
                dialled = Endpoint(Address(address.host, options[key].address.port))
                raise ValueError(f"{key}= is dialled, so it needs a host, as in {key}={dialled}")
        return cls(address, scheme, bootstrap_port=options.pop("bootstrap-port", None), **options)

    def local_rank(self, rank: int) -> int:
        """The rank whose events arrive on port + `rank`. An engine adds its own number, and a sidecar the local one."""
        return rank - self.first_rank if rank >= self.first_rank else rank

    @property
    def id(self) -> str:
        return str(self.address)

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.address}"


@dataclass(frozen=True, slots=True)
class ServedModels:
    """A pod's answer to `/v1/models`."""

    names: tuple[str, ...]
    """The base model's served names. The first is the one that the engine calls its own."""
    root: str | None = None
    """The Hub name or folder that the base model was loaded from."""
    adapters: Mapping[str, str | None] = field(default_factory=dict)
    """Each adapter's name and `root`."""
    max_model_len: int | None = None
    owner: str | None = None
    """The base model's `owned_by`, where an engine writes its name."""

    def serves(self, model: str) -> bool:
        return model in self.names or model in self.adapters


Catalog = Mapping[str, ServedModels]
"""Every base name, alias and adapter in a fleet, with the listing of one pod that has it."""


@dataclass(frozen=True, slots=True)
class EngineLoad:
    """One rank's load, from the engine's own metrics."""

    measured_at: float
    """On the monotonic clock."""
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    """The share of the cache that running requests hold, from 0 to 1."""
    cache_tokens: int | None = None
    active_adapters: frozenset[str] = frozenset()
    max_adapters: int | None = None
