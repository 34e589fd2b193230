"""What a router and an indexer cost as the fleet grows: `python -m benchmarks.sizing`.

Pods are found on a real API server, and `sizing_pods` plays all of them.
"""

import argparse
import asyncio
import resource
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.measure import cpu_seconds, enter_own_network, print_table, resident_bytes
from benchmarks.sizing_pods import EVENTS_PORT, HTTP_PORT, REPLAY_PORT, SYSTEM_PROMPT
from tests.support.kubernetes import Cluster
from tests.support.processes import Process, warmpod

ROUTER, ADMIN, INDEXER = "http://127.0.0.1:8080", "http://127.0.0.1:8081", "http://127.0.0.1:8090"
IDLE_SECONDS = 20
PROMPT_TOKENS, REQUESTS, AT_ONCE = 4096, 600, 4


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


async def send(requests):
    """Only a request that hits counts. Any other, as when a loaded machine stalls the indexer, adds to the cost."""

    async def hits(session):
        body = {"model": "demo", "prompt": (SYSTEM_PROMPT + uuid.uuid4().hex * 128)[:PROMPT_TOKENS]}
        async with session.post(f"{ROUTER}/v1/completions", json=body, raise_for_status=True) as response:
            await response.read()
            return int(response.headers["x-warmpod-cached-tokens"]) >= len(SYSTEM_PROMPT)

    async def client(session):
        for _ in range(requests // AT_ONCE):
            async with asyncio.timeout(120):
                while not await hits(session):
                    await asyncio.sleep(1)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(AT_ONCE)))


def measure(namespace, pods):
    flags = [f"--kubeconfig={namespace.cluster.kubeconfig}", f"--namespace={namespace.name}", "--token-check-rate=0"]
    flags += [f"--selector=number<{pods}", f"--pod-events-port={EVENTS_PORT}", f"--pod-replay-port={REPLAY_PORT}"]
    # With short deadlines, a loaded machine would eject pods and leave requests unscored, which looks cheap.
    flags += ["--health-timeout=30"]
    with warmpod("indexer", *flags) as indexer:
        wait_for_fleet(indexer, INDEXER, pods, exact=True)
        start_up = cpu_seconds(indexer.pid)
        with warmpod("router", *flags, "--indexer=127.0.0.1:50051", "--indexer-timeout=30") as router:
            wait_for_fleet(router, ADMIN, pods, exact=False)
            both = router, indexer
            uvloop.run(send(10 * AT_ONCE))
            spent, seconds = spend(both, lambda: time.sleep(IDLE_SECONDS))
            idle, memory = [each / seconds for each in spent], [resident_bytes(each.pid) / 2**20 for each in both]
            spent, seconds = spend(both, lambda: uvloop.run(send(REQUESTS)))
    per_request = [1e3 * (each - cores * seconds) / REQUESTS for each, cores in zip(spent, idle, strict=True)]
    pairs = ("{:.2f} / {:.2f}".format(*idle), "{:.0f} / {:.0f}".format(*memory), "{:.1f} / {:.1f}".format(*per_request))
    print(f"{pods:,} pods are measured.", file=sys.stderr)
    return f"{pods:,}", *pairs, f"{start_up:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, nargs="+", default=[10, 100, 500, 2000], help="fleet sizes to measure")
    sizes = parser.parse_args().pods
    enter_own_network()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(Path(folder)) as cluster,
        Process(sys.executable, "-m", "benchmarks.sizing_pods") as pods,
    ):
        pods.wait_for(f"http://127.0.0.1:{HTTP_PORT}/health")
        namespace = cluster.new_namespace()
        for number in range(max(sizes)):
            namespace.add_pod(f"pod-{number}", f"127.1.{number // 250}.{1 + number % 250}", {"number": str(number)})
        columns = ["Pods", "Idle cores", "MiB", "CPU ms a request", "Indexer's CPU s until all are exact"]
        print_table("Router / indexer", columns, [measure(namespace, size) for size in sizes])


if __name__ == "__main__":
    main()
