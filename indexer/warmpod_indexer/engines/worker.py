"""`warmpod worker`, which has vLLM's routes and metrics, and flags of its own."""

import shlex
from dataclasses import dataclass

from warmpod_indexer.engines.base import Advice
from warmpod_indexer.engines.vllm import Vllm
from warmpod_indexer.tokens.rules import DEFAULT_RULES, RenderingRules
from warmpod_proto.runtime.addresses import Endpoint


@dataclass(frozen=True, kw_only=True)
class WarmpodWorker(Vllm):
    name = "warmpod"
    owner = "warmpod"
    pages = ("/kv_event_sources", "/metrics")
    advice = Advice(
        caching_on="Start the worker without --no-prefix-caching.",
        cached_tokens_on="Start the worker without --no-prompt-tokens-details.",
        bind_rule="--events binds, and --events-to connects.",
    )

    @property
    def rendering(self) -> RenderingRules:
        return DEFAULT_RULES

    def _honours_salt(self, route: str) -> bool:
        return True

    def event_flags(self, endpoint: str, binds: bool, replay_port: int, topic: str) -> str:
        return f"--events {endpoint}" if binds else f"--events-to {endpoint} --topic {shlex.quote(topic)}"

    def replay_flags(self, endpoint: Endpoint) -> str:
        return f"--replay {endpoint}"
