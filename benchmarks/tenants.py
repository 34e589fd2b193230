"""Tenants that share two timed workers, beside the same traffic without tenants: `make bench-tenants`.

Each run has a router and workers of its own, and a case's runs go side by side. Workers are three times as slow as by
default, so that the machine's CPU is not what limits them.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import msgspec
import uvloop
import yaml

from benchmarks.measure import cpu_seconds, percentile, print_table
from tests.support.fleet import INSTANT, pod_flags, workers
from tests.support.processes import free_address, warmpod

PODS = 2
STEP, PREFILL_TOKEN, STEP_TOKENS = 36e-3, 165e-6, 8192
SLOW = ("--step-ms", STEP * 1e3, "--prefill-token-us", PREFILL_TOKEN * 1e6)
SLOW += ("--decode-context-ns", 138, "--prefill-context-ns", 5.1)
WARM_UP = 30
"""Seconds that are left out of throughput and shares. They hold the start of a load, when little ends."""
CHAT = {"rate": 1.0, "prompt": 600, "output": 20}


class Run:
    """A client of one router. It notes each answer by tenant."""

    def __init__(self, fleet, url, pid):
        self.fleet, self.url, self.pid = fleet, url, pid
        self.first_tokens, self.answers = defaultdict(list), defaultdict(list)
        self.session = self.started = None

    async def ask(self, tenant, prompt, output, stream=False):
        fields = {"model": "demo", "prompt": prompt, "max_tokens": output, "ignore_eos": True, "stream": stream}
        headers, sent = {"Content-Type": "application/json", "x-tenant": tenant}, time.monotonic()
        async with self.session.post(self.url, data=msgspec.json.encode(fields), headers=headers) as response:
            if response.status == 429:
                return
            response.raise_for_status()
            if stream:
                await response.content.readany()
                self.first_tokens[tenant].append(time.monotonic() - sent)
                await response.read()
            elif (usage := (await response.json())["usage"]) and time.monotonic() > self.started + WARM_UP:
                self.answers[tenant].append((usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]))

    async def offer(self, tenant, rate, prompt, output, stream):
        """Poisson arrivals, whatever comes back. Sizes are from half to one and a half times those given."""
        dice, due = random.Random(tenant), time.monotonic()
        async with asyncio.TaskGroup() as requests:
            while True:
                due += dice.expovariate(rate)
                await asyncio.sleep(due - time.monotonic())
                length, answer = (max(1, int(each * dice.uniform(0.5, 1.5))) for each in (prompt, output))
                requests.create_task(self.ask(tenant, text(dice, length), answer, stream))

    async def keep_busy(self, tenant, connections, make_prompt, output):
        async def connection(number):
            dice = random.Random(f"{tenant} {number}")
            while True:
                await self.ask(tenant, make_prompt(dice), output)

        await asyncio.gather(*map(connection, range(connections)))

    def tokens_served(self):
        return sum(
            worker.metric(f"vllm:{kind}_tokens_total") for worker in self.fleet for kind in ("prompt", "generation")
        )

    def hit_rate(self):
        answers = list(itertools.chain(*self.answers.values()))
        return sum(cached for _, cached in answers) / sum(tokens for tokens, _ in answers)


def text(dice, tokens):
    """The demo model has a token for each byte."""
    return dice.randbytes(tokens // 2 + 1).hex()[:tokens]


@contextmanager
def run_of(tenants, *worker_flags):
    listen, admin = free_address(), free_address()
    with tempfile.TemporaryDirectory() as folder, workers(PODS, *worker_flags) as fleet:
        path = Path(folder, "tenants.yaml")
        path.write_text(yaml.safe_dump({"tenants": tenants}))
        flags = ["--tenants-file", path, "--tenant-header", "x-tenant"] if tenants else []
        with warmpod("router", "--listen", listen, "--admin", admin, *flags, *pod_flags(fleet)) as router:
            router.wait_for(f"http://{admin}/readyz", 120)
            yield Run(fleet, f"http://{listen}/v1/completions", router.pid)


def new_session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


async def drive(run, seconds, *loads):
    """Returns the tokens that the workers served after the warm-up."""
    async with new_session() as run.session, asyncio.TaskGroup() as group:
        run.started, tasks = time.monotonic(), [group.create_task(load) for load in loads]
        await asyncio.sleep(WARM_UP)
        before = await asyncio.to_thread(run.tokens_served)
        await asyncio.sleep(seconds - WARM_UP)
        served = await asyncio.to_thread(run.tokens_served) - before
        for task in tasks:
            task.cancel()
    return served


@dataclass
class Flood:
    """`rate` is three times what the workers serve of such requests without tenants."""

    rate: float
    prompt: int
    output: int
    stream: bool = False
    worker_flags: tuple = ()

    async def __call__(self, stack, seconds):
        priorities = {"chat": {"priority": 10}, "batch": {}}
        alone, plain, shared = (
            stack.enter_context(run_of(tenants, *SLOW, *self.worker_flags)) for tenants in (priorities, {}, priorities)
        )
        flood = ("batch", self.rate, self.prompt, self.output, self.stream)
        _, plain_tokens, tokens = await asyncio.gather(
            drive(alone, seconds, alone.offer("chat", **CHAT, stream=True)),
            *(
                drive(run, seconds, run.offer("chat", **CHAT, stream=True), run.offer(*flood))
                for run in (plain, shared)
            ),
        )
        quiet, without, p90 = (percentile(run.first_tokens["chat"], 0.9) for run in (alone, plain, shared))
        limit = quiet * (2 if self.worker_flags else 1) + 2 * (STEP + STEP_TOKENS * PREFILL_TOKEN)
        offered = self.rate * (self.prompt + self.output) * (seconds - WARM_UP) / plain_tokens
        return [
            (
                f"Chat's p90 TTFT, {quiet:.2f} s alone",
                f"{without:.2f} s",
                f"{p90:.2f} s",
                f"{limit:.2f} s",
                p90 <= limit,
            ),
            (
                f"Throughput, at {offered:.1f} times offered",
                "100%",
                f"{tokens / plain_tokens:.0%}",
                "90%",
                tokens >= 0.9 * plain_tokens,
            ),
        ]


async def weights(stack, seconds):
    """Each tenant has enough connections to fill the workers alone."""
    runs = [stack.enter_context(run_of(tenants, *SLOW)) for tenants in ({}, {"heavy": {"weight": 3}, "light": {}})]

    def loads(run):
        prompt = partial(text, tokens=2000)
        return run.keep_busy("heavy", 160, prompt, 20), run.keep_busy("light", 800, prompt, 20)

    await asyncio.gather(*(drive(run, seconds, *loads(run)) for run in runs))
    without, share = (len(run.answers["heavy"]) / sum(map(len, run.answers.values())) for run in runs)
    return [("The share of weight 3", f"{without:.0%}", f"{share:.0%}", "70 to 80%", 0.7 <= share <= 0.8)]


async def locality(stack, seconds):
    """The 20 prefixes fit the two caches together, and not one alone."""
    prefixes = {f"team-{number}": text(random.Random(number), 6000) for number in range(20)}
    flags = (*SLOW, "--cache-tokens", 90_000)
    runs = [stack.enter_context(run_of(tenants, *flags)) for tenants in ({}, {name: {} for name in prefixes})]

    def loads(run):
        for name, prefix in prefixes.items():
            yield run.keep_busy(name, 2, lambda dice, prefix=prefix: prefix + text(dice, 400), 20)

    await asyncio.gather(*(drive(run, seconds, *loads(run)) for run in runs))
    without, rate = (run.hit_rate() for run in runs)
    return [("Hit rate", f"{without:.1%}", f"{rate:.1%}", f"{without - 0.03:.1%}", rate >= without - 0.03)]


async def many_tenants(stack, _seconds):
    """The routers take turns, and the ratio is the median of the rounds' ratios."""
    limits = {"max-in-flight": 100, "tokens-per-minute": 10**7}
    names = [f"team-{number}" for number in range(1000)]
    listed = {name: {"priority": number % 3} | limits for number, name in enumerate(names)}
    runs = [stack.enter_context(run_of(tenants, *INSTANT)) for tenants in ({}, listed)]
    dice, costs = random.Random(0), ([], [])

    async def connection(run, turns):
        for name in turns:
            await run.ask(name, text(dice, 4000), 1)

    async with AsyncExitStack() as sessions:
        for run in runs:
            run.session, run.started = await sessions.enter_async_context(new_session()), time.monotonic()
        for _ in range(8):
            for run, cost in zip(runs, costs, strict=True):
                before, turns = cpu_seconds(run.pid), iter(names)
                await asyncio.gather(*(connection(run, turns) for _ in range(8)))
                cost.append((cpu_seconds(run.pid) - before) / len(names) * 1e6)
    without, cost = (each[1:] for each in costs)  # The first round warms up.
    ratio = statistics.median(mine / theirs for mine, theirs in zip(cost, without, strict=True))
    return [("Router CPU a request", f"{statistics.median(without):.0f} us", f"{ratio:.0%}", "110%", ratio <= 1.1)]


CASES = {
    "short": Flood(84, 400, 20),
    "short-streamed": Flood(84, 400, 20, stream=True),
    "long": Flood(3.8, 8000, 20),
    "seats": Flood(24, 200, 200, worker_flags=("--max-sequences", 32)),
    "cache": Flood(13, 1000, 200, worker_flags=("--cache-tokens", 30_000)),
    "weights": weights,
    "locality": locality,
    "many-tenants": many_tenants,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--seconds", type=float, default=100)
    arguments, rows = parser.parse_args(), []
    for name in arguments.case or CASES:
        with ExitStack() as stack:
            rows += [(name, *row) for row in uvloop.run(CASES[name](stack, arguments.seconds))]
    print_table("Tenants", ("Case", "Figure", "Without tenants", "With", "Target", "Met"), rows)
    sys.exit(not all(row[-1] for row in rows))


if __name__ == "__main__":
    main()
