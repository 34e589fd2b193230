"""The CPU time that routers spend on the same requests to the same mock pods: `make bench-router`.

Every router gets fresh pods. They all run at once and take turns, so that each round finds the machine in the same
state for all. A figure is the median over the rounds, and a ratio is the median of the rounds' ratios.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pydoc_data.topics import topics

import aiohttp
import msgspec
import uvloop

from benchmarks.measure import PEERS, cpu_seconds, print_table
from benchmarks.mock_pods import CHAT, CHUNK, DONE, MESSAGES, MODEL, checksum
from tests.support.envoy import envoy
from tests.support.processes import Process, free_address, free_port, warmpod

PODS = 4
CLIENTS = 16
STREAMS, CHUNKS = 100, 150
# Python's own reference manual: English prose and code, on every machine.
PARAGRAPHS = [paragraph for topic in topics.values() for paragraph in topic.split("\n\n")]
SYSTEM = {"role": "system", "content": "You are a careful assistant. Answer from the manual that the user quotes."}


@dataclass
class Router:
    name: str
    url: str
    pids: dict[str, int]
    """The processes to measure, by the name of their row."""
    predictions: list[bool] = field(default_factory=list)


def start(stack, name, tokenizer, events):
    ports = [free_port(2) for _ in range(PODS)]
    mode = "events" if events else "plain"
    pods = stack.enter_context(Process(sys.executable, "-m", "benchmarks.mock_pods", tokenizer, mode, *ports))
    pods.wait_for(f"http://127.0.0.1:{ports[-1]}/health", 300)
    listen = free_address()
    if name in ("smg", "vllm-router"):
        program = (PEERS / "smg", "launch", "--disable-tokenizer-autoload") if name == "smg" else (PEERS / name,)
        flags = (
            "--policy",
            "cache_aware",
            "--host",
            "127.0.0.1",
            "--port",
            listen.split(":")[1],
            "--log-level",
            "error",
        )
        flags += ("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port())
        urls = (f"http://127.0.0.1:{port}" for port in ports)
        peer = stack.enter_context(Process(*program, *flags, "--worker-urls", *urls))
        peer.wait_for(f"http://{listen}/readiness", 120)
        return Router(name, f"http://{listen}", {name: peer.pid})
    admin, picker = free_address(), free_address()
    flags = ["--listen", listen, "--admin", admin]
    flags += [f"--pod=http://127.0.0.1:{port}" + events * f",events=tcp://127.0.0.1:{port + 1}" for port in ports]
    flags += ["--token-cache-bytes", 0] if name == NO_CACHE else ["--ext-proc", picker] if name in PICKERS else []
    if name == CAPTURING:
        flags += ["--capture", stack.enter_context(tempfile.TemporaryDirectory()) + "/trace.jsonl"]
    command = partial(Process, sys.executable, "-c", WITHOUT_HISTORY) if name == NO_HISTORY else warmpod
    router = stack.enter_context(command("router", *flags)).wait_for(f"http://{admin}/readyz")
    if name not in PICKERS:
        return Router(name, f"http://{listen}", {name: router.pid})
    gateway, url = stack.enter_context(envoy(picker, PICKERS[name]))
    return Router(name, url, {name: router.pid, f"Envoy, beside {name}": gateway.pid})


def text(generator, size):
    """Text that no router or pod has seen before."""
    pieces, length = [f"Note {generator.getrandbits(64):x}."], 0
    while length < size:
        pieces.append(generator.choice(PARAGRAPHS))
        length += len(pieces[-1]) + 2
    return "\n\n".join(pieces)[:size]


def exchange(generator, size):
    return [{"role": role, "content": text(generator, size)} for role in ("assistant", "user")]


def tool_exchange(generator, size):
    name, arguments = (
        f"call_{generator.getrandbits(32):x}",
        msgspec.json.encode({"topic": text(generator, 40)}).decode(),
    )
    call = {"id": name, "type": "function", "function": {"name": "look_up", "arguments": arguments}}
    return [
        {"role": "assistant", "content": text(generator, size // 10), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": text(generator, size * 2 - size // 10)},
    ]


def as_messages(chat):
    """The same conversation in Anthropic's API."""

    def converted(message):
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            return {"role": "user", "content": [result]}
        if "tool_calls" not in message:
            return message
        (call,) = message["tool_calls"]
        use = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}
        use["input"] = msgspec.json.decode(call["function"]["arguments"])
        return {"role": "assistant", "content": [{"type": "text", "text": message["content"]}, use]}

    return {"system": chat[0]["content"], "messages": list(map(converted, chat[1:]))}


