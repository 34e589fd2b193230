"""Workers, an indexer and a router, each a process of its own."""

import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp

from warmpod.demo.children import Child, child, free_addresses
from warmpod.demo.settings import DemoSettings
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.http import cannot_listen


@dataclass(frozen=True)
class DemoFleet:
    url: str
    admin_url: str
    router: Child


def check_addresses(settings: DemoSettings) -> None:
    """Otherwise the demo could take another server's answers for its own router's."""
    for flag, address in (("--listen", settings.listen), ("--admin", settings.admin)):
        if address is not None:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            try:
                socket.create_server((address.host, address.port), family=family).close()
            except OSError as error:
                raise cannot_listen(address, flag, error.errno, str(error)) from None


@asynccontextmanager
async def running_fleet(
    session: aiohttp.ClientSession, settings: DemoSettings, adapters: Sequence[str], policy: str, prefill_pods: int
) -> AsyncIterator[DemoFleet]:
    """A new fleet, so its caches are cold."""
    free = free_addresses(3 * settings.worker_count + 4)
    listen, admin, http, grpc = settings.listen or free.pop(), settings.admin or free.pop(), free.pop(), free.pop()
    model = ["--model", settings.model, "--backend", "timed" if settings.timed else "torch"]
    model += [f"--adapter={name}" for name in adapters] + ["--kv-transfer"] * bool(prefill_pods)
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // settings.worker_count))}
    with ExitStack() as stack:
        workers: dict[Address, Child] = {}
        pods = []
        for number in range(settings.worker_count):
            address, events, replay = free.pop(), f"tcp://{free.pop()}", f"tcp://{free.pop()}"
            sockets = ["--listen", address, "--events", events, "--replay", replay]
            workers[address] = stack.enter_context(child("worker", [*model, *sockets], threads))
            role = "prefill" if number < prefill_pods else "decode" if prefill_pods else "both"
            pods.append(f"--pod=http://{address},events={events},replay={replay},role={role}")
        for address, worker in workers.items():
            await worker.wait_for(session, f"http://{address}/health")
        indexer = stack.enter_context(child("indexer", ["--http", http, "--grpc", grpc, *pods]))
        await indexer.wait_for(session, f"http://{http}/readyz")
        router = stack.enter_context(
            child("router", ["--listen", listen, "--admin", admin, "--indexer", grpc, "--policy", policy, *pods])
        )
        await router.wait_for(session, f"http://{admin}/readyz")
        yield DemoFleet(f"http://{listen}", f"http://{admin}", router)
