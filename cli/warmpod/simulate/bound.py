"""The best that routing could do: all pods' memory as one LRU cache, and no request ever waits for another."""

from warmpod.simulate.blocks import BlockedRequest, SimulatedCache
from warmpod.simulate.results import Result, RunTotals
from warmpod.simulate.settings import Setup
from warmpod.simulate.traffic import Traffic
from warmpod_worker.engine.cost_model import CostModel
from warmpod_worker.engine.scheduler import Scheduler

NAME = "one pooled cache"


def pooled_bound(traffic: Traffic, setup: Setup) -> Result:
    """Runs each request alone, on the fastest pod. The load plays no part."""
    block_size = setup.block_size or traffic.block_size
    cache = SimulatedCache(setup.pods * (setup.cache_tokens // block_size), block_size)
    scheduler = Scheduler(cache, prefill_tokens=setup.prefill_tokens)
    paces = [setup.slowdown] * bool(setup.slow_pods) + [1.0] * (setup.slow_pods < setup.pods)
    cost, tally = CostModel(setup, min(paces)), RunTotals(len(traffic.arrivals))
    for arrival in traffic.arrivals:
        scheduler.add(sequence := BlockedRequest(arrival, block_size).sequence())
        first_token = total = 0.0
        while batch := scheduler.schedule():
            total += (seconds := cost.seconds(batch, batch.max_steps))
            if batch.decodes:
                tally.gaps[round(seconds / batch.max_steps, 4)] += batch.max_steps
            first_token = total if batch.prefills else first_token
            scheduler.fast_forward(batch, batch.max_steps)
        cache.take_events()
        start = (arrival.time - traffic.arrivals[0].time) / setup.speed
        if arrival.follows is not None and not setup.open_loop:
            start = tally.ended_at[arrival.follows] + arrival.think_seconds / setup.speed
        tally.add(sequence.prompt_length, sequence.cached_tokens or 0, first_token, total, start + total)
    return tally.result(NAME)
