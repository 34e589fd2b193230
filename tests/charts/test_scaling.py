"""The chart's `scaling` values, and pod-deletion-cost with a real API server and its ReplicaSet controller."""

import asyncio
import random
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import pytest
import yaml

from tests.charts.chart import CHART, render
from tests.support.fleet import INSTANT, workers
from tests.support.kubernetes import Cluster, Refused, run_tool
from tests.support.processes import free_address, wait_until
from warmpod.cli import load_settings
from warmpod.commands import COMMANDS
from warmpod_indexer.discovery.pod_objects import DELETION_COST
from warmpod_router.scheduling.scaling import deletion_cost
from warmpod_router.server import serve

KEDA = "scaling.keda.enabled=true", "scaling.keda.prometheusUrl=http://p:9090", "monitoring.serviceMonitor.enabled=true"
OWN_PODS = "serving.enabled=true", "serving.model=m"
DEPLOYMENTS = "apps/v1/deployments"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), controllers=True) as started:
        yield started


def router_options(objects):
    return yaml.safe_load(objects["ConfigMap", "warmpod-router"]["data"]["config.yaml"])


def test_the_right_to_patch_pods_comes_only_with_deletion_costs():
    def verbs(objects):
        return objects["Role", "warmpod.llm"]["rules"][0]["verbs"]

    plain = render()
    scaled = render("scaling.podDeletionCost=true", "scaling.warm=true", "scaling.waitForPodsSeconds=90")
    assert (verbs(plain), verbs(scaled)) == (["list", "watch"], ["list", "watch", "patch"])
    added = {key: value for key, value in router_options(scaled).items() if key not in router_options(plain)}
    assert added == {"pod-deletion-cost": True, "warm": True, "wait-for-pods": 90}


def test_keda_takes_over_the_number_of_serving_pods(cluster):
    objects = render(*KEDA, *OWN_PODS, "scaling.keda.minReplicas=0", "scaling.waitForPodsSeconds=600")
    scaled = objects["ScaledObject", "warmpod-serving"]
    assert "replicas" not in objects["Deployment", scaled["spec"]["scaleTargetRef"]["name"]]["spec"]
    assert scaled["spec"]["minReplicaCount"] == 0
    query = 'max(warmpod_router_pods_wanted{job="warmpod", namespace="llm", role="both"})'
    assert scaled["spec"]["triggers"][0]["metadata"]["query"] == query

    own = "scaling.keda.targets[0].name=big,scaling.keda.targets[0].role=prefill,scaling.keda.targets[0].model=a/b"
    options = "scaling.keda.authenticationRef.name=login", "scaling.keda.triggerMetadata.authModes=bearer"
    other = render(*KEDA, own, *options)["ScaledObject", "big"]
    assert 'model="a/b", namespace="llm", role="prefill"' in other["spec"]["triggers"][0]["metadata"]["query"]

    assert "authenticationRef" not in scaled["spec"]["triggers"][0]
    assert other["spec"]["triggers"][0]["authenticationRef"] == {"name": "login", "kind": "TriggerAuthentication"}

    namespace, crds = cluster.new_namespace(), Path(__file__).parent / "crds.yaml"
    namespace.run("kubectl", "apply", "--filename", crds)
    namespace.run("kubectl", "wait", "--for=condition=Established", "crd/scaledobjects.keda.sh")
    path = namespace.path("keda.sh/v1alpha1/scaledobjects") + "?fieldValidation=Strict&dryRun=All"
    for each in (scaled, other):
        each["metadata"]["namespace"] = namespace.name
        cluster.call("POST", path, each)
    other["spec"]["minReplicas"] = 1
    with pytest.raises(Refused, match="unknown field"):
        cluster.call("POST", path, other)


def test_each_role_is_scaled_by_its_own_series():
    objects = render(*KEDA, *OWN_PODS, "serving.prefill.enabled=true", "scaling.keda.threshold=0.8")
    for name, role in (("warmpod-serving", "decode"), ("warmpod-prefill", "prefill")):
        trigger = objects["ScaledObject", name]["spec"]["triggers"][0]["metadata"]
        assert (f'role="{role}"' in trigger["query"], trigger["threshold"]) == (True, "0.8")
        assert "replicas" not in objects["Deployment", name]["spec"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ((KEDA[0], *OWN_PODS), "needs scaling.keda.prometheusUrl"),
        ((*KEDA[:2], *OWN_PODS), "set monitoring.serviceMonitor.enabled"),
        (KEDA, "needs serving.enabled, or scaling.keda.targets"),
        ((*KEDA, *OWN_PODS, "scaling.keda.minReplicas=9"), "minReplicas is above maxReplicas"),
    ],
)
def test_values_that_cannot_work_are_refused(settings, cause):
    assert cause in run_tool("helm", "template", CHART, *(f"--set={each}" for each in settings), check=False).stderr


