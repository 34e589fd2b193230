"""What the doctor reports. `--json` prints these as they are."""

from enum import StrEnum
from typing import Literal

import msgspec

from warmpod_indexer.pods import Role


class Code(StrEnum):
    NO_PODS = "no-pods"
    UNREACHABLE = "unreachable"
    PROBE_REFUSED = "probe-refused"
    EVENTS_OFF = "events-off"
    BIND_CONNECT = "bind-connect"
    WRONG_PORT = "wrong-port"
    WRONG_TOPIC = "wrong-topic"
    WRONG_ADDRESS = "wrong-address"
    WRONG_KEY = "wrong-curve-key"
    BLOCKED = "blocked"
    PREFIX_CACHING_OFF = "prefix-caching-off"
    RANK_PORTS_COLLIDE = "rank-ports-collide"
    WRONG_RANKS = "wrong-ranks"
    TOKENIZER_MISMATCH = "tokenizer-mismatch"
    TEMPLATE_MISMATCH = "template-mismatch"
    UNANNOUNCED_RULE = "unannounced-rule"
    CACHE_CHURN = "cache-churn"
    NO_REPLAY = "no-replay"
    NO_CACHED_TOKENS = "no-cached-tokens"
    OLD_ENGINE = "old-engine"
    NO_TOKENIZER = "no-tokenizer"
    NO_RENDER_ROUTE = "no-render-route"
    EVENTS_UNSEEN = "events-unseen"
    SALT_IGNORED = "salt-ignored"
    HYBRID_MODEL = "hybrid-model"
    NO_LOAD = "no-load"
    NO_ROLE = "missing-role"
    TRANSFER_OFF = "transfer-off"
    TRANSFER_FAILED = "transfer-failed"


class Cause(msgspec.Struct):
    code: Code
    fix: str


class Finding(msgspec.Struct):
    severity: Literal["failure", "warning"]
    evidence: str
    causes: list[Cause]
    """Several, where the evidence fits several."""


class ProbeReport(msgspec.Struct):
    """A probe's prediction and hit on one rank, when it was sent again."""

    rank: int
    prompt_tokens: int
    predicted_tokens: int | None
    cached_tokens: int | None


class PodReport(msgspec.Struct):
    pod: str
    model: str | None = None
    engine: str | None = None
    engine_version: str | None = None
    role: Role = "both"
    transfers_from: list[str] = []
    """The prefill pods whose KV cache was seen to reach it."""
    ok: bool = True
    probes: list[ProbeReport] = []
    apis: dict[str, str] = {}
    """For each API's route, how its tokens will be: `exact`, `estimated`, `wrong` or `not served`."""
    salts: dict[str, str] = {}
    """For each route that it serves, what became of `cache_salt`: `honoured`, `ignored` or `unproven`."""
    findings: list[Finding] = []

    def add(self, *findings: Finding | None) -> None:
        for finding in findings:
            if finding and finding not in self.findings:
                self.findings.append(finding)
                self.ok &= finding.severity != "failure"


class DoctorReport(msgspec.Struct):
    ok: bool
    pods: list[PodReport]
    findings: list[Finding]
    """Those that concern no single pod."""


def failure(evidence: str, *causes: Cause) -> Finding:
    return Finding("failure", evidence, list(causes))


def warning(evidence: str, *causes: Cause) -> Finding:
    return Finding("warning", evidence, list(causes))
