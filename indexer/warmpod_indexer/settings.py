"""The indexer's options, and those that a router takes to embed one or to reach one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from warmpod_indexer.fleet.settings import FleetSettings
from warmpod_indexer.index import DEFAULT_MAX_BLOCKS
from warmpod_indexer.streams.settings import StreamSettings
from warmpod_indexer.tokens.settings import TokenSettings
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.security import ClientTls, SecuritySettings
from warmpod_proto.runtime.settings import Settings
from warmpod_proto.runtime.tracing import TracingSettings

_HTTP = Address("127.0.0.1", 8090)
_GRPC = Address("127.0.0.1", 50051)


@dataclass(frozen=True, kw_only=True)
class IndexingSettings(FleetSettings, StreamSettings, TokenSettings, SecuritySettings, TracingSettings):
    grpc: Annotated[Address | None, "Also serve the indexer's gRPC API, on this address."] = None
    max_blocks: Annotated[int, "Blocks in the index. Past this, pods turn partial.", "positive"] = DEFAULT_MAX_BLOCKS
    max_body_bytes: Annotated[int, "The largest request body or gRPC message.", "positive"] = 32 * 2**20

    @property
    def finds_event_sources(self) -> bool:
        # Pods that connect to us, themselves or through a sidecar, would otherwise be heard twice.
        return self.events is None


@dataclass(frozen=True, kw_only=True)
class IndexerSettings(IndexingSettings):
    http: Annotated[Address, "Where to serve scores, health and metrics over HTTP."] = _HTTP
    grpc: Annotated[Address, "Where to serve scores and health over gRPC."] = _GRPC


@dataclass(frozen=True, kw_only=True)
class RemoteSettings(Settings):
    indexer: Annotated[
        tuple[Address, ...], "Use this indexer's gRPC port, and embed none. Every address of a name is a replica."
    ] = ()
    indexer_timeout: Annotated[float, "Seconds to wait for a score before routing by load.", "positive"] = 0.25
    indexer_token_file: Annotated[Path | None, "File with the indexer's admin token."] = None
    indexer_ca_file: Annotated[Path | None, "PEM authorities of the indexer's certificate. Turns on TLS to it."] = None
    indexer_cert_file: Annotated[Path | None, "PEM certificate chain to show to the indexer (mTLS)."] = None
    indexer_key_file: Annotated[Path | None, "PEM private key of that certificate."] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.indexer_cert_file is None) != (self.indexer_key_file is None):
            raise UsageError("--indexer-cert-file and --indexer-key-file go together")
        if self.indexer_cert_file and not self.indexer_ca_file:
            raise UsageError("--indexer-cert-file needs --indexer-ca-file")
        if (self.indexer_token_file or self.indexer_ca_file) and not self.indexer:
            raise UsageError("--indexer-token-file and --indexer-ca-file need --indexer")

    def indexer_tls(self) -> ClientTls | None:
        if self.indexer_ca_file is None:
            return None
        return ClientTls(ca_file=self.indexer_ca_file, cert_file=self.indexer_cert_file, key_file=self.indexer_key_file)
