"""A real Kubernetes control plane on loopback: etcd, kube-apiserver and, if asked, the controller manager."""

import contextlib
import http.client
import itertools
import json
import os
import secrets
import ssl
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.processes import Process, free_port, wait_until

ROOT = Path(__file__).parents[2]
# Small heaps are collected often, which would double the CPU time of every Go program here.
_GO = {"GOGC": "400"}
_CONTROLLERS = "deployment,replicaset,serviceaccount,garbagecollector"


def tool(name):
    path = ROOT / ".tools/bin" / name
    if not path.exists():
        pytest.skip(f"needs {name}: install micromamba (https://mamba.readthedocs.io), then run `make kube-tools`")
    return path


def run_tool(name, *arguments, env=None, stdin=None, cwd=ROOT, check=True):
    """Runs a program to its end. It sees no cluster but one that `env` names."""
    done = subprocess.run(
        [tool(name), *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | _GO | {"KUBECONFIG": os.devnull} | (env or {}),
        timeout=600,
    )
    assert not (check and done.returncode), f"{name} {arguments} failed:\n{done.stdout}{done.stderr}"
    return done


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


class Cluster(contextlib.ExitStack):
    """Calls are made as the cluster's administrator, unless they name a token."""

    def __init__(self, folder, *, controllers=False):
        super().__init__()
        self.folder = folder
        self.port = free_port()
        self.ca_file = folder / "certs/apiserver.crt"
        self._with_controllers = controllers
        self._etcd = f"http://127.0.0.1:{free_port()}"
        self._token = secrets.token_hex()
        self._idle = []
        self._numbers = itertools.count()

    def __enter__(self):
        with contextlib.ExitStack() as started:
            started.enter_context(self._start_etcd()).wait_for(f"{self._etcd}/health")
            server = started.enter_context(self._start_api_server())
            wait_until(lambda: self._ready(server), "the API server", 150)
            self.kubeconfig = self.write_kubeconfig(self.folder / "admin.json", {"token": self._token})
            if self._with_controllers:
                started.enter_context(self._start_controllers())
            self.push(started.pop_all())
        return self

    def _start_etcd(self):
        peer = f"http://127.0.0.1:{free_port()}"
        return Process(
            *(tool("etcd"), f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={self._etcd}", f"--advertise-client-urls={self._etcd}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
            env=_GO,
        )

    def _start_api_server(self):
        key, tokens = self.folder / "accounts.key", self.folder / "tokens.csv"
        pem = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
        key.write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*pem))
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        return Process(
            *(tool("kube-apiserver"), f"--etcd-servers={self._etcd}", f"--cert-dir={self.ca_file.parent}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={self.port}"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/16"),
            *("--authorization-mode=RBAC", f"--token-auth-file={tokens}", "--service-account-issuer=https://cluster"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            # Without the cache, a watch expires as soon as etcd is compacted.
            *("--watch-cache=false", "--enable-priority-and-fairness=false"),
            env=_GO,
        )

    def _start_controllers(self):
        return Process(
            *(tool("kube-controller-manager"), f"--kubeconfig={self.kubeconfig}", f"--controllers={_CONTROLLERS}"),
            *("--secure-port=0", "--leader-elect=false", "--kube-api-qps=500", "--kube-api-burst=500"),
            env=_GO,
        )

    def _ready(self, server):
        assert server.running(), server.output()
        with contextlib.suppress(OSError, Refused):
            self._tls = ssl.create_default_context(cafile=self.ca_file)
            return self.call("GET", "/readyz") == "ok"
        return False

    def write_kubeconfig(self, path, user, *, namespace="default", port=None):
        cluster = {"server": f"https://127.0.0.1:{port or self.port}", "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "current-context": "test",
        }
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def call(self, method, path, body=None, *, token=None):
        headers = {
            "Authorization": f"Bearer {token or self._token}",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        data = None if body is None else json.dumps(body).encode()
        # Connections are kept, since a handshake costs more than most calls.
        try:
            connection, last_used = self._idle.pop()
            if time.monotonic() - last_used > 30:  # The server may have closed it. It opens again on use.
                connection.close()
        except IndexError:
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=120, context=self._tls)
            self.callback(connection.close)
        connection.request(method, path, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
        self._idle.append((connection, time.monotonic()))
        if response.status >= 400:
            raise Refused(response.status, text)
        return json.loads(text) if response.headers.get_content_type() == "application/json" else text

    def compact(self):
        """Forgets all history, which expires the position of every watch that is not connected."""

        def etcd(route, body):
            with urllib.request.urlopen(f"{self._etcd}/v3/kv/{route}", json.dumps(body).encode(), 60) as response:
                return json.load(response)

        etcd("compaction", {"revision": etcd("range", {"key": "AA=="})["header"]["revision"]})

    def new_namespace(self):
        """A namespace that enforces the restricted Pod Security level."""
        name = f"test-{next(self._numbers)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        namespace = Namespace(self, name)
        with contextlib.suppress(Refused):  # A controller may have been first.
            namespace.create("serviceaccounts", {"metadata": {"name": "default"}})
        return namespace


class Namespace:
    """`kind` is a core resource, such as `pods`, or has its group in front, such as `apps/v1/deployments`."""

    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name

    def path(self, kind, name=""):
        group, _, plural = kind.rpartition("/")
        return f"{f'/apis/{group}' if group else '/api/v1'}/namespaces/{self.name}/{plural}/{name}".rstrip("/")

    def create(self, kind, body):
        return self.cluster.call("POST", self.path(kind), body)

    def get(self, kind, name):
        return self.cluster.call("GET", self.path(kind, name))

    def list(self, kind, selector=""):
        return self.cluster.call("GET", f"{self.path(kind)}?labelSelector={selector}")["items"]

    def patch(self, kind, name, body):
        return self.cluster.call("PATCH", self.path(kind, name), body)

    def delete(self, kind, name, grace=None):
        return self.cluster.call("DELETE", self.path(kind, name), {"gracePeriodSeconds": grace})

    def run(self, program, *arguments, **options):
        """Runs helm or kubectl here."""
        home = {"KUBECONFIG": str(self.cluster.kubeconfig), "HOME": str(self.cluster.folder)}
        return run_tool(program, "--namespace", self.name, *arguments, env=home, **options)

    def token(self, account, **spec):
        return self.cluster.call("POST", self.path("serviceaccounts", f"{account}/token"), {"spec": spec})["status"][
            "token"
        ]

    def add_pod(self, name, ip, labels, annotations=None, *, ready=True):
        """A Pod object that no kubelet runs, whose status points at `ip`."""
        security = {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        spec = {"nodeName": "elsewhere", "containers": [{"name": "engine", "image": "x", "securityContext": security}]}
        self.create("pods", {"metadata": {"name": name, "labels": labels, "annotations": annotations}, "spec": spec})
        return self.set_status(name, ip, ready=ready)

    def set_status(self, name, ip, *, ready, phase="Running"):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": phase, "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions}
        return self.patch("pods", f"{name}/status", {"status": status})
