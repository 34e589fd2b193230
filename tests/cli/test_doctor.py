"""Each diagnosis, from a pod that really has the fault."""

import asyncio
import json
import shlex
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from tests.support.certificates import Authority
from tests.support.chats import model_folder, smol_folder
from tests.support.engines import event_relay, front, worker
from tests.support.fleet import INSTANT, Worker, workers
from tests.support.processes import free_address, free_endpoint, warmpod
from warmpod.doctor.run import check_fleet
from warmpod.doctor.settings import DoctorSettings
from warmpod_indexer.client.asynchronous import AsyncClient
from warmpod_indexer.pods import PodSpec
from warmpod_indexer.server import serve as indexer
from warmpod_indexer.settings import IndexerSettings
from warmpod_indexer.tokens.settings import TokenizerChoice
from warmpod_proto.runtime.addresses import Address, Endpoint
from warmpod_router.server import serve as router_server
from warmpod_router.settings import RouterSettings
from warmpod_worker.settings import AdapterOption
from warmpod_worker.sidecar.server import serve as sidecar
from warmpod_worker.sidecar.settings import SidecarSettings

NO_REPORT = ("/kv_event_sources",)
# For an event that never comes. Where one is expected, the doctor goes on as soon as it is there.
BRIEFLY, PATIENTLY = 0.5, 20


def port(count=1):
    return Endpoint.parse(free_endpoint(count))


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:
        yield stack.enter_async_context


@pytest.fixture
def events():
    return port()


@pytest.fixture
def replay():
    return port()


async def doctor(*pods, wait=PATIENTLY, **options):
    return await check_fleet(DoctorSettings(pod=tuple(map(PodSpec.parse, pods)), wait=wait, **options))


def codes(report, severity="failure", pod=0):
    """The causes of each finding."""
    findings = (finding for finding in report.pods[pod].findings if finding.severity == severity)
    return [[str(cause.code) for cause in finding.causes] for finding in findings]


def fixes(report):
    return "\n".join(cause.fix for finding in report.pods[0].findings for cause in finding.causes)


def as_vllm(path, answer):
    if path == "/v1/models":
        answer["data"][0]["owned_by"] = "vllm"


async def test_a_sound_pod_has_no_findings(start, events, replay):
    url = await start(worker(events=events, replay=replay, adapter=(AdapterOption("a"),)))
    for pod in (f"{url},events={events},replay={replay}", url):
        report = await doctor(pod)
        assert report.ok
        assert report.pods[0].findings == []
        assert [(probe.predicted_tokens, probe.cached_tokens) for probe in report.pods[0].probes] == [(32, 32)]


async def test_a_sound_pod_that_connects(start, events, replay):
    url = await start(worker(events_to=(events,), replay=replay))
    assert (await doctor(f"{url},replay={replay}", events=events)).pods[0].findings == []


async def test_a_pod_that_is_down_does_not_hide_the_others(start, events):
    report = await doctor(f"http://{free_address()}", await start(worker(events=events)))
    assert (report.ok, codes(report), report.pods[1].ok) == (False, [["unreachable"]], True)


async def test_events_off(start, events):
    url = await start(worker())
    for report in (await doctor(url), await doctor(f"{url},events={events}"), await doctor(url, events=events)):
        assert codes(report) == [["events-off"]]
        assert "--events" in fixes(report)


async def test_the_fix_for_vllm_is_a_flag_to_paste(start, events):
    url = await start(front(await start(worker()), edit=as_vllm))
    flag, config = shlex.split(fixes(await doctor(url, events=events)))[-2:]
    assert flag == "--kv-events-config"
    wanted = {"enable_kv_cache_events": True, "endpoint": str(events), "topic": f"kv@{url[7:]}@demo"}
    assert json.loads(config).items() >= wanted.items()


async def test_both_sides_connect(start, events):
    url = await start(worker(events_to=(events,)))
    for pod in (f"{url},events={events}", url):
        report = await doctor(pod)
        assert codes(report) == [["bind-connect"]]
        assert "must bind" in fixes(report)


async def test_both_sides_bind(start, events):
    report = await doctor(await start(worker(events=port())), events=events, wait=BRIEFLY)
    assert codes(report) == [["bind-connect"]]
    assert f"--events-to {events}" in fixes(report)


