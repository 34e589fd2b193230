"""The fleet against small HTTP engines that misbehave on demand."""

import asyncio
import gzip
import resource
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry

from tests.support.certificates import Authority
from tests.support.fleet import workers
from tests.support.processes import free_address
from tests.support.scripted_pods import eventually
from warmpod_indexer.fleet import fleet as fleet_module
from warmpod_indexer.fleet.calls import EngineError
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.pacing import Pacing
from warmpod_indexer.fleet.pod import Change
from warmpod_indexer.fleet.settings import FleetSettings
from warmpod_indexer.pods import PodSpec
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.http import listening
from warmpod_proto.runtime.security import SecuritySettings
from warmpod_proto.runtime.tasks import BackgroundTaskFailed

QUICK = {"health_interval": 0.05, "models_interval": 0.05, "metrics_interval": 0.05, "health_timeout": 20}


class Engine:
    def __init__(self, model="base"):
        self.spec = PodSpec(Address.parse(free_address()))
        self.id = self.spec.id
        self.model, self.adapters = model, []
        self.started_at, self.running = 100.0, 0
        self.overrides = {}
        """By path, or "*" for all: a status, a JSON body, a response maker, or "hang"."""
        self.calls = Counter()
        self.key = self.owner = None
        self.asleep = False
        self._stack = AsyncExitStack()

    async def start(self):
        app = web.Application()
        app.router.add_get("/{path:.*}", self._answer)
        await self._stack.enter_async_context(listening(app, self.spec.address, "--listen", drain_seconds=0.01))
        return self

    async def stop(self):
        await self._stack.aclose()

    async def _answer(self, request):
        self.calls[request.path] += 1
        override = self.overrides.get(request.path, self.overrides.get("*"))
        if callable(override):
            return override()
        if override == "hang":
            await asyncio.Event().wait()
        if override is not None:
            return web.Response(status=override) if isinstance(override, int) else web.json_response(override)
        if request.path == "/v1/models":
            if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
                return web.Response(status=401)
            adapters = [{"id": name, "parent": self.model} for name in self.adapters]
            return web.json_response({"data": [{"id": self.model, "owned_by": self.owner}, *adapters]})
        if request.path == "/metrics":
            page = f"process_start_time_seconds {self.started_at}\nvllm:num_requests_running {self.running}\n"
            page += f'vllm:engine_sleep_state{{sleep_state="awake"}} {int(not self.asleep)}\n'
            return web.Response(text=page)
        return web.Response(status=200 if request.path == "/health" else 404)


class Rig:
    def __init__(self, stack):
        self._stack = stack
        self.registry, self.changes = CollectorRegistry(), []

    async def engine(self, model="base", start=True):
        engine = Engine(model)
        self._stack.push_async_callback(engine.stop)
        return await engine.start() if start else engine

    async def fleet(self, *engines, **options):
        fleet = Fleet(FleetSettings(pod=tuple(engine.spec for engine in engines), **QUICK | options), self.registry)
        fleet.subscribe(lambda pod, change: change in (Change.LOAD, Change.ENGINE) or self.changes.append(change))
        await self._stack.enter_async_context(fleet)
        await fleet.settled()
        return fleet


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        yield Rig(stack)


def ids(pods):
    return [pod.id for pod in pods]


async def test_requests_go_only_to_pods_that_serve_the_model(rig):
    one, other = await rig.engine("a"), await rig.engine("b")
    one.adapters, one.running = ["sql"], 4
    fleet = await rig.fleet(one, other)
    assert fleet.ready()
    assert [ids(fleet.serving(name)) for name in ("a", "sql", "b", "c", "")] == [[one.id], [one.id], [other.id], [], []]
    assert ids(fleet.serving(None)) == [one.id, other.id]
    assert fleet.serving("a") is fleet.serving("a")
    assert fleet.pods[one.id].load[0].running == 4

    one.adapters = []
    await eventually(lambda: not fleet.knows("sql"))
    assert fleet.serving("sql") == ()


