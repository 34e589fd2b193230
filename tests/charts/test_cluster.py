"""The chart on a real API server with real controllers, in namespaces that enforce the restricted Pod Security level.

`Kubelet` runs the containers' own commands and config, under the chart's ServiceAccount.
"""

import itertools
import os
import re
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.charts.chart import EXAMPLES, alert_rules, dashboard_queries
from tests.charts.kubelet import Kubelet
from tests.charts.release import CHAT_KEY, Release
from tests.support.fleet import INSTANT, Worker
from tests.support.kubernetes import ROOT, Cluster, Refused, run_tool, tool
from tests.support.processes import wait_until

pytestmark = pytest.mark.timeout(900)

HERE = Path(__file__).parent
SIDECAR = ROOT / "examples/sidecar"
DEPLOYMENTS = "apps/v1/deployments"
OURS = "app.kubernetes.io/name=warmpod"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), controllers=True) as started:
        kubectl = started.new_namespace().run
        kubectl("kubectl", "apply", "--filename", HERE / "crds.yaml")
        kubectl("kubectl", "wait", "--for=condition=Established", "--filename", HERE / "crds.yaml")
        yield started


@pytest.fixture
def release(cluster, tmp_path):
    return Release(cluster.new_namespace(), tmp_path)


def new_prompt():
    return uuid.uuid4().hex * 32


def ids(pods):
    return [f"{pod.ip}:8000" for pod in pods]


def assert_routes_by_prefix(release, first_router, second_router):
    """Returns the pod that was chosen."""
    prompt = new_prompt()
    pod, _, cached = release.complete(first_router, prompt)
    wait_until(lambda: release.held(second_router, prompt).get(pod, 0) > 1000, "the prompt's events")
    assert (cached, release.complete(second_router, prompt + "And then?")) == (0, (pod, 1024, 1024))
    return pod


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_installs_upgrades_and_uninstalls(release, example):
    def admitted(marked):
        """Pod Security refuses a pod, and lets its Deployment be."""
        pods = [pod["metadata"] for pod in namespace.list("pods", f"{OURS},upgraded" if marked else OURS)]
        return {pod["labels"]["app.kubernetes.io/component"] for pod in pods}

    namespace = release.namespace
    assert "would violate" not in release.install(example).stderr
    components = {each["metadata"]["name"].removeprefix("warmpod-") for each in namespace.list(DEPLOYMENTS)}
    wait_until(lambda: admitted(marked=False) == components, f"pods of {components}")
    release.upgrade("router.podLabels.upgraded=true")
    wait_until(lambda: admitted(marked=True) == {"router"}, "a router of the new revision")
    release.helm("uninstall")
    wait_until(lambda: not any(namespace.list(kind, OURS) for kind in ("pods", "services", "configmaps")), "clean-up")


def test_a_release_may_switch_to_the_central_mode_and_back(release):
    release.install()
    for mode, replicas, strategy in (("central", 1, "Recreate"), ("dial", 2, "RollingUpdate")):
        release.upgrade(f"events.mode={mode}", f"indexer.replicas={replicas}")
        assert release.namespace.get(DEPLOYMENTS, "warmpod-indexer")["spec"]["strategy"]["type"] == strategy


def test_the_account_may_list_pods_in_their_namespace_and_no_more(cluster, release):
    def allowed(path):
        try:
            return bool(cluster.call("GET", path, token=token))
        except Refused as refusal:
            assert refusal.status == 403
            return False

    own, watched = release.namespace, cluster.new_namespace()
    release.install(settings=[f"pods.namespace={watched.name}"])
    token = own.token("warmpod")
    wait_until(lambda: allowed(watched.path("pods")), "the Role")
    assert not any(map(allowed, [own.path("pods"), watched.path("secrets"), watched.path("pods", "a"), "/api/v1/pods"]))


