"""The pod watch, against a real API server."""

import asyncio
import contextlib
import json
import logging
import shutil

import pytest
import yaml

from tests.support.kubernetes import Cluster, Refused
from warmpod_indexer.discovery import discover, kubernetes
from warmpod_indexer.discovery.settings import DiscoverySettings
from warmpod_proto.runtime.errors import UsageError

VLLM = {"app": "vllm"}
RBAC = "rbac.authorization.k8s.io/v1"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def namespace(cluster):
    return cluster.new_namespace()


@pytest.fixture(autouse=True)
def fresh_log(monkeypatch, caplog):
    monkeypatch.setattr(kubernetes, "log", kubernetes.ThrottledLog(kubernetes.__name__))
    caplog.set_level(logging.DEBUG, kubernetes.__name__)


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():
            await asyncio.sleep(0.02)


class Watcher:
    def __init__(self, **settings):
        self._settings = DiscoverySettings(**{"selector": "app=vllm"} | settings)
        self.reports = []

    async def __aenter__(self):
        self._task = asyncio.create_task(discover(self._settings, lambda _, specs: self.reports.append(specs)))
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task

    async def sees(self, *ids):
        await until(lambda: self.reports and {spec.id for spec in self.reports[-1]} == set(ids))
        return self.reports[-1]


def watch(namespace, **settings):
    return Watcher(**{"kubeconfig": namespace.cluster.kubeconfig, "namespace": namespace.name} | settings)