async def post(session, router, messages, **fields):
    path, content = (MESSAGES, as_messages(messages)) if router.name == AS_MESSAGES else (CHAT, {"messages": messages})
    body = msgspec.json.encode({"model": MODEL, **content, **fields})
    async with session.post(router.url + path, data=body, headers={"Content-Type": "application/json"}) as response:
        answer = await response.read()
        assert response.status == 200, f"{router.name} answered {response.status}: {answer[:200]}"
        return answer, response.headers


async def ask(session, router, messages):
    answer, headers = await post(session, router, messages, max_tokens=1)
    answer = msgspec.json.decode(answer)
    if router.name == AS_MESSAGES:
        said, messages = answer["content"][0]["text"], messages[1:]
        reported = answer["usage"]["cache_read_input_tokens"]
    else:
        said = answer["choices"][0]["message"]["content"]
        reported = answer["usage"].get("prompt_tokens_details", {}).get("cached_tokens")
    assert said == checksum(messages), f"{router.name} changed a request"
    if (predicted := headers.get("x-warmpod-cached-tokens")) and reported is not None:
        router.predictions.append(int(predicted) == reported)


class Workload:
    unit = "request"
    events = False

    def __init__(self):
        self.generator = random.Random(1)

    async def prepare(self, session, router):
        """Sets `requests`, a list for each client, before the clock starts."""

    async def run(self, session, router):
        """Returns the units of work done."""

        async def client(chats):
            for messages in chats:
                await ask(session, router, messages)

        await asyncio.gather(*map(client, self.requests))
        return sum(map(len, self.requests))


class NewChats(Workload):
    """A 16 KB chat, not streamed. All but its short system prompt is new, so no cache of tokens helps."""

    chats = 40

    async def prepare(self, session, router):
        self.requests = [
            [[SYSTEM, {"role": "user", "content": text(self.generator, 16_000)}] for _ in range(self.chats)]
            for _ in range(CLIENTS)
        ]


class CapturedChats(NewChats):
    """The same 16 KB chats in short rounds, of which a difference of a few per cent needs about 40."""

    chats = 8

    async def run(self, session, router):
        done = await super().run(session, router)
        await asyncio.sleep(0.4)  # The last lines are written after their requests have ended.
        return done


class NewChatsWithEvents(NewChats):
    """The same 16 KB chats, with pods that publish events. Only warmpod reads them, and that is counted too."""

    events = True


class NextTurns(Workload):
    """The next turn of a 200 KB conversation of 50 messages. Each turn adds two messages of 100 bytes."""

    events = True
    exchanges, size, turns = 25, 4000, 8

    async def prepare(self, session, router):
        self.requests = []
        for _ in range(CLIENTS):
            chat = self.conversation()
            await post(session, router, chat, max_tokens=1)
            self.requests.append([chat := chat + exchange(self.generator, 100) for _ in range(self.turns)])

    def conversation(self):
        return [SYSTEM, *[one for _ in range(self.exchanges) for one in exchange(self.generator, self.size)][1:]]


class AgentTurns(NextTurns):
    """The next turn of an agent's 400 KB conversation of 50 tool calls, as Messages and as a chat."""

    exchanges = 50

    def conversation(self):
        steps = [one for _ in range(self.exchanges) for one in tool_exchange(self.generator, self.size)]
        return [SYSTEM, {"role": "user", "content": text(self.generator, 100)}, *steps, *exchange(self.generator, 100)]


class ShortNextTurns(NextTurns):
    """The next turn of a 16 KB chat of 4 messages."""

    events = False
    exchanges, size, turns = 2, 5000, 8