async def test_a_dead_pod_is_ejected_once_and_returns_with_its_new_model(rig):
    engine = await rig.engine()
    fleet = await rig.fleet(engine, models_interval=1000)
    pod = fleet.pods[engine.id]
    await engine.stop()
    await eventually(lambda: not pod.healthy)
    assert fleet.serving("base") == () and fleet.knows("base")
    assert "cannot connect" in pod.problem and not pod.unresponsive
    assert rig.registry.get_sample_value("warmpod_pod_healthy", {"pod": engine.id}) == 0

    engine.model = "other"
    await engine.start()
    await eventually(lambda: pod.healthy)
    assert ids(fleet.serving("other")) == [engine.id] and pod.problem is None
    assert rig.changes[3:] == [Change.SUSPECT, Change.EJECTED, Change.MODELS, Change.HEALTHY]
    assert rig.registry.get_sample_value("warmpod_pod_ejections_total") == 1


async def test_a_frozen_pod_is_told_from_a_draining_one(rig):
    frozen, draining = await rig.engine(), await rig.engine()
    fleet = await rig.fleet(frozen, draining, health_timeout=0.5)
    frozen.overrides["*"], draining.overrides["/health"] = "hang", 503
    await eventually(lambda: fleet.pods[frozen.id].unresponsive)
    await eventually(lambda: fleet.pods[draining.id].problem == "/health answered 503")
    assert not fleet.pods[draining.id].unresponsive and fleet.serving(None) == ()
    frozen.overrides.clear()
    await eventually(lambda: fleet.pods[frozen.id].healthy)
    assert not fleet.pods[frozen.id].unresponsive


async def test_a_pause_of_this_process_is_not_held_against_a_pod(rig):
    engine = await rig.engine()
    await rig.fleet(engine, health_timeout=1.0)
    rig.changes.clear()
    engine.overrides["/health"], asked = "hang", engine.calls["/health"]
    await eventually(lambda: engine.calls["/health"] > asked)
    engine.overrides.clear()
    time.sleep(2.1)  # The fault under test: the whole event loop stands still.
    await eventually(lambda: engine.calls["/health"] > asked + 2)
    assert rig.changes == []


@pytest.mark.parametrize("path", ["/health", "/metrics"])
async def test_a_fleet_is_not_ready_while_a_late_pod_is_in_its_first_good_check(rig, path):
    engine = await rig.engine(start=False)
    fleet = await rig.fleet(engine)
    engine.overrides[path] = "hang"
    await engine.start()
    await eventually(lambda: engine.calls[path])
    assert fleet.knows("base") and not fleet.ready()


async def test_a_pod_that_never_answered_is_not_suspected(rig):
    engine = await rig.engine(start=False)
    fleet = await rig.fleet(engine)
    assert not fleet.ready() and not fleet.pods[engine.id].healthy
    await engine.start()
    await eventually(fleet.ready)
    assert rig.changes == [Change.ADDED, Change.MODELS, Change.HEALTHY]


async def test_a_restart_between_two_checks_shows_in_the_start_time(rig):
    engine = await rig.engine()
    fleet = await rig.fleet(engine)
    engine.started_at = 200.0
    await eventually(lambda: Change.RESTARTED in rig.changes)
    assert fleet.pods[engine.id].started_at == 200.0 and fleet.pods[engine.id].healthy


async def test_a_refused_request_ejects_at_once_and_the_next_check_mends_it(rig):
    engine = await rig.engine()
    fleet = await rig.fleet(engine, health_interval=1000)
    fleet.report_failure(engine.id, down=True)
    assert fleet.serving("base") == ()
    await eventually(lambda: fleet.serving("base"))


async def test_an_engine_with_only_a_model_list_is_served(rig):
    engine = await rig.engine()
    engine.overrides = {"/health": 404, "/metrics": 404}
    fleet = await rig.fleet(engine)
    await eventually(lambda: engine.calls["/v1/models"] > 6)
    assert ids(fleet.serving("base")) == [engine.id] and fleet.pods[engine.id].load == {}
    assert max(engine.calls[path] for path in ("/health", "/metrics", "/kv_event_sources")) < 4
    assert str(fleet.pods[engine.id].engine) == "openai"


async def test_a_route_that_was_missing_is_asked_for_again(rig):
    engine = await rig.engine()
    engine.overrides = {"/health": 404, "/metrics": 404}
    pod = (await rig.fleet(engine)).pods[engine.id]
    del engine.overrides["/metrics"]
    await eventually(lambda: pod.load)
    engine.overrides["/health"] = 503
    await eventually(lambda: pod.problem == "/health answered 503")