class Link:
    """A TCP relay to the API server, which can be cut, or made to swallow what its open connections carry."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._open = set()
        self._silent = set()
        self.up = True

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        self.up = False
        for writer in self._open:
            writer.transport.abort()

    def fall_silent(self):
        self._silent = set(self._open)

    async def _relay(self, reader, writer):
        if not self.up:
            return writer.close()
        answers, requests = await asyncio.open_connection("127.0.0.1", self._cluster.port)
        self._open |= {writer, requests}
        return await asyncio.gather(self._copy(reader, requests), self._copy(answers, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                if writer not in self._silent:
                    writer.write(data)


def allow_watching(namespace):
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    namespace.create(f"{RBAC}/roles", {"metadata": {"name": "watch"}, "rules": [rule]})
    binding = {
        "metadata": {"name": "watch"},
        "roleRef": {"kind": "Role", "name": "watch"},
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": namespace.name}],
    }
    namespace.create(f"{RBAC}/rolebindings", binding)


def account_config(namespace, folder, port=None):
    user = {"token": namespace.token("default")}
    return namespace.cluster.write_kubeconfig(folder / "config", user, namespace=namespace.name, port=port)


async def test_a_pod_counts_from_ready_until_its_deletion_begins(namespace):
    namespace.add_pod("a", "127.0.1.1", VLLM, ready=False)
    async with watch(namespace) as watcher:
        await watcher.sees()
        for ready in (True, False, True):
            namespace.set_status("a", "127.0.1.1", ready=ready)
            await watcher.sees(*["127.0.1.1:8000"] * ready)
        namespace.delete("pods", "a", grace=600)
        await watcher.sees()
    assert namespace.get("pods", "a")["status"]["conditions"][0]["status"] == "True"


async def test_only_matching_pods_of_the_namespace_count(cluster, namespace):
    cluster.new_namespace().add_pod("elsewhere", "127.0.1.1", VLLM)
    namespace.add_pod("other", "127.0.1.2", {"app": "web"})
    namespace.add_pod("canary", "127.0.1.3", VLLM | {"track": "canary"})
    namespace.add_pod("sglang", "127.0.1.4", {"app": "sglang"})
    async with watch(namespace, selector="app in (vllm, sglang),!track") as watcher:
        await watcher.sees("127.0.1.4:8000")
        namespace.patch("pods", "canary", {"metadata": {"labels": {"track": None}}})
        namespace.patch("pods", "sglang", {"metadata": {"labels": {"app": "quarantined"}}})
        await watcher.sees("127.0.1.3:8000")


async def test_annotations_beat_settings_and_may_change(namespace):
    namespace.add_pod("a", "fd00:0::1", VLLM, {"warmpod/port": "30000", "warmpod/ranks": "2"})
    async with watch(namespace, pod_events_port=5557) as watcher:
        (spec,) = await watcher.sees("[fd00::1]:30000")
        assert (str(spec.events), spec.replay, spec.ranks) == ("tcp://[fd00::1]:5557", None, 2)
        namespace.patch("pods", "a", {"metadata": {"annotations": {"warmpod/events-port": "5757"}}})
        await until(lambda: str(watcher.reports[-1][0].events) == "tcp://[fd00::1]:5757")


async def test_a_reused_ip_is_a_new_pod_and_outlives_the_old_one(namespace):
    namespace.add_pod("old", "127.0.1.1", VLLM)
    async with watch(namespace) as watcher:
        await watcher.sees("127.0.1.1:8000")
        new = namespace.add_pod("new", "127.0.1.1", VLLM)["metadata"]["uid"]
        await until(lambda: [spec.instance for spec in watcher.reports[-1]] == [new])
        namespace.delete("pods", "old", grace=0)
        namespace.add_pod("last", "127.0.1.2", VLLM)
        assert new in {spec.instance for spec in await watcher.sees("127.0.1.1:8000", "127.0.1.2:8000")}


async def test_a_list_of_several_pages_is_reported_whole(namespace, monkeypatch):
    monkeypatch.setattr(kubernetes, "_PAGE_SIZE", 2)
    for number in range(5):
        namespace.add_pod(f"pod-{number}", f"127.0.1.{number}", VLLM)
    async with watch(namespace) as watcher:
        await until(lambda: watcher.reports)
    assert len(watcher.reports[0]) == 5


async def test_a_burst_of_changes_is_one_report(namespace, monkeypatch):
    monkeypatch.setattr(kubernetes, "_GATHER_SECONDS", 2.0)
    async with watch(namespace) as watcher:
        await watcher.sees()
        for number in range(5):
            namespace.add_pod(f"pod-{number}", f"127.0.1.{number}", VLLM)
        await watcher.sees(*(f"127.0.1.{number}:8000" for number in range(5)))
    assert [len(specs) for specs in watcher.reports] == [0, 5]


async def test_an_outage_keeps_the_last_set_and_then_catches_up(cluster, namespace, tmp_path, caplog):
    allow_watching(namespace)
    namespace.add_pod("a", "127.0.1.1", VLLM)
    async with Link(cluster) as link, Watcher(kubeconfig=account_config(namespace, tmp_path, link.port)) as watcher:
        await watcher.sees("127.0.1.1:8000")
        link.cut()
        namespace.delete("pods", "a", grace=0)
        namespace.add_pod("b", "127.0.1.2", VLLM)
        await until(lambda: "keeping the last known set" in caplog.text)
        link.up = True
        await watcher.sees("127.0.1.2:8000")
    assert [len(specs) for specs in watcher.reports] == [1, 1]


async def test_a_silent_watch_is_renewed_and_an_expired_one_lists_again(
    cluster, namespace, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(kubernetes, "WATCH_SECONDS", 1.0)
    allow_watching(namespace)
    async with Link(cluster) as link, Watcher(kubeconfig=account_config(namespace, tmp_path, link.port)) as watcher:
        await watcher.sees()
        namespace.add_pod("a", "127.0.1.1", VLLM)
        await watcher.sees("127.0.1.1:8000")
        link.fall_silent()
        namespace.delete("pods", "a", grace=0)
        namespace.add_pod("b", "127.0.1.2", VLLM)
        cluster.compact()
        await watcher.sees("127.0.1.2:8000")
    assert "The watch expired" in caplog.text


async def test_missing_rights_are_named_and_granting_them_is_enough(namespace, tmp_path, caplog):
    namespace.add_pod("a", "127.0.1.1", VLLM)
    async with Watcher(kubeconfig=account_config(namespace, tmp_path)) as watcher:
        await until(lambda: f"list and watch on pods in namespace {namespace.name}" in caplog.text)
        assert watcher.reports == []
        allow_watching(namespace)
        await watcher.sees("127.0.1.1:8000")


async def test_in_a_pod_the_mounted_token_is_used_and_may_rotate(cluster, namespace, tmp_path, monkeypatch):
    def revoked():
        try:
            cluster.call("GET", namespace.path("pods"), token=first)
        except Refused as refusal:
            return refusal.status == 401
        return False

    allow_watching(namespace)
    namespace.create("secrets", {"metadata": {"name": "lease"}})
    first = namespace.token("default", boundObjectRef={"apiVersion": "v1", "kind": "Secret", "name": "lease"})
    (tmp_path / "token").write_text(first)
    (tmp_path / "namespace").write_text(namespace.name)
    shutil.copy(cluster.ca_file, tmp_path / "ca.crt")
    monkeypatch.setattr(kubernetes, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    async with Link(cluster) as link:
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(link.port))
        async with Watcher() as watcher:
            await watcher.sees()
            namespace.delete("secrets", "lease")
            (tmp_path / "token").write_text(namespace.token("default"))
            while not revoked():  # The API server remembers a good token for ten seconds.
                await asyncio.sleep(0.5)
            link.cut()
            link.up = True
            namespace.add_pod("a", "127.0.1.1", VLLM)
            await watcher.sees("127.0.1.1:8000")


@pytest.mark.parametrize("content", [None, "", "clusters: [", "- a list", "clusters: []\ncontexts: []"])
def test_unusable_credentials_are_refused_at_start(tmp_path, content):
    path = tmp_path / "config"
    if content is not None:
        path.write_text(content)
    with pytest.raises(UsageError, match=f"cannot use the Kubernetes credentials in {path}"):
        discover(DiscoverySettings(selector="app=vllm", kubeconfig=path), print)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty, or not a kubeconfig"),
        ("- a", "it is empty, or not a kubeconfig"),
        ("kind: Pod", "it is empty, or not a kubeconfig"),
        ("users:\n- token: hunter2: x", "it is not valid YAML at line 2"),
    ],
)
def test_a_file_that_is_no_kubeconfig_is_said_to_be_and_is_not_quoted(tmp_path, content, cause):
    (path := tmp_path / "config").write_text(content)
    with pytest.raises(UsageError, match=f"{path}: {cause}$"):
        discover(DiscoverySettings(selector="app=vllm", kubeconfig=path), print)


def test_outside_a_pod_no_cluster_is_guessed(monkeypatch):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(UsageError, match="--selector needs --kubeconfig"):
        discover(DiscoverySettings(selector="app=vllm"), print)


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
async def test_an_exec_plugin_gives_the_token(namespace, tmp_path, version):
    namespace.add_pod("a", "10.0.0.1", VLLM)
    api = f"client.authentication.k8s.io/{version}"
    token = yaml.safe_load(namespace.cluster.kubeconfig.read_text())["users"][0]["user"]["token"]
    answer = json.dumps({"apiVersion": api, "kind": "ExecCredential", "status": {"token": token}})
    # A v1 plugin answers in the version that it is asked for.
    asked = """echo "$KUBERNETES_EXEC_INFO" | grep -q 'k8s.io/v1"' && """ * (version == "v1")
    plugin = {"apiVersion": api, "command": "sh", "args": ["-c", f"{asked}echo '{answer}'"], "interactiveMode": "Never"}
    kubeconfig = namespace.cluster.write_kubeconfig(tmp_path / "kubeconfig", {"exec": plugin})
    async with watch(namespace, kubeconfig=kubeconfig) as watcher:
        await watcher.sees("10.0.0.1:8000")
