"""Options for taking events in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from warmpod_indexer.pods import MAX_RANKS
from warmpod_proto.runtime.addresses import Endpoint
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.redis_client import RedisSettings
from warmpod_proto.runtime.settings import Settings


@dataclass(frozen=True, kw_only=True)
class IntakeSettings(Settings):
    """What indexers and sidecars have in common."""

    curve_key_file: Annotated[
        Path | None,
        "File with a secret that sidecars and indexers share. Encrypts their events with ZMQ CURVE.",
        "read once",
    ] = None
    max_event_bytes: Annotated[int, "The largest ZMQ frame. A larger one ends its connection.", "positive"] = 64 << 20
    checkpoint_interval: Annotated[float, "Seconds between checkpoints of a publisher's blocks.", "positive"] = 10.0


@dataclass(frozen=True, kw_only=True)
class StreamSettings(IntakeSettings, RedisSettings):
    events: Annotated[Endpoint | None, "Bind here for pods that connect, with the topic kv@<pod id>@<model>."] = None
    ranks: Annotated[int, "Bind this many consecutive --events ports: rank r connects to port + r.", "positive"] = 1
    max_publishers: Annotated[int, "The most publishers (pods times ranks) to follow.", "positive"] = 16_384

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ranks > 1 and self.events is None:
            raise UsageError("--ranks needs --events. For a pod that is dialled, write ranks=N in its --pod.")
        check_ranks(self.ranks, "--events", self.events)


def check_ranks(ranks: int, flag: str, endpoint: Endpoint | None) -> None:
    if ranks > MAX_RANKS:
        raise UsageError(f"--ranks is at most {MAX_RANKS}, not {ranks}")
    if endpoint and not 0 < endpoint.address.port <= 65536 - ranks:
        raise UsageError(f"{flag} {endpoint} needs a port from 1 to {65536 - ranks}")
