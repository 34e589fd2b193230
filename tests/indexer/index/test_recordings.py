"""Scores against what real vLLM and SGLang reported."""

import pytest

from tests.support import recordings
from tests.support.recordings import Batch
from warmpod_indexer.engines.sglang import Sglang
from warmpod_indexer.index import Fault, Index
from warmpod_indexer.pods import ServedModels
from warmpod_indexer.scores import PodState


def replay(name, before_batch=lambda index, cache, batch: True, before_probe=lambda index, probe: True):
    """The index, and for each probe the predicted tokens less the engine's. Either hook can skip its step."""
    meta, steps = recordings.read(name)
    index, errors = Index(), []
    cache = index.add("pod", 0, meta["model"])
    cache.state = PodState.EXACT
    for step in steps:
        if isinstance(step, Batch):
            if before_batch(index, cache, step):
                cache.apply(step.payload)
        elif before_probe(index, step):
            errors.append(sum(score.cached_tokens for score in index.score(step.prompt)) - step.cached_tokens)
    return index, errors


def test_all_recordings_are_there():
    probes = {name: len(replay(name)[1]) for name in recordings.PREDICTABLE}
    sglang = [probes.pop(name) for name in recordings.PREDICTABLE if name.startswith("sglang")]
    assert (len(probes), sum(probes.values()), len(sglang), sum(sglang)) == (53, 3153, 14, 548)


@pytest.mark.parametrize("name", recordings.PREDICTABLE)
def test_every_probe_is_predicted(each_kernel, name):
    index, errors = replay(name)
    assert set(errors) == {0}
    assert index.get("pod").state is PodState.EXACT
    # Partial entries are of no use there, so their removals find nothing.
    assert index.faults == ({Fault.UNKNOWN_REMOVAL: 2} if "small_window_blocks" in name else {})


@pytest.mark.parametrize("name", [name for name in recordings.PREDICTABLE if "offload" in name])
def test_tiers_split_the_hit_as_the_engine_does(name):
    def check(index, probe):
        assert index.score(probe.prompt)[0].tiers.get("cpu", 0) == probe.line["external_cached_tokens"]

    replay(name, before_probe=check)


@pytest.mark.parametrize("name", recordings.PREDICTABLE)
def test_a_dump_carries_everything(name):
    def through_another_index(_, cache, batch):
        copy = Index().add("elsewhere", 0, "an alias")
        copy.load(cache.dump())
        cache.drop_blocks()
        cache.load(copy.dump())
        return True

    assert set(replay(name, through_another_index)[1]) == {0}


@pytest.mark.parametrize("period", [4, 9, 23])
def test_no_score_is_too_high_after_a_gap(period):
    errors = []
    for name in recordings.PREDICTABLE:

        def lose(_, cache, batch):
            if lost := batch.seq % period == period - 1:
                cache.drop_blocks()
                cache.state = PodState.PARTIAL
            return not lost

        errors += replay(name, lose)[1]
    assert min(errors) < max(errors) == 0


def test_a_model_with_windows_only_is_predicted_but_not_called_exact():
    index, errors = replay("sched_0.35.0_x_swa_only")
    assert (set(errors), index.get("pod").state) == ({0}, PodState.PARTIAL)


@pytest.mark.parametrize(("name", "too_high"), [("swa", 11), ("mamba", 23)])
def test_sglang_s_hybrid_models_get_upper_bounds_and_say_so(name, too_high):
    def recognise(index, _):
        index.set_engine("pod", Sglang().read("/server_info", recordings.sglang_server_info(name)))
        return True

    index, errors = replay(f"sglang_1.0.1_x_{name}", before_probe=recognise)
    assert (min(errors), len(errors) - errors.count(0), len(errors)) == (0, too_high, 51)
    assert index.get("pod").state is PodState.ESTIMATED


def test_partial_entries_give_a_lower_bound_and_say_so():
    index, errors = replay("sched_0.35.0_x_mamba_unit")
    assert (max(errors), errors.count(0), len(errors)) == (0, 64, 77)
    assert index.get("pod").state is PodState.PARTIAL


@pytest.mark.parametrize("name", ["sched_0.35.0_x_lora_reload", "server_x_lora_reload"])
def test_a_reloaded_adapter_is_predicted_once_its_path_is_known(name):
    meta, _ = recordings.read(name)
    paths = iter("XXXYYYX")  # As the steps in the recording's first line tell.

    def list_models(index, probe):
        index.set_models("pod", ServedModels((meta["model"],), adapters={probe.prompt.model: next(paths)}))
        return True

    assert set(replay(name, before_probe=list_models)[1]) == {0}