@pytest.mark.parametrize("passing", [503, 404, 401, ["not", "the", "page"]])
async def test_one_bad_answer_does_not_turn_events_off(rig, passing):
    engine, sources = await rig.engine(), {0: {"endpoint": "tcp://*:5557"}}
    engine.overrides["/kv_event_sources"] = passing
    pod = (await rig.fleet(engine)).pods[engine.id]
    engine.overrides["/kv_event_sources"] = sources
    await eventually(lambda: pod.spec.events)
    engine.overrides["/kv_event_sources"], asked = passing, engine.calls["/kv_event_sources"]
    await eventually(lambda: engine.calls["/kv_event_sources"] > asked + 1)
    assert pod.spec.events and rig.changes.count(Change.SOURCES) == 1


async def test_a_pod_with_a_slow_health_route_is_busy_and_not_frozen(rig):
    engine = await rig.engine()
    pod = (await rig.fleet(engine, health_timeout=0.4)).pods[engine.id]
    rig.changes.clear()
    engine.overrides["/health"], asked = "hang", engine.calls["/health"]
    await eventually(lambda: engine.calls["/health"] > asked + 3)
    assert (pod.healthy, pod.unresponsive, rig.changes) == (True, False, [])


async def test_a_port_that_refuses_is_noticed_though_old_connections_stay_open(rig):
    engine, loop = await rig.engine(start=False), asyncio.get_running_loop()
    handlers, address = web.Server(engine._answer), engine.spec.address
    port = await loop.create_server(handlers, address.host, address.port)
    pod = (await rig.fleet(engine)).pods[engine.id]
    port.close()
    await eventually(lambda: pod.refusing)
    assert handlers.connections and not pod.healthy and not pod.unresponsive
    port = await loop.create_server(handlers, address.host, address.port)
    await eventually(lambda: pod.healthy)
    assert not pod.refusing
    port.close()
    await handlers.shutdown(0)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_lack_of_descriptors_in_this_process_is_not_held_against_a_pod(rig, host):
    with workers(1) as (worker,):
        spec = PodSpec.parse(worker.url.replace("127.0.0.1", host))
        fleet = await rig.fleet(SimpleNamespace(spec=spec))
        pod, limits, loads = fleet.pods[spec.id], resource.getrlimit(resource.RLIMIT_NOFILE), []
        rig.changes.clear()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            fleet.subscribe(lambda *_: loads.append(1))
            await eventually(lambda: len(loads) > 25)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert pod.healthy and rig.changes == []


async def test_a_saturated_event_loop_is_not_held_against_a_pod(rig):
    engine = await rig.engine()
    await rig.fleet(engine, health_timeout=0.1)
    rig.changes.clear()
    asked = engine.calls["/health"]
    while engine.calls["/health"] < asked + 3:
        time.sleep(0.04)  # The fault under test: every pass of the loop is slow.
        await asyncio.sleep(0)
    assert rig.changes == []


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/kv_event_sources"])
@pytest.mark.parametrize("zipped", [False, True])
async def test_a_huge_page_is_left_unread(rig, path, zipped):
    engine = await rig.engine()
    pod = (await rig.fleet(engine)).pods[engine.id]
    if path == "/metrics":
        page = b"vllm:num_requests_running 9\n"
    else:
        page = b'{"data": [{"id": "other"}]}' if path == "/v1/models" else b'{"0": {"endpoint": "tcp://*:5557"}}'
    page += b" " * 2**24
    body, headers = (gzip.compress(page, 1), {"Content-Encoding": "gzip"}) if zipped else (page, {})
    engine.overrides[path], asked = lambda: web.Response(body=body, headers=headers), engine.calls[path]
    await eventually(lambda: engine.calls[path] > asked + 1)
    assert (pod.healthy, pod.models.names, pod.spec.events) == (True, ("base",), None)
    assert not any(load.running for load in pod.load.values())


async def test_a_sleeping_engine_is_out_of_service_until_it_wakes(rig):
    engine = await rig.engine()
    engine.asleep = True
    fleet = await rig.fleet(engine)
    for _ in range(2):
        assert (fleet.serving("base"), fleet.pods[engine.id].problem) == ((), "its engine is asleep")
        engine.asleep = False
        await eventually(lambda: fleet.serving("base"))
        engine.asleep = True
        await eventually(lambda: not fleet.serving("base"))
    assert fleet.ready() and rig.changes.count(Change.HEALTHY) == 2


