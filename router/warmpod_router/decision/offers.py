"""What each pod has of one request's prompt, from the index and from the router's own memory."""

import itertools
import random
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from warmpod_indexer.keys import prompt_keys
from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.decision.memory import PrefixMemory
from warmpod_router.decision.prefix_tree import Keys, Node, held_blocks
from warmpod_router.decision.request import Request
from warmpod_router.decision.speeds import STEP_TOKENS, prefill_work
from warmpod_router.decision.target import Target

SMALL_FLEET = 64
"""Up to this many candidates, every policy looks at them all."""
_LONGEST_HITS = 12
_ROUTED_HITS = 4
_RANDOM_PODS = 24

# What bringing a token back from a slower tier costs, as a share of computing it. Unknown tiers count as storage.
_RELOAD_SHARE = {"gpu": 0.0, "cpu": 0.15}
_STORAGE_SHARE = 0.6

_Path = list[tuple[int, Node[Target]]]


@dataclass(slots=True)
class Offer:
    target: Target
    score: PodScore | None
    cached: int
    """The hit to count on."""
    predicted: int
    """The hit that the engine is expected to report. It leaves out guesses that the pod's events could refute."""
    shared: int
    """The tokens that requests in flight there have in common with this one."""
    work: float
    """Of the prefill, in reference seconds, with the loading from slower tiers."""

    @property
    def state(self) -> PodState:
        return self.score.state if self.score else PodState.ESTIMATED


class Survey:
    """One request, seen against the fleet."""

    def __init__(self, request: Request, pods: Mapping[str, Sequence[Target]], memory: PrefixMemory) -> None:
        self.request = request
        # A large body that could not be read is mostly media, which takes few tokens for its bytes.
        self.tokens = len(request.prompt.tokens) if request.prompt else min(request.size_hint, STEP_TOKENS)
        self.keys: Keys = array("Q")
        """Of the blocks that can be hit. An engine always computes the last token."""
        self.in_flight: _Path = []
        """The prompts in flight that this one starts like, as of the last call of `offers`."""
        self.block_size = memory.block_size
        self._pods = pods
        self._memory = memory
        if prompt := request.prompt:
            self.keys = prompt_keys(prompt, request.base_model or prompt.model, request.adapter, memory.block_size)
            del self.keys[max(0, self.tokens - 1) // memory.block_size :]

    def all_targets(self) -> list[Target]:
        return self._targets_of(self.request.candidates)

    def longest_idle(self) -> list[Target]:
        targets = self.all_targets()
        if len(targets) <= SMALL_FLEET:
            return targets
        return sorted(targets, key=attrgetter("last_chosen"))[:3]

    def promising(self, dice: random.Random) -> list[Target]:
        """In a large fleet: the pods with the longest hits, and enough others to find one with little load."""
        candidates, scores = self.request.candidates, self.request.scores or ()
        if len(candidates) <= SMALL_FLEET:
            return self.all_targets()
        best = list(itertools.islice((score for score in scores if score.pod in candidates), _LONGEST_HITS + 1))
        if len(best) > _LONGEST_HITS and (tied := best[-1].cached_tokens) > scores[-1].cached_tokens:
            # Very many pods have this hit, though not all. Always trying the first few would pile its load on them.
            holders = [score for score in scores if score.cached_tokens == tied]
            best = [score for score in best if score.cached_tokens > tied]
            best += dice.sample(holders, min(len(holders), _LONGEST_HITS))
        pods = [score.pod for score in best if score.cached_tokens > scores[-1].cached_tokens]
        for tree in (self._memory.in_flight, self._memory.unannounced, self._memory.estimated):
            deepest = (target.pod for _, node in reversed(tree.path(self.keys)) for target in reversed(node.holders))
            pods += itertools.islice(deepest, _ROUTED_HITS)
        pods += dice.choices(list(candidates), k=_RANDOM_PODS)
        return self._targets_of(pod for pod in dict.fromkeys(pods) if pod in candidates) or self.all_targets()

    def best_hit(self) -> int:
        """The longest hit that the index knows of among the candidates."""
        candidates = self.request.candidates
        return next((score.cached_tokens for score in self.request.scores or () if score.pod in candidates), 0)

    def offers(self, targets: Sequence[Target], now: float) -> list[Offer]:
        memory, prompt, tokens, size = self._memory, self.request.prompt, self.tokens, self.block_size
        keys = self.keys if prompt and prompt.reads_cache else self.keys[:0]
        self.in_flight = in_flight = memory.in_flight.path(keys)
        unannounced, estimated = memory.unannounced.path(keys), memory.estimated.path(keys)
        text_only = prompt is not None and prompt.estimated
        wanted = {target.pod for target in targets}
        scores = {(score.pod, score.rank): score for score in self.request.scores or () if score.pod in wanted}
        offers = []
        for target in targets:
            target.settle(now)
            score = scores.get((target.pod, target.rank))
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
                        recent = min(recent, target.silence.held_blocks(keys, score.seq) * size)
                    known = max(recent, 0 if exact else memory.unlisted_blocks(estimated, target) * size)
                    predicted = max(indexed, known - known % unit)
            cached = max(indexed, routed)
            work = prefill_work(cached, tokens)
            if score and indexed > shared and score.tiers.get("gpu") != indexed:
                work += _reload_work(score.tiers, indexed - shared)
            offers.append(Offer(target, score, cached, predicted, shared, work))
        return offers

    def _targets_of(self, pods: Iterable[str]) -> list[Target]:
        targets = itertools.chain.from_iterable(filter(None, map(self._pods.get, pods)))
        rank = self.request.rank
        return list(targets) if rank is None else [target for target in targets if target.rank == rank]


def _reload_work(tiers: Mapping[str, int], most: int) -> float:
    """`most` tokens of the hit are not in use, and so may have to be loaded."""
    tokens = sum(min(count, most) * _RELOAD_SHARE.get(tier, _STORAGE_SHARE) for tier, count in tiers.items())
    return prefill_work(0, 1) * tokens