def deploy(namespace, fleet):
    """A Deployment whose pods stand for these workers. Gives their names, in the same order."""
    security = {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container = {
        "name": "a",
        "image": "x",
        "securityContext": security | {"seccompProfile": {"type": "RuntimeDefault"}},
    }
    template = {"metadata": {"labels": {"app": "engine"}}, "spec": {"nodeName": "elsewhere", "containers": [container]}}
    spec = {"replicas": len(fleet), "selector": {"matchLabels": {"app": "engine"}}, "template": template}
    namespace.create(DEPLOYMENTS, {"metadata": {"name": "engine"}, "spec": spec})
    wait_until(lambda: len(namespace.list("pods")) == len(fleet), "the pods")
    names = [pod["metadata"]["name"] for pod in namespace.list("pods")]
    for name, worker in zip(names, fleet, strict=True):
        ports = {"warmpod/port": worker.id, "warmpod/events-port": worker.events, "warmpod/replay-port": worker.replay}
        annotations = {key: address.rpartition(":")[2] for key, address in ports.items()}
        namespace.patch("pods", name, {"metadata": {"annotations": annotations}})
        namespace.set_status(name, "127.0.0.1", ready=True)
    return names


def account_of_the_chart(namespace, folder):
    rendered = namespace.run(
        "helm", "template", "warmpod", CHART, "--set=scaling.podDeletionCost=true", "--show-only=templates/rbac.yaml"
    )
    namespace.run("kubectl", "apply", "--filename=-", stdin=rendered.stdout)
    user = {"token": namespace.token("warmpod")}
    return namespace.cluster.write_kubeconfig(folder / "router.json", user, namespace=namespace.name)


@pytest.mark.timeout(300)
async def test_the_replica_set_removes_the_coldest_pod(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(deletion_cost, "INTERVAL_SECONDS", 0.2)
    namespace, listen = cluster.new_namespace(), free_address()

    def living():
        pods = [pod["metadata"] for pod in namespace.list("pods") if "deletionTimestamp" not in pod["metadata"]]
        return {pod["name"]: int(pod["annotations"].get(DELETION_COST, 0)) for pod in pods}

    with ExitStack() as stack:
        fleet = stack.enter_context(workers(3, "--max-model-len", 60_000, "--cache-tokens", 200_000, *INSTANT[:4]))
        names = deploy(namespace, fleet)
        options = {"selector": "app=engine", "kubeconfig": account_of_the_chart(namespace, tmp_path), "listen": listen}
        options |= {"admin": free_address(), "pod_deletion_cost": "true"}
        settings, _ = load_settings(
            COMMANDS["router"], {}, {f"WARMPOD_{k.upper()}": str(v) for k, v in options.items()}
        )
        async with serve(settings) as router, aiohttp.ClientSession(raise_for_status=True) as session:
            await router.fleet.settled()
            # Each conversation starts on its own worker, and the router follows it there.
            histories = [list(random.randbytes(length)) for length in (30_000, 1000, 15_000)]
            for worker, history in zip(fleet, histories, strict=True):
                await asyncio.to_thread(worker.complete, history)
            async with asyncio.timeout(60):
                while not (costs := await asyncio.to_thread(living))[names[0]] > costs[names[2]] > costs[names[1]]:
                    await asyncio.sleep(1)
                    for history in histories:
                        history += random.randbytes(130)
                        await session.post(f"http://{listen}/v1/completions", json={"prompt": history, "max_tokens": 1})
    for replicas, left in ((2, {names[0], names[2]}), (1, {names[0]})):
        namespace.patch(DEPLOYMENTS, "engine", {"spec": {"replicas": replicas}})
        wait_until(lambda count=replicas: len(living()) == count, "a pod to go")
        assert set(living()) == left