async def test_each_engine_is_recognised_and_checked_in_its_own_way(rig):
    vllm, sglang, llama, proxied = pods = [await rig.engine() for _ in range(4)]
    vllm.owner, sglang.owner, llama.owner, proxied.owner = "vllm", "sglang", "llamacpp", "a-gateway"
    vllm.overrides = proxied.overrides = {"/version": {"version": "0.32.0"}}
    sglang.overrides = {"/server_info": {"version": "1.0.1"}, "/ready": 200}
    slots = [{"is_processing": True}, {"is_processing": False}]
    llama.overrides = {"/props": {"total_slots": 2, "build_info": "b9222"}, "/metrics": 501, "/slots": slots}
    fleet = await rig.fleet(*pods)
    names = [str(pod.engine) for pod in fleet.serving(None)]
    assert names == ["vllm 0.32.0", "sglang 1.0.1", "llama.cpp b9222", "vllm 0.32.0"]
    assert (sglang.calls["/health"], fleet.pods[llama.id].load[0].running) == (0, 1)

    vllm.owner, vllm.overrides = sglang.owner, sglang.overrides
    await eventually(lambda: str(fleet.pods[vllm.id].engine) == "sglang 1.0.1")


async def test_a_bad_host_name_and_an_untrusted_certificate_are_named(rig, tmp_path):
    misspelt, secure = await rig.engine(start=False), await rig.engine(start=False)
    misspelt.spec, secure.spec = PodSpec.parse("http://a..b:80"), replace(secure.spec, scheme="https")
    cert_file, key_file = Authority(tmp_path).issue("engine")
    tls = SecuritySettings(tls_cert_file=cert_file, tls_key_file=key_file).http_tls()
    async with listening(web.Application(), secure.spec.address, "--listen", tls=tls):
        first, second = (await rig.fleet(misspelt, secure)).pods.values()
    assert "host name is not valid" in first.problem and "certificate verify failed" in second.problem


async def test_a_missing_engine_key_is_named(rig):
    engine = await rig.engine()
    engine.key = "secret"
    assert "--engine-api-key-file" in (await rig.fleet(engine)).pods[engine.id].problem


async def test_the_engine_key_is_sent(rig, tmp_path):
    engine = await rig.engine()
    engine.key = "secret"
    (tmp_path / "key").write_text("secret\n")
    assert (await rig.fleet(engine, engine_api_key_file=tmp_path / "key")).knows("base")


async def test_one_bad_model_list_keeps_the_last_good_one(rig):
    engine = await rig.engine()
    fleet = await rig.fleet(engine)
    engine.overrides["/v1/models"], asked = 500, engine.calls["/v1/models"]
    await eventually(lambda: engine.calls["/v1/models"] > asked + 2)
    assert ids(fleet.serving("base")) == [engine.id]


async def test_many_callers_share_one_refresh(rig):
    engine = await rig.engine()
    fleet = await rig.fleet(engine, models_interval=1000)
    for round_number, name in enumerate(("first", "second")):
        engine.adapters.append(name)
        await asyncio.gather(*(fleet.refresh_models() for _ in range(100)))
        await eventually(lambda name=name: fleet.knows(name))
        assert engine.calls["/v1/models"] == round_number + 2


async def test_a_failed_request_reveals_an_unloaded_adapter(rig):
    engine = await rig.engine()
    engine.adapters.append("gone")
    fleet = await rig.fleet(engine, models_interval=1000)
    assert fleet.knows("gone")
    engine.adapters.clear()
    fleet.report_failure(engine.id)
    await eventually(lambda: not fleet.knows("gone"))


async def test_event_ports_come_from_the_engine_unless_they_are_given(rig):
    asked, told = await rig.engine(), await rig.engine()
    asked.overrides = told.overrides = {"/kv_event_sources": {0: {"endpoint": "tcp://*:5557"}}}
    told.spec = PodSpec.parse(f"{told.spec.url},events=tcp://127.0.0.1:6000")
    fleet = await rig.fleet(asked, told)
    assert [str(pod.spec.events) for pod in fleet.pods.values()] == ["tcp://127.0.0.1:5557", "tcp://127.0.0.1:6000"]
    assert rig.changes.count(Change.SOURCES) == 1


