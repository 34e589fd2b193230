"""Part of `make chaos`: requests through two prefill and two decode workers, while those are killed and paused.

Some clients leave at a random moment. Every other request must get the right text, or end in a clear error.
"""

import argparse
import asyncio
import json
import math
import random
import re
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack

import aiohttp

from tests.faults.chaos import HANG_SECONDS, WORDS, Part
from tests.support.processes import answers_ok, free_address, free_endpoint, wait_until
from warmpod_worker.timed import FILLER
from warmpod_worker.transfer import LEASE_SECONDS

USERS, OUTPUT_TOKENS, LEAVING_SHARE = 12, 24, 0.1
FAULT_SECONDS = 5
FAULTS = (
    ("nothing", "kill", ()),
    ("a prefill pod killed", "kill", (0,)),
    ("a decode pod killed", "kill", (2,)),
    ("a prefill pod paused", "pause", (1,)),
    ("a decode pod paused", "pause", (3,)),
    ("one of each killed", "kill", (1, 3)),
    ("both prefill pods killed", "kill", (0, 1)),
)


class SplitChaos:
    def __init__(self, stack, options):
        def start(*arguments):
            return Part(stack, sys.executable, "-m", "warmpod", *arguments)

        self.pods, self.workers, flags = [free_address() for _ in range(4)], [], []
        for pod, role in zip(self.pods, ("prefill", "prefill", "decode", "decode"), strict=True):
            events, replay = free_endpoint(), free_endpoint()
            # Prefills and transfers are slow enough for a fault to land in each of them.
            timing = ["--step-ms", 5, "--prefill-token-us", 300, "--transfer-token-us", 100, "--kv-transfer"]
            sockets = ["--listen", pod, "--events", events, "--replay", replay]
            self.workers.append(start("worker", "--model", "demo", "--backend", "timed", *timing, *sockets))
            flags.append(f"--pod=http://{pod},events={events},replay={replay},role={role}")
        self.listen, self.admin = free_address(), free_address()
        start("router", "--listen", self.listen, "--admin", self.admin, "--processes", options.processes, *flags)
        wait_until(lambda: answers_ok(f"http://{self.admin}/readyz"), "the router", 120)
        self.rng = random.Random(options.seed)
        self.outages, self.outcomes, self.complaints, self.is_over = [], Counter(), [], False

    async def run(self, session):
        self.session = session
        print(f"{'Fault':28}{'split':>8}{'whole':>8}{'broke off':>12}{'left':>8}")
        async with asyncio.TaskGroup() as group:
            for _ in range(USERS):
                group.create_task(self.user())
            for fault in FAULTS:
                await self.strike(*fault)
            self.is_over = True
        await self.check_the_end()

    async def strike(self, name, how, numbers):
        before = self.outcomes.copy()
        self.outages += (outages := [[self.pods[number], time.monotonic(), math.inf] for number in numbers])
        for number in numbers:
            self.workers[number].process.send(signal.SIGKILL if how == "kill" else signal.SIGSTOP)
        await asyncio.sleep(FAULT_SECONDS)
        for number, outage in zip(numbers, outages, strict=True):
            self.workers[number].start() if how == "kill" else self.workers[number].process.send(signal.SIGCONT)
            outage[2] = time.monotonic()
        await self.until(lambda: self.is_zero(self.admin, r"warmpod_pod_healthy", lambda value: 1 - value), "all pods")
        split = self.outcomes["split"]

        async def splits_again():
            return self.outcomes["split"] > split + USERS

        await self.until(splits_again, f"splitting to go on after {name}")
        counts = self.outcomes - before
        print(
            f"{name:28}{counts['split']:>8}{counts['whole']:>8}{counts['broke off']:>12}{counts['left']:>8}", flush=True
        )

    async def user(self):
        messages = []
        while not self.is_over:
            messages = messages if len(messages) < 5 else []
            text = " ".join(self.rng.choices(WORDS, k=10 if messages else 100))
            messages.append({"role": "user", "content": text})
            patience = self.rng.uniform(0, 0.5) if self.rng.random() < LEAVING_SHARE else HANG_SECONDS
            self.outcomes[await self.request(messages, self.rng.random() < 0.5, patience)] += 1
            messages.append({"role": "assistant", "content": FILLER[:OUTPUT_TOKENS]})
            await asyncio.sleep(self.rng.uniform(0, 0.3))

    async def request(self, messages, stream, patience):
        body = {"model": "demo", "messages": messages, "max_tokens": OUTPUT_TOKENS, "stream": stream}
        began, url = time.monotonic(), f"http://{self.listen}/v1/chat/completions"
        try:
            async with asyncio.timeout(patience), self.session.post(url, json=body) as response:
                text = await response.text()
        except (TimeoutError, aiohttp.ClientError) as error:
            if isinstance(error, TimeoutError) and patience < HANG_SECONDS:
                return "left"
            self.complaints.append(f"a request hung or lost its connection: {error!r}")
            return "failed"
        said = "".join(json.loads(piece) for piece in re.findall(r'"content":("[^"]*")', text))
        if response.status == 200 and said == FILLER[:OUTPUT_TOKENS] and '"error"' not in text:
            return "split" if "x-warmpod-prefill-pod" in response.headers else "whole"
        pod, ended = response.headers.get("x-warmpod-pod"), time.monotonic()
        was_struck = any(pod == struck and began <= until and ended >= since for struck, since, until in self.outages)
        if stream and was_struck and said and FILLER.startswith(said) and '"error"' in text:
            return "broke off"
        self.complaints.append(f"a request to {pod} failed with {response.status}: {text[-200:]!r}")
        return "failed"

    async def is_zero(self, address, name, measure=abs):
        async with self.session.get(f"http://{address}/metrics") as response:
            values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", await response.text(), re.MULTILINE)
        return values and not any(measure(float(value)) for value in values)

    async def until(self, condition, what):
        deadline = time.monotonic() + LEASE_SECONDS + HANG_SECONDS
        while not await condition():
            if time.monotonic() > deadline:
                self.complaints.append(f"waited in vain for {what}")
                return
            await asyncio.sleep(0.2)

    async def check_the_end(self):
        load = r"warmpod_router_(?:in_flight|held|pod_in_flight|pod_queued_tokens)"
        await self.until(lambda: self.is_zero(self.admin, load), "the router's load to return to zero")
        for pod in self.pods:
            await self.until(lambda pod=pod: self.is_zero(pod, "vllm:kv_cache_usage_perc"), f"{pod} to free its blocks")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    options, _ = parser.parse_known_args()  # `make chaos` gives both of its parts the same arguments.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    with ExitStack() as stack:
        async with aiohttp.ClientSession() as session:
            await (chaos := SplitChaos(stack, options)).run(session)
    for complaint in chaos.complaints[:20]:
        print(f"FAILED: {complaint}")
    return bool(chaos.complaints)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