class Streams(Workload):
    """A hundred streams, each a token every 20 ms, in a chunk of its own."""

    unit = "chunk"

    async def run(self, session, router):
        async def client(number):
            messages = [{"role": "user", "content": f"Tell story {number}."}]
            received, _ = await post(session, router, messages, max_tokens=CHUNKS, stream=True)
            assert received == CHUNK * CHUNKS + DONE, f"{router.name} changed a stream"

        await asyncio.gather(*map(client, range(STREAMS)))
        return STREAMS * CHUNKS


NO_CACHE = "warmpod, no token cache"
AS_MESSAGES = "warmpod, Messages"
CAPTURING, NO_HISTORY = "warmpod, capturing", "warmpod, no request history"
# The history has no switch, so this program takes it out.
WITHOUT_HISTORY = """
from unittest.mock import patch
from warmpod.cli import main
patch("warmpod_router.scheduling.assignment.cheapest_few", lambda *_: ()).start()
for name in "scheduling.assignment.longest_prefix", "status.board.PastRequests.add":
    patch(f"warmpod_router.{name}", lambda *_: None).start()
main()
"""
PICKERS = {"picker, streams sampled": "sampled", "picker, answers pass it": "all", "picker, answers bypass it": "none"}
# The first router of each case is compared with all the others.
CASES = {
    "chat": (NewChats, ("warmpod", "vllm-router", "smg")),
    "chat-events": (NewChatsWithEvents, ("warmpod", "vllm-router", "smg")),
    "chat-turn": (ShortNextTurns, ("warmpod", "vllm-router", "smg")),
    "turn": (NextTurns, ("warmpod", NO_CACHE, "smg")),
    "messages-turn": (AgentTurns, (AS_MESSAGES, "warmpod")),
    "capture": (CapturedChats, (CAPTURING, "warmpod", NO_HISTORY)),
    "stream": (Streams, ("warmpod", "vllm-router", "smg")),
    "picker-chat": (NewChats, ("warmpod", *PICKERS)),
    "picker-stream": (Streams, (*PICKERS, "warmpod")),
}
# The highest ratio wanted, by case and row.
TARGETS = {
    ("chat", "vllm-router"): 0.5,
    ("chat-turn", "vllm-router"): 0.6,
    ("turn", "smg"): 0.75,
    ("turn", NO_CACHE): 0.4,
    ("messages-turn", "warmpod"): 1.2,
    ("capture", NO_HISTORY): 1.05,
    ("stream", "vllm-router"): 1.3,
    ("picker-stream", "Envoy, beside picker, streams sampled"): 0.5,
}


async def measure(kind, routers, rounds):
    """Microseconds of CPU for each unit of work, by row and round."""
    workloads, costs = [kind() for _ in routers], {row: [] for router in routers for row in router.pids}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for _ in range(1 + rounds):
            for router, workload in zip(routers, workloads, strict=True):
                await workload.prepare(session, router)
                before = {row: cpu_seconds(pid) for row, pid in router.pids.items()}
                units = await workload.run(session, router)
                for row, pid in router.pids.items():
                    costs[row].append((cpu_seconds(pid) - before[row]) / units * 1e6)
    return {row: values[1:] for row, values in costs.items()}  # The first round warms up.


def report(kind, routers, costs, case=None):
    rows, ours = [], costs[routers[0].name]
    exact = {r.name: f"{statistics.mean(r.predictions):.1%}" for r in routers if r.predictions}
    for row, values in costs.items():
        ratio = statistics.median(mine / theirs for mine, theirs in zip(ours, values, strict=True))
        spread = f"{min(values):.1f} to {max(values):.1f}"
        target = f"{most}: {'met' if ratio <= most else 'missed'}" if (most := TARGETS.get((case, row))) else ""
        rows.append((row, f"{statistics.median(values):.1f}", spread, f"{ratio:.2f}", target, exact.get(row, "")))
    columns = ("Router", f"CPU us per {kind.unit}", "Range", f"{routers[0].name} / this", "Target", "Exact predictions")
    print_table(kind.__doc__, columns, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    arguments = parser.parse_args()
    for case in arguments.case or CASES:
        kind, names = CASES[case]
        with ExitStack() as stack:
            routers = [start(stack, name, arguments.tokenizer, kind.events) for name in names]
            report(kind, routers, uvloop.run(measure(kind, routers, arguments.rounds)), case)


if __name__ == "__main__":
    main()