async def test_discovered_pods_come_and_go(rig, monkeypatch):
    reports = []

    def discover(_, on_change):
        reports.append(on_change)
        return asyncio.Event().wait()

    monkeypatch.setattr(fleet_module, "discover", discover)
    configured, found = await rig.engine("a"), await rig.engine("b")
    fleet = await rig.fleet(configured)
    kept = fleet.pods[configured.id]
    reports[0]("kubernetes", [found.spec, replace(configured.spec, instance="uid")])
    await eventually(lambda: fleet.serving("b"))
    first = fleet.pods[found.id]

    reports[0]("kubernetes", [replace(found.spec, instance="a new pod at the same address")])
    assert fleet.pods[found.id] is not first and not first.healthy and fleet.serving("b") == ()
    reports[0]("kubernetes", [])
    assert list(fleet.pods.values()) == [kept] and not fleet.knows("b")
    assert rig.registry.get_sample_value("warmpod_pod_healthy", {"pod": found.id}) is None


async def test_a_late_listener_hears_the_present_and_a_faulty_one_harms_no_other(rig):
    engine = await rig.engine()
    fleet, heard = await rig.fleet(engine), []
    fleet.subscribe(lambda pod, change: 1 / (change is not Change.EJECTED))
    fleet.subscribe(lambda pod, change: heard.append(change))
    fleet.report_failure(engine.id, down=True)
    assert heard == [
        Change.ADDED,
        Change.ENGINE,
        Change.MODELS,
        Change.LOAD,
        Change.HEALTHY,
        Change.SUSPECT,
        Change.EJECTED,
    ]


async def test_a_call_after_the_fleet_has_closed_fails_like_any_other(rig):
    engine = await rig.engine()
    async with Fleet(FleetSettings(pod=(engine.spec,)), CollectorRegistry()) as fleet:
        pod = fleet.pods[engine.id]
    with pytest.raises(EngineError, match="shutting down"):
        await fleet.call(pod, "GET", "/health")


async def test_a_failed_discovery_ends_the_fleets_block(monkeypatch):
    async def discover(*_):
        raise RuntimeError("the watch broke")

    monkeypatch.setattr(fleet_module, "discover", discover)
    with pytest.raises(BackgroundTaskFailed) as failed:
        async with Fleet(FleetSettings(), CollectorRegistry()):
            await asyncio.Event().wait()
    assert str(failed.value.__cause__) == "the watch broke"


def test_one_pod_with_two_sets_of_options_is_refused():
    pods = tuple(map(PodSpec.parse, ("http://a:1", "http://a:1,ranks=2")))
    with pytest.raises(UsageError, match="a:1 more than once"):
        FleetSettings(pod=pods)


async def test_an_urgent_pod_is_read_most_often_and_no_pod_is_forgotten(rig, monkeypatch):
    monkeypatch.setattr(Pacing, "metrics_round", lambda _: (0.02, 1))
    urgent, *others = [await rig.engine() for _ in range(6)]
    fleet = await rig.fleet(urgent, *others, health_interval=60)
    fleet.urgency = lambda pod: 10 if pod == urgent.id else 1
    for engine in (urgent, *others):
        engine.calls.clear()
    await eventually(lambda: all(engine.calls["/metrics"] >= 4 for engine in others))
    assert urgent.calls["/metrics"] > 2 * max(engine.calls["/metrics"] for engine in others)


@pytest.mark.parametrize(("size", "most_shift", "most_ends"), [(2, 0.001, 1001), (200, 0.05, 11), (20_000, 0.05, 11)])
def test_a_large_fleets_waits_end_together_and_keep_their_mean(size, most_shift, most_ends, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1234.567)
    waits = [2 + number / 1000 for number in range(1000)]
    aligned = list(map(Pacing(FleetSettings(), range(size)).aligned, waits))
    assert aligned == pytest.approx(waits, abs=most_shift + 1e-9)
    assert len({round(seconds, 6) for seconds in aligned}) <= most_ends
    assert sum(aligned) == pytest.approx(sum(waits), rel=1e-3)


@pytest.mark.parametrize("size", [2, 200, 2000, 20_000])
def test_polling_has_a_fixed_budget_at_any_size(size):
    pacing = Pacing(FleetSettings(), range(size))
    intervals, (seconds, reads) = (pacing.health_interval(), pacing.models_interval()), pacing.metrics_round()
    assert sum(size / interval for interval in intervals) + reads / seconds <= 500
    assert intervals[0] <= max(2.2, size / 180)
