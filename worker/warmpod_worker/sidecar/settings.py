"""Options of `warmpod sidecar`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from warmpod_indexer.pods import PodSpec
from warmpod_indexer.streams.settings import IntakeSettings, check_ranks
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_proto.runtime.errors import UsageError

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True, kw_only=True)
class SidecarSettings(IntakeSettings):
    engine: Annotated[str, "The engine's URL, such as http://127.0.0.1:8000."]
    engine_events: Annotated[Endpoint, "Where the engine binds its KV events."]
    engine_replay: Annotated[Endpoint | None, "Where the engine binds its replay socket."] = None
    engine_api_key_file: Annotated[Path | None, "File that holds the engine's API key."] = None
    events: Annotated[Endpoint | None, "Bind here and republish the events, for indexers that dial this pod."] = None
    events_to: Annotated[
        tuple[Endpoint, ...], "Connect to a central indexer here, and republish the events to it."
    ] = ()
    replay: Annotated[Endpoint | None, "Bind here and serve snapshots and recent batches."] = None
    ranks: Annotated[int, "The engine's data-parallel ranks. Rank r adds r to every ZMQ port.", "positive"] = 1
    pod_id: Annotated[Address | None, "The address by which routers know this pod. Default: that of --engine."] = None
    state_dir: Annotated[Path | None, "Keep checkpoints in this folder, to survive a restart of the sidecar."] = None
    http: Annotated[Address | None, "Serve /healthz, /readyz and /metrics here."] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self.engine_spec()
        except ValueError:
            raise UsageError(f"--engine takes a URL such as http://127.0.0.1:8000, not {self.engine!r}") from None
        if not (self.events or self.events_to):
            raise UsageError("the sidecar needs --events (to bind) or --events-to (to connect to a central indexer)")
        known_here_only = self.pod_id is None and self.engine_spec().address.host in _LOOPBACK
        if known_here_only and any(to.address.host not in _LOOPBACK for to in self.events_to):
            raise UsageError("--events-to needs --pod-id IP:PORT, or every pod would go by its loopback address")
        ports = {
            "--engine-events": self.engine_events,
            "--engine-replay": self.engine_replay,
            "--events": self.events,
            "--replay": self.replay,
        }
        for flag, endpoint in (*ports.items(), *(("--events-to", to) for to in self.events_to)):
            check_ranks(self.ranks, flag, endpoint)
        for flag in ("--engine-events", "--engine-replay"):
            if (endpoint := ports[flag]) and endpoint.address.host == "*":
                raise UsageError(f"{flag} is dialled, so it needs a host: tcp://127.0.0.1:{endpoint.address.port}")
        self._check_overlaps({flag: endpoint.address for flag, endpoint in ports.items() if endpoint})

    def engine_spec(self) -> PodSpec:
        return PodSpec.parse(self.engine)

    def _check_overlaps(self, addresses: dict[str, Address]) -> None:
        """A sidecar that starts first would take the engine's port, and keep the engine from starting."""
        for own in addresses.keys() & {"--events", "--replay"}:
            for other in addresses.keys() - {own}:
                mine, theirs = addresses[own], addresses[other]
                one_host = mine.host in ("*", "0.0.0.0", "::", theirs.host) and (theirs.host in (*_LOOPBACK, mine.host))
                if one_host and abs(mine.port - theirs.port) < self.ranks:
                    raise UsageError(
                        f"{own} and {other} share a port. Keep them at least {self.ranks} apart (--ranks)."
                    )
