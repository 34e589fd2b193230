"""Many pods, models and adapters in one index."""

import mmap
from array import array
from pathlib import Path

from tests.indexer.index.publisher import Publisher, prompt, removed, stored
from warmpod_indexer.index import Index
from warmpod_indexer.keys import prompt_keys
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.scores import PodScore, PodState


def adapter(hashes, name, number=1, **fields):
    return stored(hashes, lora_id=number, lora_name=name, extra_keys=[[name]] * len(hashes), **fields)


def test_ranks_and_block_sizes_are_apart_and_the_best_comes_first(pod):
    pod.send(stored([1]))
    Publisher(pod.index, "pod", 1).send(stored([1, 2]))
    Publisher(pod.index, "wide").send(stored([1, 2], size=6))
    pod.index.add("silent", 0, "base")
    pod.cache.seq = 41
    assert pod.index.score(prompt(13)) == [
        PodScore("wide", 0, 12, {"gpu": 12}, PodState.EXACT, None),
        PodScore("pod", 1, 8, {"gpu": 8}, PodState.EXACT, None),
        PodScore("pod", 0, 4, {"gpu": 4}, PodState.EXACT, 41),
        PodScore("silent", 0, 0, {}, PodState.ESTIMATED, None),
    ]
    assert [score.pod for score in pod.index.score(prompt(13), ["silent", "absent"])] == ["silent"]
    assert pod.index.llm_d_scores(prompt(12)) == {"pod": 2, "wide": 3}
    assert pod.index.score(prompt(13, "other")) == []


def test_any_number_of_pods_can_hold_a_block(each_kernel):
    index = Index()
    pods = [Publisher(index, f"pod{number}") for number in range(2000)]
    for number, pod in enumerate(pods):
        pod.send(stored([1, 2, 3]), removed(1 + number % 4))
    hits = {score.pod: score.cached_tokens for score in index.score(prompt(13))}
    assert hits == {f"pod{number}": 4 * (number % 4) for number in range(2000)}


def test_bases_and_adapters_of_one_name_are_three_caches(pod):
    other, named_x = Publisher(pod.index, "other", model="other"), Publisher(pod.index, "named", model="x")
    pod.send(adapter([1], "x"))
    other.send(adapter([1, 2], "x"))
    named_x.send(stored([1, 2, 3]))
    assert (pod.hit(13, "x"), other.hit(13, "x"), named_x.hit(13, "x"), pod.hit(13)) == (4, 8, 12, 0)
    assert (pod.hit(13, "base:x"), other.score(13, "base:x")) == (4, None)
    roots = [("base", "x"), ("other", "x"), ("x", None), ("basex", None), ("base", ""), ("base", None)]
    assert len({prompt_keys(prompt(4), *root, 4)[0] for root in roots}) == len(roots)


def test_aliases_reach_blocks_stored_before_the_models_were_known(each_kernel):
    pod = Publisher(model=None)
    pod.send(stored([1]))
    assert pod.score(9) is None
    pod.index.set_models("pod", ServedModels(("base", "alias")))
    pod.send(stored([2], 4, parent=1), stored([3], 20))
    assert pod.hit(9) == pod.hit(9, "alias") == 8


def test_another_model_at_the_same_address_inherits_nothing(pod):
    pod.index.set_models("pod", ServedModels(("base",)))
    pod.send(stored([1]))
    pod.index.set_models("pod", ServedModels(("next",)))
    assert (pod.score(5), pod.hit(5, "next"), pod.cache.block_size) == (None, 0, None)


def test_an_adapter_scores_only_while_loaded_from_the_same_path(pod):
    def serve(**adapters):
        pod.index.set_models("pod", ServedModels(("base",), adapters=adapters))

    serve(a="/one")
    pod.send(adapter([1, 2], "a"))
    serve()
    assert pod.score(9, "a") is None
    serve(a="/two")
    assert pod.hit(9, "a") == 0
    pod.send(adapter([3], "a", 2))
    assert (pod.hit(9, "a"), pod.cache.state) == (4, PodState.EXACT)
    serve(a="/one")
    assert pod.hit(9, "a") == 8


def test_blocks_that_came_before_the_news_of_a_new_path_make_the_pod_partial(pod):
    pod.index.set_models("pod", ServedModels(("base",), adapters={"a": "/one"}))
    pod.send(adapter([1], "a", 1))
    pod.send(adapter([2], "a", 2))
    pod.index.set_models("pod", ServedModels(("base",), adapters={"a": "/two"}))
    assert (pod.hit(9, "a"), pod.cache.state) == (0, PodState.PARTIAL)


def test_a_pod_that_leaves_is_purged_in_slices_with_its_queued_events(pod):
    pod.send(stored(range(50_000), token_ids=list(range(50_000)), size=1))
    pod.index.remove("pod")
    pod.send(stored([1], size=1))
    assert (pod.index.blocks, pod.score(5), list(pod.index.caches())) == (0, None, [])
    successor = Publisher(pod.index)
    successor.send(stored([9], size=1))
    assert successor.hit(array("Q", range(100))) == 0
    assert pod.index.tidy()
    while pod.index.tidy():
        pass
    assert (successor.hit(5), successor.hit(array("Q", range(100)))) == (1, 0)


def test_memory_goes_back_to_the_system_when_blocks_go():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    pod, batches = Publisher(), [range(start, start + 10_000) for start in range(0, 1_000_000, 10_000)]
    empty = resident()
    for hashes in batches:
        pod.send(stored(hashes, token_ids=list(hashes), size=1))
    full = resident()
    for hashes in batches:
        pod.send(removed(*hashes))
    assert full - empty > 28 * 1_000_000
    assert resident() - empty < (full - empty) / 5
