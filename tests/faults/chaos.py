"""`make chaos`: requests through real processes on loopback, while workers, sidecars, indexer and Redis fail.

A further pod joins three times. It passes its checks, and refuses every request, hangs, or streams an error.
A router with several processes also loses a front end.
"""

import argparse
import asyncio
import json
import math
import os
import random
import re
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from tests.support.processes import Process, children_of, free_address, free_endpoint, free_port, holder_of
from tests.support.scripted_pods import DONE, answer, hang, scripted_pods, status, stream

WORKERS, USERS, OUTPUT_TOKENS = 3, 24, 24
HANG_SECONDS = 60
EXACT_WITHIN_SECONDS = 5
PATIENCE_SECONDS = 3
ERROR_EVENT = b'data: {"error": {"message": "generation failed", "code": 500}}\n\n'
WORDS = "cache pod block token prefix router index event replay answer question system".split()  # noqa: SIM905


async def fail_in_stream(request):
    streamed = json.loads(await request.read())["stream"]
    return await (stream(ERROR_EVENT, DONE) if streamed else status(500))(request)


class Part:
    """A process that can be killed and started again."""

    def __init__(self, stack, *command):
        self._stack, self._command = stack, command
        self.start()

    def start(self):
        self.process = self._stack.enter_context(Process(*self._command, cwd=tempfile.gettempdir()))


class User:
    """A client with one connection at a time."""

    def __init__(self):
        self.socket = None
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1, socket_factory=self._open))

    def _open(self, address):
        self.socket = socket.socket(*address[:3])
        return self.socket

    def served_by(self, pids):
        is_open = self.socket is not None and self.socket.fileno() >= 0
        return holder_of(pids, self.socket.getsockname()[1]) if is_open else None


