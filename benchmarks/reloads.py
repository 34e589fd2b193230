"""A router's memory and failures over reloads of its keys, certificate, aliases and pods: `make bench-reloads`."""

import asyncio
import signal
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp

from benchmarks.measure import print_table, resident_bytes
from tests.support.certificates import Authority
from tests.support.fleet import INSTANT, workers
from tests.support.processes import free_address, warmpod
from tests.support.scripted_pods import CHAT, chat, eventually
from warmpod import ClientTls

CLIENTS, ROUNDS, RELOADS = 8, 3, 100
WARM_UP_REQUESTS = 6000  # Enough to fill the request history.


async def measure(folder, pods):
    authority, listen, statuses = Authority(folder), free_address(), Counter()

    def write(turn):
        authority.issue("router")
        (folder / "keys").write_text(f"key-{turn}\nsteady\n")
        listed = f"'{pods[0].pod}', '{pods[1].pod},drain={turn % 2 == 0}'" + f", '{pods[2].pod}'" * (turn % 10 < 5)
        (folder / "router.yaml").write_text(f"pod: [{listed}]\nalias: chat=demo:{turn + 1},tuned:50\n")

    async def call(session):
        while True:
            async with session.post(f"https://{listen}{CHAT}", json=chat(model="chat", max_tokens=2)) as answer:
                await answer.read()
                statuses[answer.status] += 1

    write(0)
    cert, key = authority.issue("router")
    flags = ["--config", folder / "router.yaml", "--api-key-file", folder / "keys", "--listen", listen]
    with warmpod("router", *flags, "--admin", free_address(), "--tls-cert-file", cert, "--tls-key-file", key) as router:
        await eventually(lambda: router.output().count("is healthy") == len(pods))
        connector = aiohttp.TCPConnector(ssl=ClientTls(ca_file=authority.ca_file).http())
        async with aiohttp.ClientSession(connector=connector, headers={"Authorization": "Bearer steady"}) as session:
            clients, rows = [asyncio.create_task(call(session)) for _ in range(CLIENTS)], []
            await eventually(lambda: statuses.total() > WARM_UP_REQUESTS, seconds=300)
            for turn in range(ROUNDS * RELOADS + 1):
                if turn % RELOADS == 0:
                    memory = f"{resident_bytes(router.pid) / 2**20:.1f}"
                    rows.append((turn, statuses.total(), statuses.total() - statuses[200], memory))
                write(turn)
                router.send(signal.SIGHUP)
                await eventually(lambda done=turn: router.output().count("reloaded --tls-cert-file") > done)
            assert all(client.cancel() for client in clients), "a connection broke"
    print_table(__doc__, ("Reloads", "Requests", "Failed", "Resident MiB"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path, workers(3, *INSTANT, "--adapter", "tuned") as started:
        asyncio.run(measure(Path(path), started))
