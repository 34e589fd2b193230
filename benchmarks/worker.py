"""The torch back end beside transformers' `generate` and vLLM's CPU build, and its two KV layouts beside each other.

Every engine runs SmolLM2-135M in float32 on one thread. Rounds alternate between the engines, and each figure is the
median. Time is the CPU time of the engine's processes, HTTP included: on an idle core that is what a client waits.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import urllib.request
from collections import defaultdict
from pathlib import Path

from benchmarks.measure import cpu_seconds, print_table
from tests.support.fleet import Worker
from tests.support.models import LAYOUTS, SMOLLM2
from tests.vllm.servers import Vllm

ORACLE = Path(__file__).parents[1] / ".venv-oracle/bin/python"
CACHE_TOKENS, SLOTS = 33 * 1024, 16
_random = random.Random(0)


def tokens(count):
    return _random.choices(range(100, 49000), k=count)


def family(pid):
    """A process and its descendants."""
    children = (
        child for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    )
    return [pid, *(descendant for child in children for descendant in family(int(child)))]


class Server:
    def __init__(self, url, pid):
        self._url, self._pids = url, family(pid)

    def seconds(self, prompts, length, cached=0):
        """The time for a batch, of which at least `cached` tokens a prompt must have been hits."""
        body = {"model": SMOLLM2, "prompt": prompts, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        request = urllib.request.Request(
            f"{self._url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        started = sum(map(cpu_seconds, self._pids))
        with urllib.request.urlopen(request, timeout=1800) as response:
            usage = json.load(response)["usage"]
        spent = sum(map(cpu_seconds, self._pids)) - started
        assert usage["completion_tokens"] == len(prompts) * length
        assert not cached or usage["prompt_tokens_details"]["cached_tokens"] >= cached * len(prompts), usage
        return spent


class Transformers(subprocess.Popen):
    def __init__(self):
        script = Path(__file__).with_name("transformers_peer.py")
        super().__init__([ORACLE, "-P", script, SMOLLM2], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def seconds(self, prompts, length):
        started = cpu_seconds(self.pid)
        print(json.dumps([prompts, length]), file=self.stdin, flush=True)
        assert int(self.stdout.readline()) == len(prompts) * length
        return cpu_seconds(self.pid) - started


def start_worker(stack, layout):
    flags = ["--threads", 1, "--cache-tokens", CACHE_TOKENS, "--kv-layout", layout]
    flags += ["--max-sequences", SLOTS] if layout == "per-sequence" else []
    worker = stack.enter_context(Worker(*flags, model=SMOLLM2, backend="torch")).wait(600)
    return Server(worker.url, worker.process.pid)


def start_vllm(stack):
    flags = ["--dtype", "float32", "--max-model-len", 2048, "--max-num-seqs", 16, "--enable-prompt-tokens-details"]
    flags += ["--num-gpu-blocks-override", 256, "--kv-cache-memory-bytes", 2**29]
    server = stack.enter_context(Vllm(*flags))
    server.ready()
    return Server(server.url, server.pid)


def beside_peers(engines, rounds):
    samples = defaultdict(list)
    for _ in range(rounds):
        prefix, batch = tokens(1000), [tokens(32) for _ in range(17)]
        for name, engine in engines.items():
            samples[name, "one"].append(64 / engine.seconds(batch[:1], 64))
            samples[name, "batch"].append(16 * 64 / engine.seconds(batch[1:], 64))
            samples[name, "cold"].append(engine.seconds([prefix + tokens(20)], 1))
            if isinstance(engine, Server):
                samples[name, "warm"].append(engine.seconds([prefix + tokens(20)], 1, cached=992))
    median = {key: statistics.median(values) for key, values in samples.items()}

    def row(name):
        rates = (
            f"{median[name, key]:.1f} ({median[name, key] / median['transformers', key]:.2f}x)"
            for key in ("one", "batch")
        )
        cold, warm = median[name, "cold"], median.get((name, "warm"))
        return (
            name,
            *rates,
            f"{cold * 1e3:.0f}",
            f"{warm * 1e3:.0f} ({warm / cold:.3f} of cold)" if warm else "no cache",
        )

    columns = ("Engine", "Tokens/s, 1 request", "Tokens/s, 16", "First token, cold (ms)", "1,000 tokens cached (ms)")
    print_table(
        "Prompts of 32 tokens with 64 of output; first token of a 1,020-token prompt", columns, map(row, engines)
    )


def between_layouts(servers, rounds):
    shared = tokens(2000)
    cases = {
        "1 request, 2,000 tokens cached, 32 out": (1, shared, 32),
        "16 requests that share 2,000 cached tokens, 16 out": (16, shared, 16),
        "64 requests of 8 tokens, 16 out": (64, [], 16),
    }
    for server in servers:
        server.seconds([[*shared, 1]], 1)
    rows = []
    for name, (count, prefix, length) in cases.items():
        samples = []
        for _ in range(rounds):
            prompts = [prefix + tokens(8) for _ in range(count)]
            samples.append([count * length / server.seconds(prompts, length, len(prefix)) for server in servers])
        rows.append((name, *(f"{statistics.median(rates):.1f}" for rates in zip(*samples, strict=True))))
    print_table(f"Output tokens a second, in one pool or {SLOTS} slots of the same memory", ("Work", *LAYOUTS), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-vllm", action="store_true")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        workers = {f"warmpod, {layout}": start_worker(stack, layout) for layout in LAYOUTS}
        engines = workers | {"transformers": stack.enter_context(Transformers())}
        with contextlib.ExitStack() as briefly:
            if not options.no_vllm:
                engines["vLLM"] = start_vllm(briefly)
            for engine in engines.values():
                engine.seconds([tokens(32)], 4)
            beside_peers(engines, options.rounds)
        between_layouts(workers.values(), options.rounds)


if __name__ == "__main__":
    main()
