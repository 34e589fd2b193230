"""What `--processes` costs and gains: `make bench-processes`.

Routers run side by side and take turns, and a figure is the median over the rounds. Clients, and the pods of the
`throughput` case, speak HTTP on bare sockets, so that they leave the routers most of a small machine.
"""

import argparse
import asyncio
import random
import re
import resource
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
import uvloop

from benchmarks.measure import NO_POLLING, cpu_seconds, print_table, resident_bytes
from benchmarks.mock_pods import CHAT, CHUNK, DONE, MODEL
from benchmarks.router import SYSTEM, text
from tests.support.calls import metric_sum
from tests.support.processes import Process, children_of, free_address, free_port, warmpod
from warmpod_indexer.tokens.loading import load_tokenizer

PROMPT_TOKENS, OUTPUT_TOKENS = 4096, 300
CORES = 20
CLIENTS = 64
_length_of = re.compile(rb"(?i)content-length: (\d+)").search


@dataclass
class Router:
    port: int
    admin: str
    pid: int

    def cpu(self):
        """CPU seconds of the first process, which holds the scheduler, and of all."""
        own = cpu_seconds(self.pid)
        return own, own + sum(map(cpu_seconds, children_of(self.pid)))


def start(stack, processes, *flags):
    port, admin = free_port(), free_address()
    addresses = "--listen", f"127.0.0.1:{port}", "--admin", admin
    router = stack.enter_context(warmpod("router", "--processes", processes, *addresses, *flags))
    return Router(port, f"http://{admin}", router.wait_for(f"http://{admin}/readyz", 300).pid)


def request(content, system=SYSTEM, **fields):
    body = msgspec.json.encode({"model": MODEL, "messages": [system, {"role": "user", "content": content}], **fields})
    return b"POST %b HTTP/1.1\r\nHost: router\r\nContent-Length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)


def verdict(holds):
    return "met" if holds else "missed"


class StreamClient(asyncio.Protocol):
    """One connection, which counts the tokens of each answer."""

    def connection_made(self, transport):
        self.transport = transport

    async def ask(self, sent):
        self.tokens, self.ended = 0, asyncio.get_running_loop().create_future()
        self.transport.write(sent)
        await self.ended
        assert self.tokens == OUTPUT_TOKENS, f"a stream had {self.tokens} tokens"

    def data_received(self, data):
        self.tokens += data.count(CHUNK)
        if data.startswith(b"HTTP/1.1 ") and not data.startswith(b"HTTP/1.1 200"):
            self.ended.set_exception(AssertionError(data[:1000]))
        elif DONE in data:
            self.ended.set_result(None)

    def connection_lost(self, _):
        if not self.ended.done():
            self.ended.set_exception(ConnectionError("a stream was cut short"))


async def stream_turn(router, requests, rate):
    """CPU seconds of the scheduler's process and of all, and the seconds that it took. Arrivals are random."""
    loop, idle, arrivals = asyncio.get_running_loop(), [], random.Random(1)

    async def ask(sent):
        client = idle.pop(0) if idle else (await loop.create_connection(StreamClient, "127.0.0.1", router.port))[1]
        await client.ask(sent)
        idle.append(client)

    before, started = router.cpu(), (due := time.monotonic())
    async with asyncio.timeout(600), asyncio.TaskGroup() as group:
        for sent in requests:
            group.create_task(ask(sent))
            await asyncio.sleep((due := due + arrivals.expovariate(rate)) - time.monotonic())
    spent = [after - earlier for after, earlier in zip(router.cpu(), before, strict=True)]
    for client in idle:
        client.transport.close()
    return *spent, time.monotonic() - started


def idle_cores(router, seconds=5):
    before = router.cpu()
    time.sleep(seconds)
    return [(after - earlier) / seconds for after, earlier in zip(router.cpu(), before, strict=True)]


