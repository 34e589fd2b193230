"""A release of the chart in a real cluster, and a client of its routers and indexers."""

import json
import re
import ssl
import urllib.request

from tests.charts.chart import CHART, flags
from tests.support.certificates import Authority
from tests.support.processes import wait_until

API_KEY, CHAT_KEY, ADMIN_TOKEN = "key-of-a-client", "key-of-a-tenant", "token-of-the-admin"
_PORTS = {"router": 8081, "indexer": 8090}


class Release:
    """It is named `warmpod`. Its namespace gets the Secrets that the examples name."""

    def __init__(self, namespace, folder):
        self.namespace = namespace
        self.scheme = "http"
        authority = Authority(folder)
        services = ("router", "admin", "indexer", "indexer-replicas")
        certificate, key = authority.issue("warmpod", *(f"warmpod-{name}.{namespace.name}.svc" for name in services))
        self._tls = ssl.create_default_context(cafile=authority.ca_file)
        self._tls.check_hostname = False
        files = {"tls.crt": certificate, "tls.key": key, "ca.crt": authority.ca_file}
        lines = {"api-keys": API_KEY, "admin-token": ADMIN_TOKEN, "redis-password": "p@ss/$word 1", "curve": "c" * 16}
        secrets = {
            "warmpod-tls": {name: path.read_text() for name, path in files.items()},
            "warmpod": {name: f"{line}\n" for name, line in lines.items()} | {"engine": "key-of-the-engines"},
            "hub": {"token": "none"},
            "chat": {"keys": f"# The chat team\n{CHAT_KEY}\n", "secret": "s" * 32},
        }
        for name, data in secrets.items():
            namespace.create("secrets", {"metadata": {"name": name}, "stringData": data})

    def helm(self, action, *arguments, **options):
        return self.namespace.run("helm", action, "warmpod", *arguments, **options)

    def install(self, *examples, settings=(), wait=False):
        return self.helm("install", CHART, *flags(*examples, settings=settings), *["--wait", "--timeout=9m"] * wait)

    def upgrade(self, *settings, wait=False):
        more = ["--wait", "--timeout=9m"] * wait
        return self.helm("upgrade", CHART, "--reuse-values", *flags(settings=settings), *more)

    def _call(self, pod, port, path, secret, body=None):
        headers = {"Authorization": f"Bearer {secret}", "Content-Type": "application/json"}
        url, data = f"{self.scheme}://{pod.ip}:{port}{path}", body and json.dumps(body).encode()
        with urllib.request.urlopen(
            urllib.request.Request(url, data, headers), timeout=60, context=self._tls
        ) as answer:
            return answer.read().decode(), answer.headers

    def admin(self, pod, path, body=None):
        return self._call(pod, _PORTS[pod.labels["app.kubernetes.io/component"]], path, ADMIN_TOKEN, body)[0]

    def pods(self, server):
        return {pod["pod"]: pod for pod in json.loads(self.admin(server, "/v1/pods"))["pods"]}

    def wait_until_exact(self, servers, ids):
        """Until each router or indexer knows exactly these serving pods, and all that they hold."""

        def settled(server):
            healthy = re.findall(r'warmpod_pod_healthy\{pod="(.*)"\} 1', self.admin(server, "/metrics"))
            states = {pod_id: pod["state"] for pod_id, pod in self.pods(server).items()}
            return set(healthy) == set(ids) and states == dict.fromkeys(ids, "exact")

        wait_until(lambda: all(map(settled, servers)), f"{ids} to be exact")

    def held(self, server, prompt, model="demo"):
        """How much of a prompt each pod holds, if any."""
        scores = json.loads(self.admin(server, "/v1/score", {"model": model, "prompt": prompt}))["pods"]
        return {score["pod"]: score["cached_tokens"] for score in scores if score["cached_tokens"]}

    def complete(self, router, prompt, model="demo", key=API_KEY):
        """The pod that answered, the predicted hit and the real one."""
        body = {"model": model, "prompt": prompt, "max_tokens": 1}
        text, headers = self._call(router, 8080, "/v1/completions", key, body)
        reported = json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]
        return headers["x-warmpod-pod"], int(headers["x-warmpod-cached-tokens"]), reported

    def ask_directly(self, pod_id, prompt, model="demo"):
        """Fills a pod's cache behind the routers' backs."""
        body = json.dumps({"model": model, "prompt": prompt, "max_tokens": 1}).encode()
        request = urllib.request.Request(f"http://{pod_id}/v1/completions", body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=60).close()