@pytest.fixture(scope="class")
def fleet(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    release = Release(cluster.new_namespace(), folder)
    release.scheme = "https"
    settings = [
        "router.autoscaling.enabled=false,router.config.salt-by-key=false,router.config.indexer-timeout=30",
        "pods.selector.matchLabels.app=llm",
        "secrets.curveKey.name=warmpod,secrets.curveKey.key=curve",
        "secrets.engineApiKey.name=warmpod,secrets.engineApiKey.key=engine",
        "tenants.chat.keys.name=chat,tenants.chat.isolateCache=true,secrets.saltSecret.name=chat",
    ]
    with Kubelet(release.namespace, folder) as kubelet:
        release.install("production", "demo", settings=settings, wait=True)
        release.wait_until_exact(kubelet.ready("indexer") + kubelet.ready("router"), ids(kubelet.ready("serving")))
        yield release, kubelet


class TestTwoOfEachWithEverySafeguard:
    def test_what_one_router_sent_the_other_finds(self, fleet):
        release, kubelet = fleet
        assert [len(kubelet.ready(name)) for name in ("router", "indexer", "serving", "valkey")] == [2, 2, 2, 1]
        for routers in itertools.permutations(kubelet.ready("router")):
            assert_routes_by_prefix(release, *routers)

    def test_routers_reach_both_indexers_and_each_other(self, fleet):
        release, kubelet = fleet
        for router, line in itertools.product(kubelet.ready("router"), ("remote_replicas 2.0", "router_peers 1.0")):
            wait_until(lambda of=router, line=line: f"warmpod_{line}\n" in release.admin(of, "/metrics"), line)

    def test_helm_test_passes(self, fleet):
        release, kubelet = fleet
        done = release.helm("test", check=False)
        assert "Pods by state: 2 exact" in kubelet.named("warmpod-test").last_output
        assert done.returncode == 0

    def test_the_notes_doctor_command_works(self, fleet):
        release, kubelet = fleet
        notes = release.namespace.run("helm", "get", "notes", "warmpod").stdout
        status, output = kubelet.ready("router")[0].exec(*re.search(r" -- (warmpod doctor.*)", notes)[1].split())
        assert status == 0, output
        assert all(pod in output for pod in ids(kubelet.ready("serving")))

    def test_a_tenant_has_a_cache_of_its_own_through_either_router(self, fleet):
        release, kubelet = fleet
        prompt, (first, second) = new_prompt(), kubelet.ready("router")
        release.complete(first, prompt, key=CHAT_KEY)
        wait_until(lambda: min(release.complete(second, prompt, key=CHAT_KEY)[1:]) > 0, "a hit")
        assert release.complete(second, prompt)[1:] == (0, 0)
        assert 'warmpod_router_tenant_requests_total{model="demo",tenant="chat"}' in release.admin(second, "/metrics")

    def test_alerts_and_dashboard_use_only_what_is_exported(self, fleet):
        release, kubelet = fleet
        assert_routes_by_prefix(release, *kubelet.ready("router"))
        exported = {"up": [{}]}
        for server in kubelet.ready("router") + kubelet.ready("indexer"):
            page = release.admin(server, "/metrics")
            run_tool("promtool", "check", "metrics", stdin=page)
            for family in text_string_to_metric_families(page):
                suffix = {"counter": "_total", "histogram": "_bucket"}.get(family.type, "")
                exported.setdefault(family.name + suffix, [])
                for sample in family.samples:
                    exported.setdefault(sample.name, []).append(sample.labels)
        for query in [*dashboard_queries(), *(rule["expr"] for rule in alert_rules())]:
            grouped_by = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))) - {"namespace", "job"}
            for name, matchers in re.findall(r"(\w+)\{(.*?)\}", query) or [(query, "")]:
                assert name in exported, query
                assert all(grouped_by <= labels.keys() for labels in exported[name]), query
                for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                    # Prometheus adds the first two, and a status or code is exported from its first use.
                    if label not in ("namespace", "job", "status", "code"):
                        assert set(values.split("|")) <= {labels[label] for labels in exported[name]}, query

    def test_a_deleted_pod_is_purged_and_its_successor_joins(self, fleet):
        release, kubelet = fleet
        prompt, before = new_prompt(), kubelet.ready("serving")
        holder, _, _ = release.complete(kubelet.ready("router")[0], prompt)
        for indexer in kubelet.ready("indexer"):
            wait_until(lambda of=indexer: holder in release.held(of, prompt), "the prompt's events")
        release.namespace.delete("pods", before[ids(before).index(holder)].name)
        wait_until(lambda: len(set(ids(kubelet.ready("serving"))) - {holder}) == 2, "a new pod")
        release.wait_until_exact(kubelet.ready("indexer"), ids(kubelet.ready("serving")))
        assert [release.held(indexer, prompt) for indexer in kubelet.ready("indexer")] == [{}, {}]
        assert release.complete(kubelet.ready("router")[0], prompt)[0] != holder

    def test_an_upgrade_fails_no_request_and_new_indexers_know_the_old_blocks(self, fleet):
        release, kubelet = fleet
        prompt, old = new_prompt(), {*kubelet.ready("router"), *kubelet.ready("indexer")}
        holder, _, _ = release.complete(kubelet.ready("router")[0], prompt)
        with ThreadPoolExecutor() as pool:
            upgrade = pool.submit(release.upgrade, "config.log-level=debug", wait=True)
            while not upgrade.done() or any(pod.is_alive() for pod in old):
                for router in kubelet.ready("router"):
                    release.complete(router, "Hello")
                kubelet.stopping.wait(0.5)
            upgrade.result()
        for indexer in kubelet.ready("indexer"):
            assert release.held(indexer, prompt + "!") == {holder: 1024}


