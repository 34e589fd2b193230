"""Sends probes to one pod, and waits for their events."""

import asyncio
import random
import secrets
import time
from array import array
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from warmpod.doctor.observers import EventObserver, ObservedHit
from warmpod.doctor.split_legs import send_probe
from warmpod_indexer.fleet.calls import EngineError, Reply
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pod import Pod
from warmpod_indexer.prompt import Prompt

# Token ids that every vocabulary has, and that few use for special tokens.
_IDS = range(110, 250)
_LARGEST_USUAL_BLOCK = 128
# Hybrid models have blocks of many hundred tokens, and an engine may not say so. The last probe is long enough.
_LAST_TRY_TOKENS = 2050
# Engines keep a few positions of the context for themselves.
_SPARE_TOKENS = 8
_POLL_SECONDS = 0.05
# A publisher drops what it sends before a subscription has reached it, so a first probe may go unheard.
_WAIT_SHARES = (0.1, 0.3, 0.6)
# An indexer asks a silent pod's replay socket every few seconds. Live events take far less.
_LIVE_SECONDS, _LIVE_TRIES = 0.4, 3


class ProbeRefused(Exception):
    pass


class _CachedTokens(msgspec.Struct):
    cached_tokens: int | None = None


class _ProbeUsage(msgspec.Struct):
    prompt_tokens_details: _CachedTokens | None = None
    input_tokens_details: _CachedTokens | None = None
    cache_read_input_tokens: int | None = None


class _ProbeTimings(msgspec.Struct):
    cache_n: int | None = None


class _ProbeAnswer(msgspec.Struct):
    usage: _ProbeUsage | None = None
    timings: _ProbeTimings | None = None

    @property
    def cached_tokens(self) -> int | None:
        usage = self.usage or _ProbeUsage()
        if details := usage.prompt_tokens_details or usage.input_tokens_details:
            return details.cached_tokens
        return self.timings.cache_n if self.timings else usage.cache_read_input_tokens


def cached_tokens_of(reply: Reply) -> int | None:
    try:
        return msgspec.json.decode(reply.body, type=_ProbeAnswer).cached_tokens
    except (ValueError, RecursionError):
        return None


class ProbeResult(NamedTuple):
    probe: Prompt
    hit: ObservedHit | None
    shows_salt: bool
    cached_tokens: int | None
    """What the pod reported when the probe was sent again."""


@dataclass(frozen=True)
class Prober:
    fleet: Fleet
    pod: Pod
    observer: EventObserver | None
    wait: float

    async def probe(self, model: str, rank: int | None, *, adapter: bool = False) -> ProbeResult:
        """Sends a new prompt, waits for its event, and sends it again. Raises `ProbeRefused`."""
        sent: list[Prompt] = []
        seen = None
        for share in _WAIT_SHARES:
            sent.append(self._new_prompt(model, last_try=len(sent) == len(_WAIT_SHARES) - 1))
            await self._send(sent[-1], rank)
            if self.observer is None or (seen := await self._watch(self.observer, sent, adapter, share * self.wait)):
                break
        probe, hit, shows_salt = seen or (sent[-1], None, False)
        return ProbeResult(probe, hit, shows_salt, await self._send(probe, rank))

    async def heard_live(self, model: str, rank: int | None) -> bool:
        """Whether events arrive too soon to have come by replay. Call it right after a hit was observed."""
        assert self.observer is not None
        for _ in range(_LIVE_TRIES):
            probe = self._new_prompt(model, last_try=self.pod.engine.block_size is None)
            await self._send(probe, rank)
            if await self._watch(self.observer, [probe], False, _LIVE_SECONDS):
                return True
            await self._watch(self.observer, [probe], False, self.wait)  # The next try starts just after a replay.
        return False

    async def ask(self, path: str, body: dict[str, Any], rank: int | None = None) -> int | None:
        """The cached tokens that the pod reports for a request. Raises `ProbeRefused`."""
        body = body if "max_output_tokens" in body else body | {"max_tokens": 1}
        try:
            reply = await send_probe(self.fleet, self.pod, path, body, rank)
        except EngineError as error:
            raise ProbeRefused(f"{path}: {error}") from None
        try:
            if reply.status == 200:
                return msgspec.json.decode(reply.body, type=_ProbeAnswer).cached_tokens
        except (ValueError, RecursionError):
            pass
        raise ProbeRefused(f"{path} answered {reply.status}: {reply.body[:200].decode(errors='replace')}")

    def new_body(self) -> dict[str, Any]:
        """A completion for the base model, which no pod has seen."""
        probe = self._new_prompt(self.pod.models.names[0] if self.pod.models else "", last_try=False)
        return {"model": probe.model, "prompt": probe.tokens.tolist(), "cache_salt": probe.salt}

    def probe_tokens(self) -> int:
        """Two blocks and a little: the last token is always computed, and some engines hold one more block back."""
        return 2 * max(self.pod.engine.block_size or _LARGEST_USUAL_BLOCK, 16) + 2

    def longest_prompt(self) -> int:
        context = (self.pod.models and self.pod.models.max_model_len) or self.probe_tokens() * 2
        return max(1, min(context - _SPARE_TOKENS, self.pod.engine.max_prompt_tokens or context))

    def _new_prompt(self, model: str, last_try: bool) -> Prompt:
        length = min(max(self.probe_tokens(), _LAST_TRY_TOKENS * last_try), self.longest_prompt())
        return Prompt(model, array("Q", random.choices(_IDS, k=length)), f"doctor-{secrets.token_hex(8)}")

    async def _send(self, probe: Prompt, rank: int | None) -> int | None:
        models, name = self.pod.models, None
        if models and probe.model in models.adapters:
            name = self.pod.engine.adapter_model(models.names[0], probe.model)
        body = {"model": name or probe.model, "prompt": probe.tokens.tolist(), "cache_salt": probe.salt}
        return await self.ask("/v1/completions", body, rank)

    async def _watch(
        self, observer: EventObserver, sent: list[Prompt], adapter: bool, seconds: float
    ) -> tuple[Prompt, ObservedHit, bool] | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            for probe in sent:
                # An old engine's events leave the salt out, so the probe shows as if it had none.
                for shown in (probe, replace(probe, salt=None)):
                    if await observer.hits(shown, adapter):
                        await asyncio.sleep(_POLL_SECONDS)  # Its blocks may come in several batches.
                        if hits := await observer.hits(shown, adapter):
                            return probe, hits[0], shown is probe
        return None
