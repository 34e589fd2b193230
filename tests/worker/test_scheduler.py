from array import array
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import sequence
from warmpod_indexer.index import Index
from warmpod_indexer.prompt import Prompt
from warmpod_proto.kv.events import BlockStored, encode_batch
from warmpod_worker.engine.block_manager import BlockManager
from warmpod_worker.engine.cost_model import CostModel, CostSettings
from warmpod_worker.engine.scheduler import Scheduler
from warmpod_worker.engine.sequence import Adapter
from warmpod_worker.engine.slot_manager import SlotManager

B = 4
ADAPTERS = [None, Adapter("a", 1), Adapter("b", 2)]

# Few different tokens and a shared start, so that prompts hit, branch and repeat.
prompts = st.builds(
    lambda shared, own: [7] * shared + own, st.integers(0, 12), st.lists(st.integers(0, 1), min_size=1, max_size=8)
)
requests = st.builds(
    sequence, prompts, st.integers(1, 14), adapter=st.sampled_from(ADAPTERS), salt=st.sampled_from([None, None, "s"])
)
caches = st.builds(BlockManager, st.integers(5, 14), st.just(B)) | st.builds(
    SlotManager, st.integers(1, 3), st.integers(5, 7), st.just(B)
)


def scheduler_with(sequences, blocks=64, **limits):
    scheduler = Scheduler(BlockManager(blocks, B), **limits)
    for each in sequences:
        scheduler.add(each)
    return scheduler


class Witness:
    """Plays the model's memory and an indexer, and checks the scheduler against both."""

    def __init__(self, scheduler):
        self.scheduler, self.cache = scheduler, scheduler.cache
        self.memory = {}
        self.announced = Counter()
        self.index = Index()
        self.pod = self.index.add("pod", 0, "base")

    def slot(self, each, position):
        return each.blocks[position // B].id * B + position % B

    def meaning(self, each, position):
        return each.adapter, each.salt, tuple(each.tokens[: position + 1])

    def compute(self, batch):
        work = [*((each, 1) for each in batch.decodes), *batch.prefills]
        for each, count in work:
            for position in range(each.computed) if each.copy_from else ():
                self.memory[self.slot(each, position)] = self.memory[each.copy_from.id * B + position]
            for position in range(each.computed, each.computed + count):
                self.memory[self.slot(each, position)] = self.meaning(each, position)
        for each, count in work:
            for position in range(each.computed + count):
                assert self.memory[self.slot(each, position)] == self.meaning(each, position)

    def check(self, probes):
        cache, running = self.cache, self.scheduler.running
        holders = Counter(block for each in running for block in each.blocks)
        assert cache.free_blocks == cache.num_blocks - len(holders)
        if isinstance(cache, BlockManager):
            assert all(block.users == count for block, count in holders.items())
        assert not any(each.blocks for each in self.scheduler.waiting)
        events = cache.take_events()
        for event in events:
            if isinstance(event, BlockStored):
                assert event.parent_block_hash is None or self.announced[event.parent_block_hash] > 0
                self.announced.update(event.block_hashes)
            else:
                self.announced.subtract(event.block_hashes)
                assert min(self.announced.values()) >= 0
        self.pod.apply(encode_batch(1.0, events))
        for probe in probes:
            again = sequence(probe.tokens, adapter=probe.adapter, salt=probe.salt)
            scores = self.index.score(Prompt(probe.adapter.name if probe.adapter else "base", again.tokens, again.salt))
            again.blocks = cache.find_prefix(again)
            assert sum(score.cached_tokens for score in scores) == len(again.blocks) * B
            for position in range(len(again.blocks) * B):
                assert self.memory.get(self.slot(again, position)) == self.meaning(again, position)


@settings(max_examples=120)
@given(
    caches,
    st.lists(st.tuples(st.integers(0, 4), requests, st.integers(0, 40)), min_size=4, max_size=10),
    st.integers(1, 20),
    st.integers(1, 2),
)
def test_every_token_reads_its_own_context_and_events_tell_the_truth(cache, arrivals, prefill_tokens, max_adapters):
    scheduler = Scheduler(cache, max_sequences=4, prefill_tokens=prefill_tokens, max_adapters=max_adapters)
    witness, sequences = Witness(scheduler), [each for _, each, _ in arrivals]
    due, clock = [], 0
    for gap, each, patience in arrivals:
        clock += gap
        due += [(clock, scheduler.add, each), (clock + patience + 1, scheduler.stop, each)]
    for step in range(clock + 42):
        for _, action, each in (entry for entry in due if entry[0] == step):
            action(each)
        batch = scheduler.schedule()
        assert bool(batch) != scheduler.idle
        assert sum(count for _, count in batch.prefills) <= prefill_tokens
        assert len({each.adapter for each in scheduler.running} - {None}) <= max_adapters
        witness.compute(batch)
        scheduler.complete(batch, [len(each.tokens) % 2 for each in batch.sampled()])
        witness.check(sequences if batch else ())
    assert (scheduler.idle, cache.usage) == (True, 0)
    for adapter in ADAPTERS[1:]:
        scheduler.forget_adapter(adapter)
    witness.check(sequences)


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 40)), min_size=1, max_size=6), st.integers(6, 40))
def test_many_steps_at_once_equal_single_steps(shapes, blocks):
    def run(at_once):
        sequences = [sequence(range(100 * n, 100 * n + length), output) for n, (length, output) in enumerate(shapes)]
        scheduler, cost, clock, ended = scheduler_with(sequences, blocks, prefill_tokens=16), CostModel(), 0.0, {}
        while batch := scheduler.schedule():
            steps = batch.max_steps if at_once else 1
            clock += cost.seconds(batch, steps)
            ended |= {each: clock for each in scheduler.fast_forward(batch, steps) if each.finish_reason}
        kept = [len(scheduler.cache.find_prefix(sequence(each.tokens))) for each in sequences]
        return (
            [ended[each] for each in sequences],
            [each.output_length for each in sequences],
            scheduler.preemptions,
            kept,
        )

    (fast_times, *fast), (slow_times, *slow) = run(True), run(False)
    assert fast == slow
    assert fast_times == pytest.approx(slow_times)