def test_with_a_selector_alone_a_new_pod_gets_traffic_and_a_deleted_one_is_purged(release, tmp_path):
    def add(name, worker):
        """Only the HTTP port is given. The engine itself says where its events are."""
        namespace.add_pod(name, "127.0.0.1", {"app": "vllm"}, {"warmpod/port": worker.wait().id.partition(":")[2]})

    namespace = release.namespace
    settings = ["pods.selector.matchLabels.app=vllm", "router.replicas=1", "indexer.enabled=false"]
    with Kubelet(namespace, tmp_path) as kubelet, Worker(*INSTANT) as first, Worker(*INSTANT) as second:
        release.install(settings=settings, wait=True)
        (router,) = kubelet.ready("router")
        add("first", first)
        release.wait_until_exact([router], [first.id])
        assert assert_routes_by_prefix(release, router, router) == first.id

        add("second", second)
        release.wait_until_exact([router], [first.id, second.id])
        wait_until(lambda: assert_routes_by_prefix(release, router, router) == second.id, "traffic for the new pod")

        namespace.delete("pods", "first")
        release.wait_until_exact([router], [second.id])
        assert assert_routes_by_prefix(release, router, router) == second.id
        assert first.id not in release.admin(router, "/metrics")


@pytest.mark.parametrize("sidecar", ["false", "true"])
def test_in_the_central_mode_pods_connect_to_the_indexer(release, tmp_path, sidecar):
    settings = [
        "serving.enabled=true,serving.model=org/llm,tokenizers.models.org/llm=demo,serving.replicas=1",
        f"serving.sidecar.enabled={sidecar},router.replicas=0",
    ]
    with Kubelet(release.namespace, tmp_path) as kubelet:
        release.install("llm-d", settings=settings, wait=True)
        (indexer,), (pod,), prompt = kubelet.ready("indexer"), ids(kubelet.ready("serving")), new_prompt()
        wait_until(lambda: release.pods(indexer).get(pod, {}).get("models"), "the pod's models")
        release.ask_directly(pod, prompt, "org/llm")
        wait_until(lambda: release.held(indexer, prompt + "!", "org/llm") == {pod: 1024}, "the prompt's events")
        release.wait_until_exact([indexer], [pod])


def test_a_topic_with_only_an_ip_is_matched_to_its_pod(release, tmp_path):
    with Kubelet(release.namespace, tmp_path) as kubelet:
        release.install("llm-d", settings=["router.replicas=0"], wait=True)
        (indexer,) = kubelet.ready("indexer")
        with Worker(*INSTANT, "--topic=kv@127.0.0.1@demo", events_to=f"tcp://{indexer.ip}:5557") as worker:
            port = {"warmpod/port": worker.wait().id.partition(":")[2]}
            release.namespace.add_pod("decode", "127.0.0.1", {"llm-d.ai/inference-serving": "true"}, port)

            def heard():
                worker.complete(prompt := new_prompt())
                return wait_until(lambda: release.held(indexer, prompt + "!"), "the prompt's events")

            wait_until(lambda: worker.id in release.pods(indexer), "discovery")
            assert heard() == {worker.id: 1024}
            assert list(release.pods(indexer)) == [worker.id]