def share(stack, options):
    """Chats of 4,096 new tokens, each answered with 300 tokens at 20 ms, on pods that publish events."""
    ports = [free_port(2) for _ in range(options.pods)]
    pods = stack.enter_context(Process(sys.executable, "-m", "benchmarks.paced_pods", options.tokenizer, *ports))
    pods.wait_for(f"http://127.0.0.1:{ports[-1]}/health", 300)
    flags = [f"--pod=http://127.0.0.1:{port},events=tcp://127.0.0.1:{port + 1}" for port in ports]
    flags += NO_POLLING if options.no_polling else []
    routers = {processes: start(stack, processes, *flags) for processes in (4, 1)}
    tokenizer, generator = load_tokenizer(options.tokenizer), random.Random(1)

    def chat():
        # No two chats share a block, since the pods report no hit. The template and the system prompt take 32 tokens.
        system = {"role": "system", "content": f"You are assistant {generator.getrandbits(48)}."}
        content = tokenizer.decode(tokenizer.encode(text(generator, 30_000))[: PROMPT_TOKENS - 32])
        return request(content, system, max_tokens=OUTPUT_TOKENS, stream=True)

    for router in routers.values():  # Each front end loads its tokenizer at its first request.
        uvloop.run(stream_turn(router, [chat() for _ in range(24)], 6))
    rounds = {processes: [] for processes in routers}
    for _ in range(1 + options.rounds):
        for processes, router in routers.items():
            requests = [chat() for _ in range(round(options.rate * options.seconds))]
            own, whole, seconds = uvloop.run(stream_turn(router, requests, options.rate))
            own_idle, whole_idle = idle_cores(router)
            costs = ((own - own_idle * seconds) / len(requests), (whole - whole_idle * seconds) / len(requests))
            rounds[processes].append((own / whole, own_idle, *costs, whole))
    for router in routers.values():
        assert metric_sum(router.admin, "warmpod_events_unusable_total") == 0
    many, one = (list(zip(*rounds[processes][1:], strict=True)) for processes in routers)  # The first round warms up.
    as_run, polling, own, whole, _ = map(statistics.median, many)
    marginal = statistics.median(mine / everyone for mine, everyone in zip(*many[2:4], strict=True))
    total = statistics.median(four / single for four, single in zip(many[-1], one[-1], strict=True))
    rows = [
        ("CPU ms a request: the scheduler", f"{1e3 * own:.2f}", ""),
        ("CPU ms a request: all 5 processes", f"{1e3 * whole:.2f}", ""),
        ("CPU ms a request: one process", f"{1e3 * statistics.median(one[3]):.2f}", ""),
        ("Cores that the scheduler takes idle, to poll", f"{polling:.3f}", ""),
        ("The scheduler's share of what requests add", f"1/{1 / marginal:.1f}", f"1/20: {verdict(marginal <= 0.05)}"),
        (f"Its share with the polling, at {options.rate:g} requests a second", f"1/{1 / as_run:.1f}", ""),
        (
            "Derived: the cores in use when the scheduler fills its own",
            f"{(cores := (1 - polling) / marginal + polling):.1f}",
            f"{CORES}: {verdict(cores >= CORES)}",
        ),
        ("Total CPU with 4 processes, over 1", f"{total:.2f}", f"1.15: {verdict(total <= 1.15)}"),
    ]
    if own <= 0:
        print("The machine is too busy to tell the cost of requests from that of polling. Try --no-polling.")
        rows = [rows[3], rows[5], rows[7]]
    print_table(f"{share.__doc__} {options.pods} pods.", ("Measure", "Figure", "Target"), rows)


class Messages(asyncio.Protocol):
    """Calls `on_message` with the head of each HTTP message, and drops its body."""

    def connection_made(self, transport):
        self.transport, self._head, self._missing = transport, b"", None

    def data_received(self, data):
        if self._missing is None:
            self._head, has_ended, data = (self._head + data).partition(b"\r\n\r\n")
            if not has_ended:
                return
            self._missing = int(found[1]) if (found := _length_of(self._head)) else 0
        self._missing -= len(data)
        if not self._missing:
            head, self._head, self._missing = self._head, b"", None
            self.on_message(head)


class InstantPod(Messages):
    def __init__(self, tokenizer):
        self._models = msgspec.json.encode({"data": [{"id": MODEL, "root": tokenizer}]})

    def on_message(self, head):
        path = head.split(b" ", 2)[1].decode()
        body = {CHAT: b'{"choices": []}', "/health": b"{}", "/v1/models": self._models}.get(path, b"")
        status = b"200 OK" if body else b"404 Not Found"
        self.transport.write(
            b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)
        )


