"""What a router and an indexer cost as the fleet grows: `python -m benchmarks.sizing`.

Pods are found on a real API server, and `sizing_pods` plays all of them. A request's cost is what it adds to the idle
cost. On a full machine polling slows down under traffic, so that too much is subtracted: use `--no-polling` there.
"""

import argparse
import asyncio
import resource
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.measure import NO_POLLING, cpu_seconds, enter_own_network, percentile, print_table, resident_bytes
from benchmarks.sizing_pods import EVENTS_PORT, HTTP_PORT, SYSTEM_PROMPT, pod_ip
from tests.support.kubernetes import Cluster
from tests.support.processes import Process, warmpod
from warmpod import Client

ROUTER, ADMIN, INDEXER = "http://127.0.0.1:8080", "http://127.0.0.1:8081", "http://127.0.0.1:8090"
INDEXER_GRPC = "127.0.0.1:50051"
IDLE_SECONDS = 10
PROMPT_TOKENS, TURN_TOKENS, REQUESTS, AT_ONCE = 4096, 256, 2000, 4


class Row(NamedTuple):
    costs: list
    traffic: list
    request: float
    limited_score: float
    whole_score: float


def wait_for_fleet(process, url, pods, exact):
    """Looks seldom, since a look at thousands of pods costs the process more than a little."""
    process.wait_for(f"{url}/readyz", 300)
    for _ in range(150):
        with urllib.request.urlopen(f"{url}/metrics", timeout=120) as response:
            lines = response.read().decode().splitlines()
        healthy = sum(line.startswith("warmpod_pod_healthy{") and line.endswith(" 1.0") for line in lines)
        if healthy == pods and (not exact or f'warmpod_publishers{{state="exact"}} {pods}.0' in lines):
            return
        time.sleep(2)
    raise TimeoutError(f"{healthy} of {pods} pods are healthy: {[line for line in lines if 'publishers{' in line]}")


def spend(processes, work):
    """The CPU seconds that each process takes while `work` runs, and the seconds that pass."""
    before, started = [cpu_seconds(each.pid) for each in processes], time.monotonic()
    work()
    spent = [cpu_seconds(each.pid) - was for each, was in zip(processes, before, strict=True)]
    return spent, time.monotonic() - started


async def converse(requests):
    """Conversations of two turns. Returns each turn's seconds, whether its prediction was exact, and whether it hit."""
    turns = []

    async def turn(session, user, tokens, cached_before):
        body = {"model": "demo", "user": user, "prompt": (SYSTEM_PROMPT + user * 200)[:tokens]}
        started = time.monotonic()
        async with session.post(f"{ROUTER}/v1/completions", json=body, raise_for_status=True) as response:
            cached = (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]
        is_exact = int(response.headers["x-warmpod-cached-tokens"]) == cached
        turns.append((time.monotonic() - started, is_exact, cached >= cached_before))

    async def client(session):
        for _ in range(requests // AT_ONCE // 2):
            await turn(session, user := uuid.uuid4().hex, PROMPT_TOKENS - TURN_TOKENS, len(SYSTEM_PROMPT))
            await turn(session, user, PROMPT_TOKENS + TURN_TOKENS, PROMPT_TOKENS - TURN_TOKENS)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(AT_ONCE)))
    return turns


def score(count, limit):
    """Every pod ties on the system prompt."""
    tokens = list(SYSTEM_PROMPT.encode().ljust(PROMPT_TOKENS))
    with Client(INDEXER_GRPC) as client:
        for _ in range(count):
            assert client.score("demo", tokens, limit=limit).pods[-1].cached_tokens == len(SYSTEM_PROMPT)


