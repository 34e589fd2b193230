"""Pods that misbehave to order, and a router in the test's own event loop, all on real sockets."""

import asyncio
import json
import os
import time
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import free_address
from warmpod_indexer.pods import PodSpec
from warmpod_proto.runtime.addresses import Address
from warmpod_router.server import serve
from warmpod_router.settings import RouterSettings

ANSWER = b'{"choices": [],  "usage": {"prompt_tokens": 5, "completion_tokens": 1}}'
EVENT = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
DONE = b"data: [DONE]\n\n"
CHAT = "/v1/chat/completions"


def chat(text="Hello", **fields):
    return {"model": "demo", "messages": [{"role": "user", "content": text}]} | fields


async def eventually(condition, what="the condition", seconds=60.0):
    """Polls a function or coroutine function until it is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        await asyncio.sleep(0.01)


@dataclass
class Seen:
    pod: str
    path: str
    headers: object
    body: bytes
    ended: bool = False

    def json(self):
        return json.loads(self.body)


async def answer(request):
    return web.Response(body=ANSWER, content_type="application/json")


async def hang(request):
    await asyncio.Event().wait()


async def crash(request):
    request.transport.abort()
    await hang(request)


def status(code):
    async def act(request):
        return web.json_response({"error": {"message": f"scripted {code}"}}, status=code)

    return act


def after(gate, then=answer):
    async def act(request):
        await gate.wait()
        return await then(request)

    return act


def stream(*steps):
    """Sends a stream's headers. Then each step is bytes to send, an event to wait for, or an act such as `crash`."""

    async def act(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            if isinstance(step, bytes):
                await response.write(step)
            else:
                await (step.wait() if isinstance(step, asyncio.Event) else step(request))
        return response

    return act


class ScriptedPod:
    """Every inference request, on whichever pod of a group, takes the next act of their common script."""

    def __init__(
        self,
        script,
        seen,
        models=("demo",),
        adapters=(),
        options="",
        metrics="",
        root="demo",
        tls=None,
        context=None,
        owner=None,
        pages=None,
    ):
        self.id = free_address()
        self.spec = f"{'https' if tls else 'http'}://{self.id}{options}"
        self.models, self.adapters, self.root = list(models), list(adapters), root
        self.context = context
        self.health = self.unscripted = answer
        self.frozen = False
        self.pages = pages or {}
        """More JSON pages, by path."""
        self.owner = owner
        self.metrics = metrics
        self._script, self._seen, self._tls = script, seen, tls
        self._runner = None

    async def start(self):
        app = web.Application(client_max_size=2**26, handler_args={"max_field_size": 2**16})
        app.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", Address.parse(self.id).port, ssl_context=self._tls).start()

    async def stop_listening(self):
        """As an engine does on SIGTERM, it leaves its connections open."""
        for site in self._runner.sites:
            await site.stop()

    async def stop(self):
        if self._runner is not None:
            runner, self._runner = self._runner, None
            await runner.cleanup()

    async def _handle(self, request):
        if self.frozen:
            await hang(request)
        if request.raw_path == "/health":
            return await self.health(request)
        if request.raw_path == "/metrics":
            return web.Response(text=self.metrics)
        if request.raw_path in self.pages:
            return web.json_response(self.pages[request.raw_path])
        if request.raw_path == "/v1/models":
            adapters = [{"id": name, "parent": self.models[0], "root": f"/adapters/{name}"} for name in self.adapters]
            bases = [
                {"id": name, "owned_by": self.owner, "root": self.root, "max_model_len": self.context}
                for name in self.models
            ]
            return web.json_response({"data": bases + adapters})
        if request.method == "GET" or request.path.endswith(("/tokenize", "/render", "/apply-template")):
            raise web.HTTPNotFound
        seen = Seen(self.id, request.raw_path, request.headers, await request.read())
        self._seen.append(seen)
        try:
            return await (self._script.popleft() if self._script else self.unscripted)(request)
        finally:
            seen.ended = True


@asynccontextmanager
async def scripted_pods(*options):
    """Yields the pods, their script and what they saw. Each option is one pod's keyword arguments."""
    script, seen = deque(), []
    pods = [ScriptedPod(script, seen, **option) for option in options]
    async with AsyncExitStack() as stack:
        for pod in pods:
            await pod.start()
            stack.push_async_callback(pod.stop)
        yield pods, script, seen


class RouterClient:
    def __init__(self, session, listen, admin):
        self.session = session
        self.listen = listen
        self.url, self.admin = f"http://{listen}", f"http://{admin}"

    async def open(self, body, path=CHAT, **options):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | options.pop("headers", {})
        return await self.session.post(self.url + path, data=data, headers=headers, **options)

    async def post(self, body, path=CHAT, **options):
        response = await self.open(body, path, **options)
        await response.read()
        return response

    async def refusal(self, body, path=CHAT, **options):
        """The status and the error code."""
        response = await self.post(body, path, **options)
        return response.status, (await response.json())["error"]["code"]

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        async with self.session.get(f"{self.admin}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = (sample for family in families for sample in family.samples if sample.name == f"warmpod_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def reaches(self, value, name, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await eventually(reached, f"{name}{labels} to be {value}")

    async def is_ready(self):
        async with self.session.get(f"{self.admin}/readyz") as response:
            return response.status == 200

    async def comes_to_rest(self):
        for name in ("router_in_flight", "router_pod_in_flight", "router_pod_queued_tokens", "router_held"):
            await self.reaches(0, name)


@asynccontextmanager
async def router(pods, **options):
    """A router in this event loop, once it has checked its pods. On exit, no load may be left."""
    addresses = {name: Address.parse(free_address()) for name in ("listen", "admin")}
    specs = tuple(PodSpec.parse(pod) for pod in pods)
    processes = int(os.environ.get("WARMPOD_PROCESSES", 1))
    settings = RouterSettings(**{"pod": specs, "drain_timeout": 1.0, "processes": processes} | addresses | options)
    async with serve(settings) as server, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await server.fleet.settled()
        client = RouterClient(session, settings.listen, settings.admin)
        client.server = server
        yield client
        if settings.processes == 1:
            await eventually(lambda: server.pipeline.in_flight == 0, "the requests to end")
        else:
            await eventually(lambda: not server.scheduler.ledger.entries, "the legs to end")
        assert [target.pod for target in server.scheduler.ledger.targets() if target.in_flight] == []


@asynccontextmanager
async def rig(pods=2, **options):
    """Scripted pods behind a router. `pods` is their number, or a list of their options."""
    described = [{}] * pods if isinstance(pods, int) else pods
    async with scripted_pods(*described) as (started, script, seen), router([p.spec for p in started], **options) as it:
        it.pods, it.script, it.seen = started, script, seen
        yield it
