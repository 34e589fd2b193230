"""The router's options."""

import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from warmpod_indexer.settings import IndexingSettings, RemoteSettings
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError
from warmpod_router.protocol.adapter_sources import AdapterSource
from warmpod_router.protocol.aliases import Alias
from warmpod_router.protocol.cors import Origin
from warmpod_router.scheduling.policies import PolicyName

_LISTEN = Address("127.0.0.1", 8080)
_ADMIN = Address("127.0.0.1", 8081)
_MOST_PROCESSES = 128


@dataclass(frozen=True, slots=True)
class HeaderName:
    text: str

    METAVAR = "NAME"

    @classmethod
    def parse(cls, text: str) -> Self:
        name = text.strip().lower()
        if not re.fullmatch(r"[a-z0-9_-]+", name) or name in ("authorization", "x-api-key"):
            raise ValueError(f"expected the name of a header that holds no key, such as x-tenant, not {text!r}")
        return cls(name)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class RouterSettings(RemoteSettings, IndexingSettings):
    listen: Annotated[Address, "Where to serve inference requests."] = _LISTEN
    admin: Annotated[Address, "Where to serve health, metrics, scores and the status page."] = _ADMIN
    processes: Annotated[
        int,
        "Front ends that share the ports, each in a process, beside one for the scheduler. 1 runs all in one.",
        "positive",
    ] = 1
    policy: Annotated[PolicyName, "How a pod is chosen."] = "fastest"
    max_held: Annotated[int, "Requests that `fastest` may hold while pods are busy; more get 429. 0 holds none."] = 4096
    alias: Annotated[
        tuple[Alias, ...], "Serve a name from several models by weight, as in chat=qwen-v1:90,qwen-v2:10.", "reloads"
    ] = ()
    adapter_source: Annotated[
        tuple[AdapterSource, ...],
        "An adapter to load on a pod when it is asked for. With several base models, add ,model=BASE.",
        "reloads",
    ] = ()
    wait_for_pods: Annotated[float, "Seconds to hold a request whose model has no pod, while one is started."] = 0.0
    warm: Annotated[
        bool, "Hand caches over when pods leave or join. Keeps up to --max-buffered-bytes more, of prompts' token ids."
    ] = False
    pod_deletion_cost: Annotated[
        bool, "Annotate the pods of --selector, so that Kubernetes removes the coldest first. Needs patch on pods."
    ] = False
    ext_proc: Annotated[Address | None, "Also be an Envoy gateway's endpoint picker, on this address."] = None
    ext_proc_fallbacks: Annotated[int, "How many next-best pods to name to the gateway, after the chosen one."] = 0
    ext_proc_token_file: Annotated[Path | None, "File of bearer tokens. The gateway must then show one."] = None
    ext_proc_client_ca_file: Annotated[
        Path | None, "PEM authorities. The gateway must show a certificate from one. Default: --tls-client-ca-file."
    ] = None
    api_key_file: Annotated[Path | None, "File of API keys, one a line. Inference requests must then show one."] = None
    tenants_file: Annotated[Path | None, "YAML file of tenants, with their keys, priorities, weights and limits."] = (
        None
    )
    tenant_header: Annotated[
        tuple[HeaderName, ...], "A header in which a trusted gateway names the tenant. The first that is sent counts."
    ] = ()
    salt_secret_file: Annotated[
        Path | None, "File with the secret for isolate-cache. By default one is made beside --tenants-file."
    ] = None
    cors_origin: Annotated[tuple[Origin, ...], "A web origin whose pages may call the inference port, or `*`."] = ()
    salt_by_key: Annotated[bool, "Derive cache_salt from the caller's API key, so that keys share no cache."] = False
    log_requests: Annotated[bool, "Log a line for every request: its id, pod, hit, status and times."] = False
    capture: Annotated[Path | None, "Write the traffic, without any text, to this trace for `warmpod simulate`."] = None
    max_in_flight: Annotated[int, "Requests in progress at once. One more gets 429.", "positive"] = 10_000
    max_buffered_bytes: Annotated[
        int, "Memory for all that requests hold: bodies, tokens and answers. Past it they get 429.", "positive"
    ] = 256 * 2**20
    connect_timeout: Annotated[float, "Seconds to connect to a pod.", "positive"] = 3.0
    first_byte_timeout: Annotated[float, "Seconds that a pod may take to start a streamed answer.", "positive"] = 600.0
    idle_timeout: Annotated[float, "Seconds that a pod may fall silent within an answer.", "positive"] = 300.0
    client_timeout: Annotated[float, "Seconds that a client may stall in sending or in reading.", "positive"] = 300.0
    drain_timeout: Annotated[float, "Seconds that requests in progress get to finish after SIGTERM."] = 120.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.processes > _MOST_PROCESSES:
            raise UsageError(f"--processes is at most {_MOST_PROCESSES}, not {self.processes}")
        if self.processes > 1 and sys.platform != "linux":
            raise UsageError("--processes needs Linux, which spreads a port's connections over processes")
        for flag, address in (("--listen", self.listen), ("--ext-proc", self.ext_proc)):
            if self.processes > 1 and address and not address.port:
                raise UsageError(f"--processes needs a fixed port in {flag}. With 0, each front end would get another")
        for name, count in Counter(alias.name for alias in set(self.alias)).items():
            if count > 1:
                raise UsageError(f"--alias {name} is given twice. List all its models once, parted by commas")
        for name, count in Counter(source.name for source in set(self.adapter_source)).items():
            if count > 1:
                raise UsageError(f"--adapter-source {name} is given twice, with different paths or models")
        if self.pod_deletion_cost and not self.selector:
            raise UsageError("--pod-deletion-cost annotates Kubernetes pods, so it needs --selector")
        if (self.ext_proc_token_file or self.ext_proc_client_ca_file) and not self.ext_proc:
            raise UsageError("--ext-proc-token-file and --ext-proc-client-ca-file need --ext-proc")
        if self.ext_proc_client_ca_file and not self.tls_cert_file:
            raise UsageError("--ext-proc-client-ca-file needs --tls-cert-file and --tls-key-file")
        if self.indexer and (self.events or self.grpc):
            flag = "--events" if self.events else "--grpc"
            raise UsageError(f"{flag} belongs to the embedded indexer, which --indexer replaces; give it to that one")