class BusyClient(Messages):
    """Sends its next request as soon as it has an answer."""

    def __init__(self, requests):
        self.ended = asyncio.get_running_loop().create_future()
        self._requests = requests

    def on_message(self, head=b"HTTP/1.1 200"):
        if not head.startswith(b"HTTP/1.1 200"):
            self.ended.set_exception(AssertionError(head))
        elif self._requests:
            self.transport.write(self._requests.pop())
        else:
            self.transport.close()
            self.ended.set_result(None)


async def flood(router, requests):
    """Requests a second, and the cores that the router and this process took meanwhile."""
    loop, count = asyncio.get_running_loop(), len(requests)
    made = [
        await loop.create_connection(lambda: BusyClient(requests), "127.0.0.1", router.port) for _ in range(CLIENTS)
    ]
    started, theirs, ours = time.monotonic(), router.cpu()[1], time.process_time()
    for _, client in made:
        client.on_message()
    await asyncio.gather(*(client.ended for _, client in made))
    seconds = time.monotonic() - started
    return count / seconds, (router.cpu()[1] - theirs) / seconds, (time.process_time() - ours) / seconds


async def instant_pods(count, tokenizer):
    ports = [free_port() for _ in range(count)]
    for port in ports:
        await asyncio.get_running_loop().create_server(lambda: InstantPod(tokenizer), "127.0.0.1", port)
    return [f"--pod=http://127.0.0.1:{port}" for port in ports]


def new_chats(generator, count):
    return [request(text(generator, 16_000), max_tokens=1) for _ in range(count)]


async def throughput(stack, options):
    """16 KB chats of new text from 64 clients, answered at once by 4 pods. In wall time, so it needs idle cores."""
    flags, generator = await instant_pods(4, options.tokenizer), random.Random(1)
    routers = {processes: await asyncio.to_thread(start, stack, processes, *flags) for processes in (1, 2)}
    rounds = {processes: [] for processes in routers}
    for _ in range(1 + options.rounds):
        for processes, router in routers.items():
            rounds[processes].append(await flood(router, new_chats(generator, 4000)))
    rows = []
    for processes, results in rounds.items():
        rate, cores, load = map(statistics.median, zip(*results[1:], strict=True))
        ratio = statistics.median(mine[0] / one[0] for mine, one in zip(results[1:], rounds[1][1:], strict=True))
        rows.append((processes, f"{rate:.0f}", f"{ratio:.2f}", f"{cores:.2f}", f"{load:.2f}"))
    columns = "--processes", "Requests a second", "Over 1", "Cores: the router", "Cores: clients and pods"
    print_table(throughput.__doc__, columns, rows)


async def memory(stack, options):
    """A front end after 2,000 chats of 16 KB, with the picker's port open, no token cache and a tiny tokenizer."""
    flags = *await instant_pods(options.pods, "demo"), "--token-cache-bytes", 0, "--ext-proc", free_address()
    router = await asyncio.to_thread(start, stack, 2, *flags)
    await flood(router, new_chats(random.Random(1), 4000))
    resident = max(map(resident_bytes, pids := children_of(router.pid))) / 1e6
    summaries = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    own = max(sum(map(int, re.findall(r"Private_\w+: *(\d+)", each))) for each in summaries) * 1024 / 1e6
    rows = [
        ("Its own, which one more adds", f"{own:.0f}", f"80: {verdict(own <= 80)}"),
        ("Resident, with the libraries that processes share", f"{resident:.0f}", ""),
    ]
    print_table(f"{memory.__doc__} {options.pods} pods.", ("Memory", "MB", "Target"), rows)


CASES = {"share": share, "throughput": throughput, "memory": memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pods", type=int, default=200)
    parser.add_argument("--rate", type=float, default=40, help="streams begun a second")
    parser.add_argument("--seconds", type=float, default=15, help="for how long, in each turn")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--no-polling", action="store_true", help="for a machine that polling alone would fill")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for case in options.case or CASES:
        with ExitStack() as stack:
            if asyncio.iscoroutine(running := CASES[case](stack, options)):
                uvloop.run(running)


if __name__ == "__main__":
    main()
