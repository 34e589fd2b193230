"""A rolling update of real timed workers behind a real router, with and without --warm."""

import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import msgspec
import uvloop

from benchmarks.measure import print_table
from tests.support.fleet import workers
from tests.support.processes import free_address, warmpod

PODS, CONVERSATIONS, OPENING_TOKENS = 4, 16, 16_000
SETTLE_SECONDS, STEP_SECONDS, PAUSE_SECONDS = 30, 12, 6


async def converse(session, url, number, started, turns):
    dice = random.Random(number)
    history = list(random.randbytes(OPENING_TOKENS))
    await asyncio.sleep(number * PAUSE_SECONDS / CONVERSATIONS)
    while (sent := time.monotonic()) < started + SETTLE_SECONDS + PODS * STEP_SECONDS:
        history += random.randbytes(300)
        body = {"prompt": history, "max_tokens": 20, "stream": True, "stream_options": {"include_usage": True}}
        async with session.post(url, json=body | {"model": "demo"}, raise_for_status=True) as response:
            answer = await response.content.readany()
            first_token = time.monotonic() - sent
            answer += await response.read()
        usage = msgspec.json.decode(answer.split(b"data: ")[-2])["usage"]
        if sent > started + SETTLE_SECONDS:
            turns.append((first_token, usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]))
        await asyncio.sleep(dice.expovariate(1 / PAUSE_SECONDS))


async def roll(url, write_fleet, is_rolled):
    started, turns = time.monotonic(), []
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as group:
        for number in range(CONVERSATIONS):
            group.create_task(converse(session, url, number, started, turns))
        for step in range(PODS * is_rolled):
            await asyncio.sleep(started + SETTLE_SECONDS + step * STEP_SECONDS - time.monotonic())
            write_fleet(step + 1)
    return [len(turns), *map(statistics.fmean, zip(*turns, strict=True))]


def run(fleet, is_rolled, *flags):
    listen, admin = free_address(), free_address()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "router.yaml"

        def write_fleet(replaced):
            config.write_bytes(msgspec.json.encode({"pod": [each.pod for each in fleet[replaced : replaced + PODS]]}))

        write_fleet(0)
        with warmpod("router", "--config", config, "--listen", listen, "--admin", admin, *flags) as router:
            router.wait_for(f"http://{admin}/readyz")
            return uvloop.run(roll(f"http://{listen}/v1/completions", write_fleet, is_rolled))


def main():
    with workers(2 * PODS, "--cache-tokens", 400_000, "--max-model-len", 100_000) as fleet:
        runs = {"No update": run(fleet, False), "Update": run(fleet, True), "With --warm": run(fleet, True, "--warm")}
    rows = [[name, turns, f"{ttft:.3f}", f"{tokens:,.0f}"] for name, (turns, ttft, tokens) in runs.items()]
    print_table(f"Live: {PODS} timed workers", ["Run", "Turns", "Mean TTFT (s)", "Computed tokens a turn"], rows)
    calm, cold, warm = (ttft for _, ttft, _ in runs.values())
    print(f"--warm removes {(cold - warm) / (cold - calm):.0%} of the rise in mean TTFT")


if __name__ == "__main__":
    main()