async def test_dialling_the_wrong_port(start, events, replay):
    url = await start(worker(events=events, replay=replay))
    assert codes(report := await doctor(f"{url},events={port()}")) == [["wrong-port"]]
    assert f"--pod {url},events={events}" in fixes(report)
    assert codes(await doctor(f"{url},events={replay}", wait=BRIEFLY))[0][0] == "wrong-port"


async def test_the_ports_of_two_pods_are_swapped(start):
    ports = [port(), port()]
    urls = [await start(worker(events=own)) for own in ports]
    report = await doctor(f"{urls[0]},events={ports[1]}", f"{urls[1]},events={ports[0]}", wait=BRIEFLY)
    assert [codes(report, pod=pod)[0][0] for pod in (0, 1)] == ["wrong-port", "wrong-port"]


async def test_connecting_to_the_wrong_port(start, events):
    assert codes(await doctor(await start(worker(events_to=(port(),))), events=events, wait=BRIEFLY)) == [
        ["wrong-port"]
    ]


async def test_an_engine_that_tells_nothing_gets_every_cause_that_fits(start, events):
    url = await start(front(await start(worker()), hidden=NO_REPORT))
    fitting = [["events-off", "bind-connect", "wrong-port"]]
    assert codes(await doctor(f"{url},events={events}")) == fitting
    assert codes(await doctor(url, events=events, wait=BRIEFLY)) == fitting


@pytest.mark.parametrize("topic", ["", "kv@10.9.9.9:8000@demo", "kv@{pod}@other"])
async def test_a_wrong_topic(start, events, topic):
    listen = Address.parse(free_address())
    url = await start(worker(listen=listen, events_to=(events,), topic=topic.format(pod=listen)))
    assert codes(report := await doctor(url, events=events)) == [["wrong-topic"]]
    assert f"--topic kv@{listen}@demo" in fixes(report)


async def test_any_topic_will_do_when_dialled_and_an_ip_when_not(start, events):
    assert (await doctor(await start(worker(events=port(), topic="")))).ok
    assert (await doctor(await start(worker(events_to=(events,), topic="kv@127.0.0.1@demo")), events=events)).ok


async def test_prefix_caching_off(start, events):
    url = await start(worker(events=events, prefix_caching=False))
    assert codes(await doctor(url)) == [["prefix-caching-off"]]
    without_metrics = await start(front(url, hidden=("/metrics",)))
    assert codes(await doctor(without_metrics, wait=BRIEFLY)) == [["prefix-caching-off"]]


@pytest.mark.parametrize("hidden", [(), ("/render",), ("/render", "/tokenize")])
async def test_a_tokenizer_mismatch(start, events, hidden):
    url = await start(front(await start(worker(events=events)), hidden=hidden))
    report = await doctor(url, tokenizer=(TokenizerChoice("demo", str(smol_folder())),))
    assert codes(report) == [["tokenizer-mismatch"]]
    assert "--tokenizer demo=" in fixes(report)


async def test_a_template_mismatch(start, events, tmp_path):
    folder = model_folder(tmp_path, "{% for message in messages %}Arr, {{ message.content }}{% endfor %}")
    url = await start(worker(events=events, model=str(smol_folder()), tokenizer=str(folder), served_model_name=("m",)))
    report = await doctor(url, tokenizer=(TokenizerChoice("m", str(smol_folder())),))
    assert codes(report) == [["template-mismatch"]]
    assert "it has 'Arr, When" in report.pods[0].findings[-1].evidence
    assert (await doctor(url, tokenizer=(TokenizerChoice("m", str(folder)),))).ok


async def test_each_api_is_called_exact_or_not_with_the_flag_that_mends_it(start, events, replay, tmp_path):
    url = await start(worker(events=events, replay=replay))
    assert list((await doctor(url)).pods[0].apis.values()) == ["exact"] * 4
    (model_folder(tmp_path) / "config.json").write_text('{"model_type": "gpt_oss"}')
    listing = {"/v1/models": {"data": [{"id": "demo", "owned_by": "vllm"}]}}
    plain = await start(front(url, hidden=("/render", "/v1/responses"), answers=listing))
    report = await doctor(plain, tokenizer=(TokenizerChoice("demo", str(tmp_path)),))
    assert list(report.pods[0].apis.values())[1:] == ["estimated", "estimated", "not served"]
    assert "--enable-scale-out" in report.pods[0].findings[-1].causes[0].fix