def add_sidecar(namespace, tag=1):
    cluster, script = namespace.cluster, [SIDECAR / "add.sh", "chat", f"registry.example:5000/warmpod:{tag}"]
    flags = [f"--namespace={namespace.name}", f"--kubeconfig={cluster.kubeconfig}"]
    variables = {"PATH": f"{tool('kubectl').parent}:{os.defpath}", "HOME": cluster.folder}
    return subprocess.run([*script, *flags], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    "engine", [{"command": ["/bin/sh", "-c"], "args": ["vllm serve demo"]}, {"args": None}], ids=["shell", "no args"]
)
def test_the_patch_refuses_an_engine_that_would_not_get_its_flags(release, engine):
    deployment = yaml.safe_load((HERE / "vllm.yaml").read_text())
    deployment["spec"]["template"]["spec"]["containers"][0] |= engine
    release.namespace.create(DEPLOYMENTS, deployment)
    assert "does not pass vLLM's flags in args" in add_sidecar(release.namespace).stderr
    assert release.namespace.get(DEPLOYMENTS, "chat")["metadata"]["generation"] == 1


def test_the_patch_refuses_an_engine_with_events_of_its_own(release):
    deployment = yaml.safe_load((HERE / "vllm.yaml").read_text())
    deployment["spec"]["template"]["spec"]["containers"][0]["args"].append("--kv-events-config={}")
    release.namespace.create(DEPLOYMENTS, deployment)
    assert "already has --kv-events-config" in add_sidecar(release.namespace).stderr


def test_the_patch_gives_no_shutdown_timeout_to_a_vllm_that_lacks_it(release):
    deployment = yaml.safe_load((HERE / "vllm.yaml").read_text())
    deployment["spec"]["template"]["spec"]["containers"][0]["image"] += ":v0.17.1"
    release.namespace.create(DEPLOYMENTS, deployment)
    assert "will abort its requests" in add_sidecar(release.namespace).stderr
    args = str(release.namespace.get(DEPLOYMENTS, "chat")["spec"]["template"]["spec"]["containers"][0]["args"])
    assert ("--kv-events-config" in args, "--shutdown-timeout" in args) == (True, False)


def test_the_patch_adds_the_sidecar_to_a_running_deployment(release, tmp_path):
    release.namespace.run("kubectl", "apply", "--filename", HERE / "vllm.yaml")
    assert add_sidecar(release.namespace).returncode == 0
    before = release.namespace.get(DEPLOYMENTS, "chat")["spec"]["template"]
    assert add_sidecar(release.namespace, tag=2).returncode == 0
    template = release.namespace.get(DEPLOYMENTS, "chat")["spec"]["template"]
    assert str(template) == str(before).replace("warmpod:1", "warmpod:2") != str(before)
    assert {each["name"] for each in template["spec"]["initContainers"]} == {"fetch-model", "warmpod-sidecar"}
    assert template["metadata"]["annotations"]["team"] == "search"
    assert "--shutdown-timeout=120" in template["spec"]["containers"][0]["args"]
    assert template["spec"]["terminationGracePeriodSeconds"] == 150

    def has_rolled_out():
        pods = release.namespace.list("pods")
        return len(pods) == 1 and "warmpod:2" in str(pods[0]["spec"]) and kubelet.ready("true", "warmpod/serving")

    with Kubelet(release.namespace, tmp_path) as kubelet:
        (pod,), prompt = ids(wait_until(has_rolled_out, "the last revision's pod")), new_prompt()
        release.ask_directly(pod, prompt)
        release.install(settings=["router.replicas=1", "indexer.enabled=false"], wait=True)
        release.wait_until_exact(kubelet.ready("router"), [pod])
        assert release.complete(kubelet.ready("router")[0], prompt + "!") == (pod, 1024, 1024)


def test_the_patch_is_also_a_kustomize_component(tmp_path):
    shutil.copytree(SIDECAR, tmp_path / "sidecar")
    shutil.copy(HERE / "vllm.yaml", tmp_path)
    images = [{"name": "warmpod", "newName": "registry.example/warmpod"}]
    kustomization = {"resources": ["vllm.yaml"], "components": ["sidecar"], "images": images}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    spec = yaml.safe_load(run_tool("kubectl", "kustomize", tmp_path).stdout)["spec"]["template"]["spec"]
    assert {each["image"].partition(":")[0] for each in spec["initContainers"]} == {
        "registry.example/warmpod",
        "busybox",
    }
    assert spec["containers"][0]["args"][2].startswith("--kv-events-config=")
