"""What it costs to watch a large fleet: time to get ready, idle CPU, memory, and how fast a dead pod is noticed.

One process stands in for every pod, each on a loopback address of its own, with a metrics page of vLLM's size.
"""

import argparse
import asyncio
import multiprocessing
import resource
import tempfile
import time
import urllib.request
from pathlib import Path

import uvloop
import zmq

from benchmarks.measure import cpu_seconds, print_table, resident_bytes
from tests.support.processes import free_address, free_endpoint, free_port, wait_until, warmpod
from warmpod import Client

_HISTOGRAM = (
    b'vllm:request_latency_seconds_bucket{engine="0",le="%d.0",model_name="organization/a-model-name-8B"} 1.0\n'
)
_PAGES = {
    b"/health": b"",
    b"/v1/models": b'{"data": [{"id": "demo"}]}',
    b"/metrics": b'process_start_time_seconds 1.0\nvllm:num_requests_running{engine="0"} 1.0\n'
    + b"".join(_HISTOGRAM % n for n in range(700)),
}


def host(number):
    return f"127.1.{number // 250}.{number % 250 + 1}"


def serve_pods(count, port, events, started, first_is_dead):
    class Pod(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.is_first = transport, transport.get_extra_info("sockname")[0] == host(0)

        def data_received(self, request):
            page, status = _PAGES[request.split(b" ", 2)[1]], 503 if self.is_first and first_is_dead.is_set() else 200
            self.transport.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%b" % (status, len(page), page))

    async def main():
        publisher = zmq.Context().socket(zmq.PUB)
        publisher.backlog = 4096
        publisher.bind(events)
        server = await asyncio.get_running_loop().create_server(Pod, [host(n) for n in range(count)], port)
        started.set()
        await server.serve_forever()

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    uvloop.run(main())


def measure(command, count, seconds, folder):
    port, events, address = free_port(), free_endpoint(), free_address()
    started, first_is_dead = multiprocessing.Event(), multiprocessing.Event()
    pods = multiprocessing.Process(target=serve_pods, args=(count, port, events, started, first_is_dead), daemon=True)
    pods.start()
    assert started.wait(60), "the pods did not start"
    config = folder / "pods.yaml"
    config.write_text("pod:\n" + "".join(f"- http://{host(n)}:{port},events={events}\n" for n in range(count)))
    own_port, other_port = ("--http", "--grpc") if command == "indexer" else ("--admin", "--listen")
    client = Client(f"http://{address}")
    try:
        with warmpod(command, own_port, address, other_port, free_address(), "--config", config) as server:
            began = time.monotonic()
            server.wait_for(f"http://{address}/readyz")
            ready = time.monotonic() - began
            wait_until(lambda: sum(pod.healthy for pod in client.pods()) == count, "every pod to be healthy")
            time.sleep(15)
            before = cpu_seconds(server.pid)
            time.sleep(seconds)
            idle = (cpu_seconds(server.pid) - before) / seconds
            before = cpu_seconds(server.pid)
            urllib.request.urlopen(f"http://{address}/metrics").read()
            scrape = cpu_seconds(server.pid) - before
            assert "is not healthy" not in server.output(), "a healthy pod was ejected"
            first_is_dead.set()
            began = time.monotonic()
            wait_until(lambda: "is not healthy" in server.output(), "the ejection")
            noticed = time.monotonic() - began
            memory = resident_bytes(server.pid) / 2**20
            return (
                command,
                count,
                f"{ready:.1f}",
                f"{idle:.1%}",
                f"{memory:.0f}",
                f"{scrape * 1e3:.0f}",
                f"{noticed:.1f}",
            )
    finally:
        pods.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, nargs="+", default=[20, 200, 2000])
    parser.add_argument("--commands", nargs="+", choices=["indexer", "router"], default=["router"])
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            measure(command, count, arguments.seconds, Path(folder))
            for command in arguments.commands
            for count in arguments.pods
        ]
    columns = ["command", "pods", "ready, s", "idle CPU, of a core", "MiB", "a scrape, ms CPU", "ejection, s"]
    print_table("Watching a fleet", columns, rows)


if __name__ == "__main__":
    main()