async def test_a_tokenizer_that_cannot_be_had_is_a_warning(start, events, replay, tmp_path):
    url = await start(worker(events=events, replay=replay))
    report = await doctor(url, tokenizer=(TokenizerChoice("demo", str(tmp_path / "missing")),))
    assert (report.ok, codes(report, "warning")) == (True, [["no-tokenizer"]])


async def test_a_tokenizer_for_a_model_that_no_pod_serves_is_a_warning(start, events):
    url = await start(worker(events=events))
    report = await doctor(url, tokenizer=(TokenizerChoice("Demo", "/nope"), TokenizerChoice("demo", "engine")))
    (finding,) = report.findings
    assert (report.ok, finding.severity) == (True, "warning")
    assert "Demo=/nope" in finding.evidence and "Did you mean 'demo'?" in finding.causes[0].fix


async def two_ranks(start, events, replays):
    """Rank 1's replay socket may be None, as it is when its port was taken."""
    urls = [await start(worker(events=events.for_rank(rank), replay=replays[rank])) for rank in (0, 1)]
    metrics = "".join(f'vllm:num_requests_running{{engine="{rank}"}} 0\n' for rank in (0, 1))
    return await start(front(*urls, hidden=NO_REPORT, answers={"/metrics": metrics}))


async def test_each_rank_is_probed(start):
    events, replay = port(2), port(2)
    url = await two_ranks(start, events, [replay, replay.for_rank(1)])
    report = await doctor(f"{url},events={events},replay={replay},ranks=2")
    assert (report.pods[0].findings, [probe.rank for probe in report.pods[0].probes]) == ([], [0, 1])
    assert codes(report := await doctor(f"{url},events={events},replay={replay}")) == [["wrong-ranks"]]
    assert "ranks=2" in fixes(report)


async def test_rank_ports_collide(start):
    events = port(3)
    replay = events.for_rank(1)
    # Rank 0's replay socket has taken the port on which rank 1 would publish.
    urls = [await start(worker(events=events, replay=replay)), await start(worker())]
    url = await start(front(*urls, hidden=(*NO_REPORT, "/metrics")))
    report = await doctor(f"{url},events={events},replay={replay},ranks=2", wait=BRIEFLY)
    assert ["rank-ports-collide"] in codes(report)
    assert "at least 2 apart" in fixes(report)


async def test_no_replay_is_a_warning(start, events):
    url = await start(worker(events=events))
    for pod in (url, f"{url},events={events},replay={port()}"):
        report = await doctor(pod)
        assert (report.ok, codes(report, "warning")) == (True, [["no-replay"]])


async def test_no_cached_tokens_is_a_warning(start, events, replay):
    report = await doctor(await start(worker(events=events, replay=replay, prompt_tokens_details=False)))
    assert (report.ok, codes(report, "warning")) == (True, [["no-cached-tokens"]])


def as_vllm_0_10(event):
    return [event["type"], *map(event.get, ("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id"))]


def as_sglang_0_5_20(event):
    salts = [key for key in (event.get("extra_keys") or [None])[0] or () if key != event["lora_name"]]
    return event | {"lora_id": None, "lora_name": None, "extra_keys": None, "cache_salt": next(iter(salts), None)}


@pytest.mark.parametrize(("rewrite", "hidden"), [(as_vllm_0_10, "salts"), (as_sglang_0_5_20, "name adapters")])
async def test_an_old_engine_is_a_warning(start, events, replay, rewrite, hidden):
    url = await start(worker(events=(inner := port()), replay=replay, adapter=(AdapterOption("a"),)))
    await start(event_relay(inner, events, rewrite))
    report = await doctor(f"{url},events={events},replay={replay}", wait=3)
    assert (report.ok, codes(report, "warning")) == (True, [["old-engine"]])
    assert hidden in report.pods[0].findings[0].evidence


async def test_a_prediction_that_misses(start, events):
    def drop_a_block(path, answer):
        if details := answer.get("usage", {}).get("prompt_tokens_details") if isinstance(answer, dict) else None:
            details["cached_tokens"] = max(0, details["cached_tokens"] - 16)

    report = await doctor(await start(front(await start(worker(events=events)), edit=drop_a_block)))
    assert codes(report) == [["unannounced-rule", "wrong-ranks", "cache-churn"]]


