from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from warmpod_indexer.fleet.settings import FleetSettings
from warmpod_indexer.settings import RemoteSettings
from warmpod_indexer.streams.settings import check_ranks
from warmpod_indexer.tokens.settings import TokenizerChoice
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.security import ClientTls

ROUTER_ADMIN = Address("127.0.0.1", 8081)


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(FleetSettings, RemoteSettings):
    """Options shared with the router have the same names, so that its config file and variables apply."""

    json: Annotated[bool, "Print JSON."] = False
    wait: Annotated[float, "Seconds to wait for a probe's event.", "positive"] = 6.0
    events: Annotated[Endpoint | None, "Where pods connect to publish, as the router has it."] = None
    ranks: Annotated[int, "How many consecutive --events ports the router binds.", "positive"] = 1
    curve_key_file: Annotated[Path | None, "File with the secret that encrypts sidecars' events."] = None
    tokenizer: Annotated[tuple[TokenizerChoice, ...], "A model's tokenizer, as the router has it."] = ()
    salt_by_key: Annotated[bool, "Fail a pod that ignores cache salts, for a router with this flag."] = False
    admin: Annotated[
        Address | None,
        f"A running router's admin port, to ask what reaches its --events. Default: {ROUTER_ADMIN} if that is taken.",
    ] = None
    admin_token_file: Annotated[Path | None, "File with that router's admin token."] = None
    ca_file: Annotated[Path | None, "PEM authorities of that router's certificate. Turns on TLS to it."] = None
    cert_file: Annotated[Path | None, "PEM certificate chain to show to it (mTLS)."] = None
    key_file: Annotated[Path | None, "PEM private key of that certificate."] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.pod or self.dns or self.selector):
            raise UsageError("name the pods with --pod, --dns or --selector, or give the router's --config")
        if self.key_file and not self.cert_file:
            raise UsageError("--key-file needs --cert-file")
        check_ranks(self.ranks, "--events", self.events)

    @property
    def finds_event_sources(self) -> bool:
        return self.events is None and not self.indexer

    def admin_tls(self) -> ClientTls | None:
        if not (self.ca_file or self.cert_file):
            return None
        return ClientTls(ca_file=self.ca_file, cert_file=self.cert_file, key_file=self.key_file)
