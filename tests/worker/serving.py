"""A worker in the test's own event loop, on real sockets."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import msgspec
import zmq
import zmq.asyncio

from tests.support.processes import free_address, free_endpoint
from warmpod_proto.kv import framing
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_worker import Worker, WorkerSettings, serve


@dataclass
class Pod:
    settings: WorkerSettings
    worker: Worker
    http: aiohttp.ClientSession

    async def post(self, path, **body):
        async with self.http.post(path, json=body) as response:
            return response.status, await (response.json() if "json" in response.content_type else response.text())

    async def get(self, path):
        async with self.http.get(path, raise_for_status=True) as response:
            return await (response.json() if "json" in response.content_type else response.text())

    async def replayed(self, start=0):
        with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.connect(str(self.settings.replay))
            await dealer.send_multipart([b"not a request"])
            await dealer.send_multipart(framing.replay_request(start))
            messages = []
            while message := framing.parse_replay(await dealer.recv_multipart()):
                messages.append(message)
            return messages

    async def events(self):
        return [event for message in await self.replayed() for event in msgspec.msgpack.decode(message.payload)[1]]


@asynccontextmanager
async def serving(model="demo", **options):
    defaults = {"backend": "timed", "step_ms": 0, "listen": Address.parse(free_address())}
    defaults |= {name: Endpoint.parse(free_endpoint()) for name in ("events", "replay")}
    settings = WorkerSettings(model=model, **defaults | options)
    async with serve(settings) as worker, aiohttp.ClientSession(f"http://{settings.listen}") as http:
        yield Pod(settings, worker, http)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)