async def test_a_refused_probe(start, events):
    url = await start(front(await start(worker(events=events)), hidden=("/v1/completions",)))
    assert codes(await doctor(url)) == [["probe-refused"]]


async def test_a_taken_port_with_nobody_to_ask_is_a_warning(start, events):
    await start(worker(events=events))
    url = await start(worker(events_to=(events,)))
    report = await doctor(url, events=events, admin=Address.parse(free_address()))
    assert report.ok
    assert [cause.code for finding in report.findings for cause in finding.causes] == ["events-unseen"]
    astray = await start(worker(events_to=(port(),)))
    assert codes(await doctor(astray, events=events, admin=Address.parse(free_address()))) == [["wrong-port"]]


async def test_a_guarded_router_gets_the_flag_that_is_missing(start, events, tmp_path):
    authority, token, admin = Authority(tmp_path), tmp_path / "token", Address.parse(free_address())
    token.write_text("t")
    cert, key = authority.issue("router")
    url = await start(worker(events_to=(events,)))
    guards = {"tls_cert_file": cert, "tls_key_file": key, "admin_token_file": token}
    listeners = {"listen": Address.parse(free_address()), "admin": admin, "events": events}
    await start(router_server(RouterSettings(pod=(PodSpec.parse(url),), **listeners, **guards)))
    given = {}
    for name, path in (("ca_file", authority.ca_file), ("admin_token_file", token)):
        (finding,) = (await doctor(url, events=events, admin=admin, **given)).findings
        assert f"--{name.replace('_', '-')}" in finding.causes[0].fix
        given[name] = path
    assert (await doctor(url, events=events, admin=admin, **given)).findings == []


async def test_an_event_port_that_is_bound_but_out_of_reach(start, events):
    # Only the pod's HTTP port is forwarded: its events are bound on another address.
    url = await start(worker(events=Endpoint(Address("127.0.0.2", events.address.port))))
    assert codes(await doctor(url)) == [["blocked"]]


