"""Scores with `limit`."""

import random
from collections import Counter

import pytest

from tests.indexer.index.publisher import FULL, Publisher, placeholder, prompt, removed, stored
from warmpod_indexer.index import Index
from warmpod_indexer.index.query import IndexQuery
from warmpod_indexer.scores import PodState

WINDOW = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 8}


def odd_fleet(rng):
    """Ranks, block sizes, windows, tiers, holes, other models, and pods that recover or have left."""
    index = Index(seed=0)
    for number in range(rng.randint(1, 40)):
        size, kind = rng.choice([4, 4, 8]), rng.choice(["plain", "plain", "window", "offload"])
        for rank in range(rng.choice([1, 1, 3])):
            pod = Publisher(index, f"pod-{number}", rank, rng.choice(["base"] * 5 + ["other"]))
            if not (blocks := list(range(1, rng.choice([0, 2, 2, 2, rng.randint(0, 12)]) + 1))):
                continue
            pod.send(stored(blocks, size=size, **FULL))
            if kind == "window":
                pod.send(stored(blocks, size=size, **WINDOW), removed(rng.choice(blocks), group_idx=1))
            elif kind == "offload":
                pod.send(placeholder(*blocks), removed(*blocks[rng.randrange(len(blocks)) :]))
            elif rng.random() < 0.3:
                pod.send(removed(rng.choice(blocks)))
            pod.cache.state = rng.choice([PodState.EXACT] * 4 + [PodState.PARTIAL, PodState.RECOVERING])
        if rng.random() < 0.1:
            index.remove(f"pod-{number}")
    return index


def best_hits(scores):
    return {score.pod: score.cached_tokens for score in reversed(scores)}


@pytest.mark.parametrize("seed", range(3))
def test_a_limited_answer_is_the_top_of_the_whole_one(each_kernel, seed):
    rng = random.Random(seed)
    for _ in range(30):
        index = odd_fleet(rng)
        for _ in range(10):
            asked, limit = prompt(rng.choice([0, 8, 9, 16, rng.randint(1, 100)])), rng.randint(1, 12)
            also = {f"pod-{rng.randrange(45)}" for _ in range(rng.choice([0, 0, 3]))}
            pods = rng.choice([None, None, {f"pod-{rng.randrange(45)}" for _ in range(20)}])
            whole, limited = index.score(asked, pods), index.score(asked, pods, limit, also)
            everyone, listed = best_hits(whole), best_hits(limited)
            assert limited == [score for score in whole if score.pod in listed]
            assert sorted(listed.values())[-limit:] == sorted(everyone.values())[-limit:]
            assert also & everyone.keys() <= listed.keys()
            assert len(listed.keys() - also) <= limit


@pytest.mark.parametrize("length", [0, 8, 9, 30])
def test_pods_that_tie_take_turns_and_the_rest_are_never_scored(each_kernel, monkeypatch, length):
    index, scored, scores = Index(seed=0), [], IndexQuery.scores
    for number in range(100):
        Publisher(index, f"pod-{number}").send(stored([1, 2]))
    monkeypatch.setattr(IndexQuery, "scores", lambda query, pods: scored.append(len(pods)) or scores(query, pods))
    listed = Counter(score.pod for _ in range(500) for score in index.score(prompt(length), limit=4))
    assert len(listed) == 100
    assert max(listed.values()) < 45
    assert len(scored) == 500
    assert max(scored) <= 8
