"""What each pod has of one request's prompt, from the index and from the router's own memory."""

import random
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.scheduling.messages import Submit
from warmpod_router.scheduling.shortlist import SMALL_FLEET, draw_shortlist
from warmpod_router.scheduling.state.memory import PrefixMemory
from warmpod_router.scheduling.state.prefix_tree import Keys, Node, held_blocks
from warmpod_router.scheduling.state.speeds import STEP_TOKENS
from warmpod_router.scheduling.state.target import Target

# What bringing a token back from a slower tier costs, as a share of computing it. Unknown tiers count as storage.
_RELOAD_SHARE = {"gpu": 0.0, "cpu": 0.15}
_STORAGE_SHARE = 0.6

_Path = list[tuple[int, Node[Target]]]


class HeldLoad(NamedTuple):
    """What held legs will bring to the target that they wait for."""

    requests: int
    seconds: float
    context_tokens: float
    cache_tokens: float


NOTHING_HELD = HeldLoad(0, 0.0, 0, 0)


@dataclass(slots=True)
class Candidate:
    target: Target
    score: PodScore | None
    cached: int
    """The hit to count on."""
    predicted: int
    """The hit that the engine is expected to report. It leaves out guesses that the pod's events could refute."""
    shared: int
    """The tokens that requests in flight there have in common with this one."""
    work: float
    """The prefill in reference seconds, with the loading from slower tiers."""
    ahead: HeldLoad = NOTHING_HELD
    """The held legs that would go there first."""
    prefill: "Candidate | None" = None
    """Set for the decode leg of a split request, which has no `work`."""

    @property
    def state(self) -> PodState:
        return self.score.state if self.score else PodState.ESTIMATED


class PrefixMatch:
    """One leg's prompt, matched against the fleet."""

    def __init__(
        self, request: Submit, pods: Mapping[str, Mapping[int, Target]], memory: PrefixMemory, dice: random.Random
    ) -> None:
        self.request, prompt = request, request.prompt
        self._variants = [
            (PrefixMatch(replace(request, prompt=variant, variants=()), pods, memory, dice), group)
            for variant, group in request.variants
        ]
        # A large body that could not be read is mostly media, which takes few tokens for its bytes.
        self.tokens = prompt.tokens if prompt else min(request.size_hint, STEP_TOKENS)
        self.has_tokens = prompt is not None and not prompt.estimated
        self.keys: Keys = array("Q", prompt.keys if prompt else b"")
        self.in_flight: _Path = []
        """The prompts in flight that share a prefix with this one, as of the last call of `candidates`."""
        self.block_size = memory.block_size
        self._pods, self._memory, self._dice = pods, memory, dice
        self._was_priced = False

    def targets(self, pods: Iterable[str]) -> list[Target]:
        """The ranks of these pods, or only the client's own rank if a pod has it."""
        targets = [target for ranks in map(self._pods.get, pods) if ranks for target in ranks.values()]
        rank = self.request.rank
        return targets if rank is None else [target for target in targets if target.rank == rank] or targets

    def promising(self, eligible: Collection[str]) -> list[Target]:
        """All of a small fleet. Of a large one, the pods that were scored for the request."""
        if len(eligible) <= SMALL_FLEET:
            return self.targets(eligible)
        request = self.request
        scored = dict.fromkeys([*[score.pod for score in request.scores or ()], *request.shortlist])
        pods = [pod for pod in scored if pod in eligible]
        # A leg that has waited also looks at other pods. They have no score, so only routed prefixes count there.
        if self._was_priced or not (pods and request.shortlist):
            drawn = draw_shortlist(self.keys, eligible, self._pods, self._memory, self._dice)
            pods += [pod for pod in drawn if pod not in scored]
        self._was_priced = True
        return self.targets(pods)

    def best_hit(self, eligible: Collection[str]) -> int:
        return next((score.cached_tokens for score in self.request.scores or () if score.pod in eligible), 0)

    def seen_by(self, pod: str) -> "PrefixMatch":
        """The match of the tokens that this pod makes of the prompt."""
        return next((match for match, group in self._variants if pod in group), self)

    def candidates(self, targets: Sequence[Target], now: float) -> list[Candidate]:
        if not self._variants:
            return self._candidates(targets, now)
        matches = [self, *(match for match, _ in self._variants)]
        groups = [(match, [target for target in targets if self.seen_by(target.pod) is match]) for match in matches]
        return [candidate for match, group in groups for candidate in match._candidates(group, now)]

    def _candidates(self, targets: Sequence[Target], now: float) -> list[Candidate]:
        memory, prompt, tokens, size = self._memory, self.request.prompt, self.tokens, self.block_size
        memory.expire(now)
        keys = self.keys if prompt and prompt.reads_cache else self.keys[:0]
        self.in_flight = in_flight = memory.in_flight.path(keys)
        unannounced, estimated = memory.unannounced.path(keys), memory.estimated.path(keys)
        text_only = prompt is not None and prompt.estimated
        wanted = {target.pod for target in targets}
        scores = {(score.pod, score.rank): score for score in self.request.scores or () if score.pod in wanted}
        candidates = []
        for target in targets:
            target.settle(now)
            score = scores.get((target.pod, target.rank))
            if memory.slots and (slots := memory.slots.get(target)):
                hit = slots.hit(prompt.token_ids) if prompt and prompt.reads_cache else 0
                candidates.append(Candidate(target, score, hit, hit, 0, target.pool.prefill_work(hit, tokens)))
                continue
            indexed = predicted = score.cached_tokens if score else 0
            shared, recent = held_blocks(in_flight, target) * size, held_blocks(unannounced, target) * size
            exact = score is not None and score.state is PodState.EXACT and not text_only
            routed = max(shared, recent, 0 if exact else held_blocks(estimated, target) * size)
            if routed > indexed:
                unit = target.block_size or size
                routed -= routed % unit
                if score is None or text_only or (score.seq is None and not exact) or score.state is PodState.ESTIMATED:
                    predicted = max(indexed, routed)
                else:
                    if not target.queue:
                        # The events of older prompts have come. If the index lacks those, they were evicted.
                        recent = min(recent, target.unconfirmed.held_blocks(keys, score.seq) * size)
                    known = max(recent, 0 if exact else memory.unlisted_blocks(estimated, target) * size)
                    predicted = max(indexed, known - known % unit)
            cached = max(indexed, routed)
            work = target.pool.prefill_work(cached, tokens)
            if score and indexed > shared and score.tiers.get("gpu") != indexed:
                work += target.pool.prefill_work(0, 1) * _reload_tokens(score.tiers, indexed - shared)
            candidates.append(Candidate(target, score, cached, predicted, shared, work))
        return candidates


def _reload_tokens(tiers: Mapping[str, int], most: int) -> float:
    """The new tokens that cost as much as loading the hit. `most` of it is not in use, and so may need loading."""
    return sum(min(count, most) * _RELOAD_SHARE.get(tier, _STORAGE_SHARE) for tier, count in tiers.items())