def measure(namespace, pods, arguments):
    flags = [f"--kubeconfig={namespace.cluster.kubeconfig}", f"--namespace={namespace.name}", "--token-check-rate=0"]
    flags += [f"--selector=number<{pods}", f"--pod-events-port={EVENTS_PORT}"]
    # With short deadlines, a loaded machine would eject pods and leave requests unscored, which looks cheap.
    flags += ["--health-timeout=30"]
    flags += NO_POLLING if arguments.no_polling else []
    with ExitStack() as stack:
        fleet = stack.enter_context(Process(sys.executable, "-m", "benchmarks.sizing_pods", pods))
        fleet.wait_for(f"http://127.0.0.1:{HTTP_PORT}/health")
        indexer = stack.enter_context(warmpod("indexer", *flags))
        wait_for_fleet(indexer, INDEXER, pods, exact=True)
        start_up = cpu_seconds(indexer.pid)
        flags += [f"--indexer={INDEXER_GRPC}", "--indexer-timeout=30", f"--processes={arguments.processes}"]
        router = stack.enter_context(warmpod("router", *flags))
        wait_for_fleet(router, ADMIN, pods, exact=False)
        both, turns = (router, indexer), []
        uvloop.run(converse(400))
        spent, seconds = spend(both, lambda: time.sleep(IDLE_SECONDS))
        idle, memory = [each / seconds for each in spent], [resident_bytes(each.pid) / 2**20 for each in both]

        def milliseconds_each(count, work):
            spent, seconds = spend(both, work)
            return [1e3 * (each - cores * seconds) / count for each, cores in zip(spent, idle, strict=True)]

        request = milliseconds_each(REQUESTS, lambda: turns.extend(uvloop.run(converse(REQUESTS))))
        limited = milliseconds_each(2 * REQUESTS, lambda: score(2 * REQUESTS, 8))[1]
        whole = milliseconds_each(REQUESTS // 4, lambda: score(REQUESTS // 4, None))[1]
    latencies, exact, hits = zip(*turns, strict=True)
    print(f"{pods:,} pods are measured.", file=sys.stderr)
    costs = "{:.2f} / {:.2f}".format(*idle), "{:.0f} / {:.0f}".format(*memory), "{:.2f} / {:.2f}".format(*request)
    traffic = [f"{1e3 * percentile(latencies, share):.0f}" for share in (0.5, 0.99)]
    traffic += [f"{sum(each):,} of {len(each):,}" for each in (exact, hits)]
    return Row([*costs, f"{start_up:.1f}"], traffic, sum(request), limited, whole)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, nargs="+", default=[10, 200, 2000], help="fleet sizes to measure")
    parser.add_argument("--processes", type=int, default=1, help="with more, the router's figures are its scheduler's")
    parser.add_argument("--no-polling", action="store_true", help="for a machine that polling alone would fill")
    arguments = parser.parse_args()
    enter_own_network()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        namespace = cluster.new_namespace()
        for number in range(max(arguments.pods)):
            namespace.add_pod(f"pod-{number}", pod_ip(number), {"number": str(number)})
        rows = {f"{size:,}": measure(namespace, size, arguments) for size in arguments.pods}
    columns = ["Pods", "Idle cores", "MiB", "CPU ms a request", "Indexer's CPU s until all are exact"]
    print_table("Router / indexer", columns, [(size, *row.costs) for size, row in rows.items()])
    columns = ["Pods", "p50, ms", "p99, ms", "Exact predictions", "Whole prefix hit"]
    print_table("Under traffic, with 5 ms in the pod", columns, [(size, *row.traffic) for size, row in rows.items()])
    first, measures = next(iter(rows.values())), ("request", "limited_score", "whole_score")
    growth = [
        (size, *(f"{(ms := getattr(row, name)):.2f} ({ms / getattr(first, name):.2f}x)" for name in measures))
        for size, row in rows.items()
    ]
    columns = ["Pods", "A request, with the indexer", "A score with limit 8", "A score of all"]
    print_table("CPU ms. The target for the first two is 1.5x or less at 2,000 pods", columns, growth)


if __name__ == "__main__":
    main()
