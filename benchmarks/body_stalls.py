"""How long one request keeps the event loop waiting, and the memory that it takes. Run it with `make bench-stalls`.

A wait is the process's CPU time between two turns of the loop, so it includes threads that hold the interpreter.
"""

import asyncio
import contextlib
import json
import random
import time
from pathlib import Path

from prometheus_client import CollectorRegistry

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.settings import FleetSettings
from warmpod_indexer.tokens.settings import TokenizerChoice, TokenSettings
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime.errors import ApiError

CHAT, MESSAGES, TEXT = "/v1/chat/completions", "/v1/messages", "/v1/completions"
MODEL = TokenizerChoice("m", "HuggingFaceTB/SmolLM2-135M-Instruct")


def chat(*texts, **fields):
    return {"messages": [{"role": "user", "content": text} for text in texts], **fields}


def word(megabytes):
    return "".join(random.Random(1).choices("ACGT", k=10**6)) * megabytes


def calls(count, arguments):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}] * count}]}


INPUTS = {
    "one word of 31 MB": lambda: (CHAT, chat(word(31))),
    "one word of 1 MB": lambda: (CHAT, chat(word(1))),
    "30 MB of text with one emoji": lambda: (CHAT, chat("\U0001f30a" + "high tide " * 3_000_000)),
    "the same as a completion": lambda: (TEXT, {"prompt": "\U0001f30a" + "high tide " * 3_000_000}),
    "8 MB of text with emoji": lambda: (CHAT, chat(*["\U0001f30a" + "high tide " * 100_000] * 8)),
    "30 MB of escapes with half an emoji": lambda: (CHAT, chat("\u6f6e\\" * 3_700_000 + "\ud83d")),
    "2,000,000 token ids": lambda: (TEXT, {"prompt": [1234] * 2_000_000}),
    "160,000 messages": lambda: (MESSAGES, chat(*["Hi"] * 160_000)),
    "60,000 messages": lambda: (MESSAGES, chat(*["Hi"] * 60_000)),
    "an object with 490,000 keys": lambda: (CHAT, chat("Hi", tools={str(key): 0 for key in range(490_000)})),
    "a body with 490,000 fields": lambda: (TEXT, {"prompt": "Hi"} | {str(key): 0 for key in range(490_000)}),
    "tool arguments with 2,000,000 values": lambda: (CHAT, calls(40, json.dumps({"a": [[]] * 49_000}))),
}


def memory(field):
    """In MiB."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) >> 10


async def outcome(tokenizers, path, body):
    with contextlib.suppress(ApiError):
        prompt = await tokenizers.prompt(await tokenizers.parse(path, body))
        return "tokenized" if prompt and not prompt.estimated else "estimated"
    return "refused"


async def main():
    registry = CollectorRegistry()
    async with (
        Fleet(FleetSettings(), registry) as fleet,
        Tokenizers(TokenSettings(tokenizer=(MODEL,)), fleet, registry) as tokenizers,
    ):
        await outcome(tokenizers, CHAT, json.dumps({"model": "m", **chat("Hi")}).encode())
        print("| Request | Result | Longest wait, ms | Memory beside the body, MiB |\n|---|---|---|---|")
        for name, make in INPUTS.items():
            path, fields = make()
            body = json.dumps({"model": "m", **fields}).encode()
            del fields
            start = peak = memory("VmRSS")
            work, longest = asyncio.create_task(outcome(tokenizers, path, body)), 0.0
            while not work.done():
                before = time.process_time()
                await asyncio.sleep(0.001)
                peak = max(peak, memory("VmRSS"))
                longest = max(longest, time.process_time() - before)
            print(f"| {name} | {work.result()} | {1000 * longest:.0f} | {peak - start} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