class Deployment:
    def __init__(self, stack, broken_pod, seen, processes):
        self.broken_pod, self.seen, self.processes = broken_pod, seen, processes
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="warmpod-chaos-")))

        def start(*arguments):
            return Part(stack, sys.executable, "-m", "warmpod", *arguments)

        port = free_port()
        self.redis = Part(stack, "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "")
        self.pods = [free_address() for _ in range(WORKERS)]
        self.workers, self.sidecars, shared = [], [], ["--redis", f"redis://127.0.0.1:{port}"]
        for number, pod in enumerate(self.pods):
            engine_events, engine_replay, events, replay = (free_endpoint() for _ in range(4))
            # The engines' logs are far shorter than their lives, so that replay alone cannot heal anything.
            worker = ["--model", "demo", "--backend", "timed", "--step-ms", 5, "--cache-tokens", 32768]
            worker += ["--events", engine_events, "--replay", engine_replay, "--replay-batches", 1500]
            self.workers.append(start("worker", "--listen", pod, *worker))
            sidecar = ["--engine-events", engine_events, "--engine-replay", engine_replay, "--events", events]
            sidecar += ["--replay", replay, "--state-dir", folder / str(number), "--checkpoint-interval", 1]
            self.sidecars.append(start("sidecar", "--engine", f"http://{pod}", *sidecar))
            shared += ["--pod", f"http://{pod},events={events},replay={replay}"]
        self.listen, self.admin, self.http, grpc = (free_address() for _ in range(4))
        self.indexer = start("indexer", "--http", self.http, "--grpc", grpc, "--checkpoint-interval", 1, *shared)
        flags = ["--listen", self.listen, "--admin", self.admin, "--indexer", grpc, "--pod", broken_pod.spec]
        self.router = start("router", "--processes", processes, *flags, *shared)


class Chaos:
    def __init__(self, deployment, session, options):
        self.deployment, self.session = deployment, session
        self.requests, self.rate, self.rng = options.requests, options.rate, random.Random(options.seed)
        self.system = {"role": "system", "content": self.text(80)}
        self.sent = self.allowed = 0
        self.next_at = 0.0
        self.patience = HANG_SECONDS
        self.outages = []
        """[pod, from, until] of each killed or paused worker."""
        self.users = [User() for _ in range(USERS)]
        self.doomed = set()
        """The sockets that a killed front end held, or may have had in its backlog."""
        self.outcomes, self.complaints, self.slowest = Counter(), [], 0.0

    def text(self, words):
        return " ".join(self.rng.choices(WORDS, k=words))

    async def run(self):
        parts = self.deployment
        await self.until(self.all_exact)
        await self.until(lambda: self.get(f"http://{parts.admin}/readyz"))
        parts.broken_pod.health = status(503)
        await self.until(lambda: self.has_metric(f'warmpod_pod_healthy{{pod="{parts.broken_pod.id}"}} 0'))
        faults = [
            ("worker killed", "kill", 2, [parts.workers[0]]),
            ("worker paused", "pause", 6, [parts.workers[1]]),
            ("sidecar killed", "kill", 2, [parts.sidecars[2]]),
            ("sidecar paused", "pause", 5, [parts.sidecars[0]]),
            ("indexer killed", "kill", 2, [parts.indexer]),
            ("indexer paused", "pause", 5, [parts.indexer]),
            ("Redis killed", "kill", 4, [parts.redis]),
            ("Redis paused", "pause", 5, [parts.redis]),
            ("indexer and Redis killed", "kill", 2, [parts.indexer, parts.redis]),
            ("worker and sidecar killed", "kill", 2, [parts.workers[2], parts.sidecars[2]]),
            *[("front end killed",)] * (parts.processes > 1),
            ("a pod refuses", status(400)),
            ("a pod hangs", hang),
            ("a pod streams errors", fail_in_stream),
        ]
        print(f"{'Fault':28}{'down':>6}{'indexer up after':>18}{'all exact after':>18}{'slowest request':>18}")
        async with asyncio.TaskGroup() as group:
            for user in self.users:
                group.create_task(self.converse(user))
            for number, fault in enumerate(faults):
                # Each fault gets its share of the requests, and strikes early in it.
                start, self.allowed = self.allowed, self.requests * (number + 1) // len(faults)
                while self.sent < start + (self.allowed - start) // 10:
                    await asyncio.sleep(0.01)
                await {1: self.kill_front_end, 2: self.add_broken_pod, 4: self.strike}[len(fault)](*fault)
        await self.check_the_end()

    async def strike(self, name, how, seconds, parts):
        pods = [
            pod for pod, worker in zip(self.deployment.pods, self.deployment.workers, strict=True) if worker in parts
        ]
        outages = [[pod, time.monotonic(), math.inf] for pod in pods]
        self.outages += outages
        self.slowest = 0.0
        for part in parts:
            part.process.kill() if how == "kill" else part.process.send(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        for part in parts:
            part.start() if how == "kill" else part.process.send(signal.SIGCONT)
        back_at = time.monotonic()
        for outage in outages:
            outage[2] = back_at
        await self.until(lambda: self.get(f"http://{self.deployment.http}/healthz"))
        indexer_start = time.monotonic() - back_at
        await self.until(self.all_exact)
        took = time.monotonic() - back_at  # For a killed process, this includes its start.
        if self.deployment.indexer in parts and took > EXACT_WITHIN_SECONDS:
            self.complaints.append(f"{name}: the indexer took {took:.1f} s to be exact")
        while self.sent < self.allowed:
            await asyncio.sleep(0.05)
        print(f"{name:28}{seconds:>4} s{indexer_start:>16.1f} s{took:>16.1f} s{self.slowest:>16.1f} s", flush=True)

    async def kill_front_end(self, name):
        """The one with the most connections."""
        pids, self.slowest = children_of(self.deployment.router.process.pid), 0.0
        holders = {user.socket: user.served_by(pids) for user in self.users}
        victim, killed_at = max(pids, key=list(holders.values()).count), time.monotonic()
        self.doomed = {each for each, pid in holders.items() if pid in (victim, None)}
        os.kill(victim, signal.SIGKILL)
        while victim in children_of(self.deployment.router.process.pid):
            time.sleep(0.001)  # No user may connect to it while it dies.
        await self.until(lambda: self.has_metric("warmpod_router_front_end_restarts_total 1.0"))
        await self.until(lambda: self.has_metric(f"warmpod_router_front_ends {len(pids)}.0"))
        back = f"it served again after {time.monotonic() - killed_at:.1f} s"
        while self.sent < self.allowed:
            await asyncio.sleep(0.05)
        print(f"{name:28}{back:>42}{self.slowest:>16.1f} s", flush=True)

    async def add_broken_pod(self, name, act):
        pod, seen, start = self.deployment.broken_pod, self.deployment.seen, self.sent
        seen.clear()
        self.slowest, self.patience = 0.0, PATIENCE_SECONDS if act is hang else HANG_SECONDS
        pod.unscripted, pod.health = act, answer
        while self.sent < self.allowed:
            await asyncio.sleep(0.05)
        pod.health, sent = status(503), self.sent - start
        await self.until(lambda: self.has_metric(f'warmpod_pod_healthy{{pod="{pod.id}"}} 0'))
        self.patience = HANG_SECONDS
        if not 0 < len(seen) <= sent / (WORKERS + 1):
            self.complaints.append(f"{name}: it got {len(seen)} of {sent} requests")
        print(f"{name:28}{f'it got {len(seen)} of {sent} requests':>42}{self.slowest:>16.1f} s", flush=True)

    async def has_metric(self, line):
        return line in (await self.get(f"http://{self.deployment.admin}/metrics") or "")

    async def converse(self, user):
        messages = []
        while self.sent < self.requests:
            if self.sent >= self.allowed or time.monotonic() < self.next_at:
                await asyncio.sleep(max(0.005, self.next_at - time.monotonic()))
                continue
            self.sent, self.next_at = self.sent + 1, max(self.next_at, time.monotonic() - 0.1) + 1 / self.rate
            if not 0 < len(messages) < 12:
                messages = [self.system]
            messages.append({"role": "user", "content": self.text(20)})
            self.outcomes[await self.request(user, messages, stream=self.rng.random() < 0.5)] += 1
            messages.append({"role": "assistant", "content": self.text(4)})
        await user.session.close()

    async def request(self, user, messages, stream, is_retry=False):
        body = {"model": "demo", "messages": messages, "max_tokens": OUTPUT_TOKENS, "stream": stream}
        began, patience = time.monotonic(), HANG_SECONDS if is_retry else self.patience
        try:
            async with asyncio.timeout(patience), self.chat(user, body) as response:
                text = await response.text()
        except (TimeoutError, aiohttp.ClientError) as error:
            if isinstance(error, TimeoutError) and patience < HANG_SECONDS:
                await asyncio.sleep(0.2)
                return f"{await self.request(user, messages, stream, is_retry=True)} after the client gave up once"
            if isinstance(error, aiohttp.ClientError) and user.socket in self.doomed:
                return "lost its connection to the killed front end"
            self.complaints.append(f"a request hung or lost its connection: {error!r}")
            return "failed"
        self.slowest = max(self.slowest, time.monotonic() - began)
        finished = re.search(r'"finish_reason": ?"length"', text) and (not stream or text.rstrip().endswith("[DONE]"))
        if response.status == 200 and finished:
            return "answered"
        pod, ended = response.headers.get("x-warmpod-pod"), time.monotonic()
        if response.status == 400 and pod == self.deployment.broken_pod.id:
            return "refused by the refusing pod, before it was suspected"
        was_struck = any(pod == struck and began <= until and ended >= since for struck, since, until in self.outages)
        if stream and response.status == 200 and was_struck and '"error"' in text:
            return "broke off with an error event, streaming from a struck worker"
        self.complaints.append(f"a request to {pod} failed with {response.status}: {text[-200:]!r}")
        return "failed"

    def chat(self, user, body):
        return user.session.post(f"http://{self.deployment.listen}/v1/chat/completions", json=body)

    async def get(self, url, body=None):
        """The answer's text, or None unless it is a 200."""
        try:
            async with asyncio.timeout(2), self.session.request("POST" if body else "GET", url, json=body) as response:
                return await response.text() if response.status == 200 else None
        except (TimeoutError, aiohttp.ClientError):
            return None

    async def scores(self, prompt):
        text = await self.get(f"http://{self.deployment.http}/v1/score", {"model": "demo", **prompt})
        return json.loads(text)["pods"] if text else []

    async def all_exact(self):
        return [score["state"] for score in await self.scores({"prompt": [1]})] == ["exact"] * WORKERS

    async def until(self, condition):
        async with asyncio.timeout(HANG_SECONDS):
            while not await condition():
                await asyncio.sleep(0.05)

    async def check_the_end(self):
        """Every pod is asked directly, to see that `exact` is true. No load may be left on the router's books."""
        await asyncio.sleep(1)
        prompt = {"messages": [self.system, {"role": "user", "content": self.text(20)}]}
        for score in await self.scores(prompt):
            body = {"model": "demo", "max_tokens": 1, **prompt}
            usage = json.loads(await self.get(f"http://{score['pod']}/v1/chat/completions", body))["usage"]
            if score["cached_tokens"] != usage["prompt_tokens_details"]["cached_tokens"]:
                self.complaints.append(f"{score} is not what the worker reports: {usage}")
        metrics = await self.get(f"http://{self.deployment.admin}/metrics")
        loads = re.findall(r"^warmpod_\w*in_flight\S* (\S+)$", metrics, re.MULTILINE)
        if not loads or any(map(float, loads)):
            self.complaints.append(f"the router's load did not return to zero: {loads}")
        if self.deployment.processes > 1 and "warmpod_router_front_end_restarts_total 1.0" not in metrics:
            self.complaints.append("a front end ended that was not killed")


async def fails(options, processes):
    print(f"With --processes {processes}:")
    with ExitStack() as stack:
        async with aiohttp.ClientSession() as session, scripted_pods({}) as ((broken_pod,), _, seen):
            chaos = Chaos(Deployment(stack, broken_pod, seen, processes), session, options)
            await chaos.run()
    for outcome, count in chaos.outcomes.most_common():
        print(f"{count:>7} {outcome}")
    for complaint in chaos.complaints[:20]:
        print(f"FAILED: {complaint}")
    return bool(chaos.complaints)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--rate", type=float, default=110, help="requests a second, which must leave CPU for restarts")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--processes", type=int, action="append", help="the router's. Default: a run with 1, and with 3"
    )
    options = parser.parse_args()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    return any([await fails(options, processes) for processes in options.processes or (1, 3)])


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
