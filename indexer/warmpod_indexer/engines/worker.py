"""`warmpod worker`, which has vLLM's routes and metrics, and flags of its own."""

import shlex
from dataclasses import dataclass

from warmpod_indexer.engines.base import Advice
from warmpod_indexer.engines.handshake import TransferRules
from warmpod_indexer.engines.vllm import Vllm
from warmpod_indexer.pods import PodSpec
from warmpod_indexer.tokens.rules import DEFAULT_RULES, RenderingRules
from warmpod_proto.runtime.addresses import Endpoint


@dataclass(frozen=True, kw_only=True)
class WarmpodWorker(Vllm):
    name = "warmpod"
    owner = "warmpod"
    pages = ("/kv_event_sources", "/metrics")
    adapter_routes = Vllm.adapter_routes._replace(requirement="The worker needs --adapter-routes and --adapter-dir.")
    advice = Advice(
        caching_on="Start the worker without --no-prefix-caching.",
        cached_tokens_on="Start the worker without --no-prompt-tokens-details.",
        bind_rule="--events binds, and --events-to connects.",
        transfer_on="Start both workers with --kv-transfer.",
        transfer_path="Let the decode worker reach the prefill worker's HTTP port, and give both one tokenizer.",
    )

    @property
    def rendering(self) -> RenderingRules:
        return DEFAULT_RULES

    def _honours_salt(self, route: str) -> bool:
        return True

    def transfer_rules(self, spec: PodSpec) -> TransferRules | None:
        """With --kv-transfer it has NIXL's metrics. Without, it refuses transfer parameters."""
        return super().transfer_rules(spec) if self.has_nixl else None

    def event_flags(self, endpoint: str, binds: bool, replay_port: int, topic: str) -> str:
        return f"--events {endpoint}" if binds else f"--events-to {endpoint} --topic {shlex.quote(topic)}"

    def replay_flags(self, endpoint: Endpoint) -> str:
        return f"--replay {endpoint}"