def test_a_long_output_takes_two_calls_and_follows_its_script():
    each = sequence([1, 2, 3], 200, script=array("Q", range(150)))
    scheduler, calls = scheduler_with([each]), 0
    while batch := scheduler.schedule():
        scheduler.fast_forward(batch, batch.max_steps)
        calls += 1
    assert (calls, each.tokens.tolist()) == (2, [1, 2, 3, *range(150), *[0] * 50])


def test_a_long_prompt_is_chunked_while_others_decode():
    short, long = sequence([1], 9), sequence(range(25))
    scheduler, steps = scheduler_with([short, long], prefill_tokens=10), []
    while long.finish_reason is None:
        batch = scheduler.schedule()
        steps.append((len(batch.decodes), [count for _, count in batch.prefills]))
        scheduler.fast_forward(batch)
    assert steps == [(0, [1, 9]), (1, [10]), (1, [6])]


def test_a_burst_computes_its_shared_prefix_once():
    burst = [sequence([*range(16), own]) for own in range(3)]
    assert [count for _, count in scheduler_with(burst).schedule().prefills] == [17, 1, 1]


def test_the_newest_sequence_is_preempted_and_reports_its_first_hit():
    old, new = sequence(range(8), 8), sequence(range(50, 58), 8)
    scheduler, ended = scheduler_with([old, new], blocks=5), []
    while batch := scheduler.schedule():
        ended += [each for each in scheduler.fast_forward(batch) if each.finish_reason]
    assert (ended, scheduler.preemptions, new.output_length, new.cached_tokens) == ([old, new], 1, 8, 0)


def test_a_request_whose_adapter_has_no_seat_is_passed_over():
    a, b, base = (sequence([1], 2, adapter=adapter) for adapter in (*ADAPTERS[1:], None))
    scheduler = scheduler_with([a, b, base], max_adapters=1)
    assert scheduler.schedule().adapter_loads == 1
    assert (scheduler.running, list(scheduler.waiting)) == ([a, base], [b])


def test_what_can_never_fit_is_refused_or_cut():
    with pytest.raises(ValueError, match="1 to 8 tokens, not 9"):
        scheduler_with([sequence(range(9))], blocks=2)
    each = sequence(range(6), 100)
    scheduler = scheduler_with([each], blocks=2)
    while batch := scheduler.schedule():
        scheduler.fast_forward(batch)
    assert (each.output_length, each.finish_reason) == (3, "length")


def test_the_cost_of_a_step():
    scheduler = scheduler_with([sequence(range(1000), 50, adapter=ADAPTERS[1])], blocks=300)
    cost, prefill = CostModel(CostSettings(adapter_load_ms=5)), scheduler.schedule()
    assert cost.seconds(prefill) == pytest.approx(
        0.012 + 0.005 + sum(55e-6 + 1.7e-9 * before for before in range(1000))
    )
    scheduler.fast_forward(prefill)
    decode = scheduler.schedule()
    assert cost.seconds(decode, 2) == pytest.approx(2 * 0.012 + 46e-9 * (1001 + 1002))
    assert CostModel(slowdown=2).seconds(decode) == pytest.approx(2 * cost.seconds(decode))
    for steps in (1, 7, 48):
        exactly = cost.seconds(decode, steps)
        assert [cost.steps_to_cover(decode, exactly + late) for late in (0, 1e-6)] == [steps, steps + 1]
    assert cost.steps_to_cover(decode, 99) == decode.max_steps == 49