@pytest.mark.parametrize(
    ("status", "evidence", "fix"),
    [(200, "found no pod", "--selector"), (401, "401", "Renew the token"), (403, "403", "list and watch")],
)
async def test_discovery_that_finds_no_pod(start, tmp_path, status, evidence, fix):
    listing = {"kind": "PodList", "apiVersion": "v1", "metadata": {"resourceVersion": "1"}, "items": []}
    body = listing if status == 200 else {"kind": "Status", "apiVersion": "v1", "code": status, "message": "No"}
    server = await start(front(answers={"/api/v1/namespaces/llm/pods": lambda: web.json_response(body, status=status)}))
    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    (path := tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    report = await doctor(selector="app=vllm", namespace="llm", kubeconfig=path)
    (finding,) = report.findings
    assert (report.ok, finding.causes[0].code) == (False, "no-pods")
    assert evidence in finding.evidence and fix in finding.causes[0].fix


async def test_a_pod_behind_a_sidecar_with_encryption(start, events, replay, tmp_path):
    (key := tmp_path / "key").write_text("a secret of sufficient length")
    inner = {"events": port(), "replay": port()}
    url = await start(worker(**inner))
    options = {"engine_events": inner["events"], "engine_replay": inner["replay"], "curve_key_file": key}
    await start(sidecar(SidecarSettings(engine=url, events=events, replay=replay, **options)))
    pod = f"{url},events={events},replay={replay}"
    assert (await doctor(pod, curve_key_file=key)).pods[0].findings == []
    assert "wrong-curve-key" in codes(await doctor(pod, wait=BRIEFLY))[0]


async def test_a_sidecar_whose_engine_publishes_nothing(start, events):
    url = await start(front(await start(worker()), hidden=NO_REPORT))
    await start(sidecar(SidecarSettings(engine=url, engine_events=port(), events=events)))
    (causes,) = codes(await doctor(f"{url},events={events}", wait=2))
    assert "events-off" in causes


@pytest.mark.parametrize("central", [False, True])
async def test_a_sidecar_that_dials_the_wrong_port(start, events, central):
    url = await start(worker(events=(inner := port())))
    outlet = {"events_to": (events,)} if central else {"events": events}
    await start(sidecar(SidecarSettings(engine=url, engine_events=port(), **outlet)))
    report = await doctor(url if central else f"{url},events={events}", events=events if central else None, wait=0.25)
    assert f"--engine-events {inner}" in fixes(report)


async def test_an_indexer_that_dials_the_pod_by_another_address(start, events):
    url, grpc = await start(worker(events=events)), Address.parse(free_address())
    other = PodSpec.parse(f"{url.replace('127.0.0.1', 'localhost')},events={events}")
    await start(indexer(IndexerSettings(pod=(other,), grpc=grpc, http=Address.parse(free_address()))))
    async with AsyncClient(str(grpc)) as client:
        while not any(pod.models for pod in await client.pods()):
            await asyncio.sleep(0.01)
    assert codes(report := await doctor(url, indexer=(grpc,))) == [["wrong-address"]]
    assert other.id in fixes(report) and url[7:] in fixes(report)


async def test_large_blocks_that_the_engine_does_not_report(start, events):
    url = await start(front(await start(worker(events=events, block_size=528)), hidden=("/metrics",)))
    report = await doctor(f"{url},events={events}", wait=4)
    assert (report.ok, report.pods[0].probes[0].predicted_tokens) == (True, 3 * 528)


async def test_beside_a_remote_indexer(start, events, replay):
    grpc = Address.parse(free_address())
    await start(indexer(IndexerSettings(events=events, grpc=grpc, http=Address.parse(free_address()))))
    url = await start(worker(events_to=(events,), replay=replay))
    assert (await doctor(f"{url},replay={replay}", indexer=(grpc,))).pods[0].findings == []
    url = await start(worker(events_to=(events,), topic=""))
    assert codes(await doctor(url, indexer=(grpc,), wait=BRIEFLY)) == [["wrong-topic"]]
    assert f"unless the router gets --events {events}" in fixes(await doctor(url, wait=BRIEFLY))


def as_sglang(path, answer):
    if path == "/v1/models":
        answer["data"][0]["owned_by"] = "sglang"


async def test_sglang_s_own_report_and_flags(start, events):
    source = {"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": events.address.port, "block_size": 16}
    url = await start(worker(events=events, prompt_tokens_details=False))
    url = await start(front(url, hidden=NO_REPORT, answers={"/server_info": {"kv_events": source}}, edit=as_sglang))
    assert (report := await doctor(url)).ok
    assert "--enable-cache-report" in fixes(report)
    assert codes(await doctor(f"{url},events={port()}")) == [["wrong-port"]]


async def sglang_front(start, events, url, edit_request=None, **info):
    source = {"endpoint_host": "*", "endpoint_port_base": events.address.port, "block_size": 16}
    answers = {"/server_info": {"kv_events": source, "version": "1.0.1", **info}}
    answers["/metrics"] = "sglang:num_running_reqs 0\n"
    return await start(front(url, answers=answers, edit=as_sglang, edit_request=edit_request))


async def test_sglang_s_adapter_is_probed_by_the_name_that_selects_it(start, events):
    def select_as_sglang(_, body):
        body["model"] = body["model"].partition(":")[2] or "demo"

    url = await start(worker(events=events, adapter=(AdapterOption("a"),)))
    report = await doctor(await sglang_front(start, events, url, select_as_sglang), wait=3)
    assert (report.pods[0].engine, report.pods[0].engine_version) == ("sglang", "1.0.1")
    assert ["old-engine"] not in codes(report, "warning")


async def test_no_probe_is_longer_than_sglang_takes(start, events):
    lengths = []
    url = await sglang_front(
        start,
        events,
        await start(worker()),
        lambda _, body: lengths.append(len(body.get("prompt", ""))),
        max_req_input_len=994,
    )
    await start(worker(events=events))  # It takes the subscription and never sends, so the longest probe is tried.
    await doctor(url, wait=BRIEFLY)
    assert max(lengths) == 993


async def test_a_hybrid_model_on_sglang_is_explained(start, events):
    url = await sglang_front(start, events, await start(worker(events=events)), uses_mamba_radix_cache=True)
    report = await doctor(url)
    assert report.ok and ["hybrid-model"] in codes(report, "warning")
    assert any("Mamba state" in finding.evidence for finding in report.pods[0].findings)


def drop_salt(_, body):
    body.pop("cache_salt", None)


async def test_isolation_is_proved_by_a_probe(start, events):
    url = await start(worker(events=events))
    report = await doctor(url, salt_by_key=True)
    assert report.ok and list(report.pods[0].salts.values()) == ["honoured"] * 4
    report = await doctor(await start(front(url, edit_request=drop_salt)))
    assert (set(report.pods[0].salts.values()), codes(report)) == ({"ignored"}, [["salt-ignored"]])


async def test_llama_cpp_passes_without_events_and_gets_its_own_flags(start):
    def as_llama_cpp(path, answer):
        if path == "/v1/models":
            answer["data"][0]["owned_by"] = "llamacpp"
        elif "usage" in answer:
            answer["timings"] = {"cache_n": answer["usage"].pop("prompt_tokens_details")["cached_tokens"]}

    answers = {"/props": {"total_slots": 1, "build_info": "b9222"}, "/slots": [{"is_processing": False}]}
    hidden = ("/metrics", "/tokenize", "/render")
    url = await start(worker(block_size=1))
    url = await start(front(url, answers=answers, hidden=hidden, edit=as_llama_cpp, edit_request=drop_salt))
    report = await doctor(url)
    assert report.ok and codes(report, "warning")[:2] == [["salt-ignored"], ["no-load"]]
    assert [(probe.predicted_tokens, probe.cached_tokens) for probe in report.pods[0].probes] == [(33, 33)]
    assert "--metrics" in fixes(report) and "--kv-events-config" not in fixes(report)
    assert codes(await doctor(url, salt_by_key=True)) == [["salt-ignored"]]


async def test_a_pod_whose_ranks_start_later_connects_to_a_later_port(start):
    events = port(2)
    metrics = 'vllm:num_requests_running{engine="1"} 0\n'
    url = await start(worker(events_to=(events.for_rank(1),), topic="kv@127.0.0.1@demo"))
    url = await start(front(url, hidden=NO_REPORT, answers={"/metrics": metrics}))
    assert (await doctor(url, events=events, ranks=2)).ok
    assert codes(report := await doctor(url, events=events)) == [["wrong-ranks"]] and "--ranks 2" in fixes(report)


def run(*arguments):
    with warmpod("doctor", *arguments) as process:
        return process.wait(), process.output()


def test_beside_a_running_router_with_its_config_file(tmp_path):
    events, admin, config = free_endpoint(), free_address(), tmp_path / "router.yaml"
    with (
        workers(1, *INSTANT, events_to=events) as (good,),
        Worker(*INSTANT, "--topic", "kv@10.9.9.9:1@demo", events_to=events) as bad,
    ):
        bad.wait()
        config.write_text(
            f"listen: {free_address()}\nadmin: {admin}\nevents: {events}\npolicy: fastest\n"
            f"pod:\n- {good.pod}\n- {bad.pod}\n"
        )
        with warmpod("router", "--config", config) as router:
            router.wait_for(f"http://{admin}/readyz")
            status, output = run("--config", config, "--json")
            first, second = json.loads(output)["pods"]
            assert status == 1
            assert (first["findings"], first["probes"][0]["predicted_tokens"]) == ([], 32)
            assert [cause["code"] for cause in second["findings"][0]["causes"]] == ["wrong-topic"]

            status, output = run("--config", config, "--pod", good.url)
            assert status == 0
            assert f"ok   {good.id}  demo  predicted 32, cached 32" in output
            assert output.endswith("1 pod, 0 failures, 1 warning\n")


def test_a_router_that_gets_a_pods_events_only_by_replay_does_not_hide_the_wrong_port():
    events, admin = free_endpoint(), free_address()
    with workers(1, *INSTANT, events_to=free_endpoint()) as (astray,):
        shared = ("--admin", admin, "--events", events, "--pod", astray.pod)
        with warmpod("router", "--listen", free_address(), *shared) as router:
            router.wait_for(f"http://{admin}/readyz")
            status, output = run(*shared, "--json")
    (pod,) = json.loads(output)["pods"]
    assert status == 1
    assert [cause["code"] for cause in pod["findings"][0]["causes"]] == ["wrong-port"]


def test_it_needs_pods():
    status, output = run()
    assert (status, output.count("\n")) == (2, 1)
    assert "--pod" in output
