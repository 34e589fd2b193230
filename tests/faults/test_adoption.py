"""The error of adopted blocks, simulated: a router starts before a warm engine, and some traffic bypasses it."""

import logging
import os
import random
from array import array
from collections import Counter

import pytest

from tests.support.events import MODEL, POD, serve
from warmpod_indexer.index import Index
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.streams.state.mirror import StreamCounters
from warmpod_indexer.streams.state.routed_prompts import RoutedPrompts
from warmpod_indexer.streams.state.stream import Stream
from warmpod_proto.kv.events import encode_batch
from warmpod_proto.kv.framing import Message
from warmpod_worker.engine.block_manager import BlockManager

SEEDS = int(os.environ.get("SEEDS", 200)) // 10
BLOCK, CONVERSATIONS, WARM_UP, REQUESTS = 16, 12, 40, 80


def simulate(seed, bypass, totals):
    """Conversations share two system prompts and a few stock turns, so equal tokens turn up in different places."""
    rng = random.Random(seed)

    def text(length):
        return rng.choices(range(50_000), k=length)

    systems, stock_turns = [text(6 * BLOCK), text(9 * BLOCK)], [text(2 * BLOCK) for _ in range(3)]
    conversations = [[] for _ in range(CONVERSATIONS)]
    engine, index = BlockManager(rng.randrange(120, 400), BLOCK), Index()
    stream = Stream(index.add(POD, 0, MODEL), StreamCounters(), 0, has_replay=False, routed=RoutedPrompts())
    for seq in range(WARM_UP + REQUESTS):
        number = rng.randrange(CONVERSATIONS)
        tokens, salt = conversations[number], "tenant" if number % 4 == 0 else None
        if not tokens or len(tokens) > 40 * BLOCK:
            tokens[:] = rng.choice(systems)
        tokens += rng.choice(stock_turns) if rng.random() < 0.3 else text(rng.randrange(BLOCK, 5 * BLOCK))
        prompt = Prompt(MODEL, array("Q", tokens), salt)
        predicted, routed = index.score(prompt)[0].cached_tokens, rng.random() >= bypass
        hit = serve(engine, tokens, salt)
        batch = encode_batch(float(seq), engine.take_events())
        if seq < WARM_UP:
            continue
        if routed:
            stream.note_routed(prompt, seq)
            totals.update(requests=1, too_high=predicted > hit, hit=hit, found=min(predicted, hit))
        stream.receive(Message(b"", seq, batch), seq)


@pytest.mark.parametrize(("bypass", "most_too_high"), [(0.0, 0.002), (0.2, 0.01), (0.5, 0.01)])
@pytest.mark.timeout(180 + SEEDS)
def test_adopted_blocks_are_seldom_wrong(bypass, most_too_high, caplog):
    caplog.set_level(logging.ERROR)
    totals = Counter()
    for seed in range(SEEDS):
        simulate(seed, bypass, totals)
    too_high, found = totals["too_high"] / totals["requests"], totals["found"] / totals["hit"]
    print(f"\n{bypass:.0%} bypass, {totals['requests']} requests: {too_high:.3%} too high, {found:.1%} of hits found")
    assert too_high <= most_too_high
    assert found > 0.6
