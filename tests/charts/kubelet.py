"""Plays scheduler and kubelet for one namespace: runs its pods' containers as local processes, and probes them."""

import contextlib
import signal
import socket
import ssl
import subprocess
import threading
import time
import traceback
import urllib.request

from tests.charts.node import Container, Node, new_ip
from tests.support.kubernetes import Refused
from tests.support.processes import Process

_PERIOD_SECONDS = 0.4
# A kubelet does not verify the certificate of what it probes.
_ANY_CERTIFICATE = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_ANY_CERTIFICATE.check_hostname, _ANY_CERTIFICATE.verify_mode = False, ssl.CERT_NONE


class Kubelet(threading.Thread):
    """Unlike a real one, it restarts nothing: a container that ends by itself fails the test."""

    def __init__(self, namespace, folder):
        super().__init__()
        self.namespace = namespace
        self.node = Node(folder)
        self.stopping = threading.Event()
        self.failures = []
        self._pods = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        for thread in (self, *self._pods.values()):
            thread.join()
        assert not self.failures, "\n".join(self.failures)

    def ready(self, value, label="app.kubernetes.io/component"):
        """The ready pods with a label: by default, those of one of the chart's components."""
        return [pod for pod in self._serving() if pod.labels.get(label) == value]

    def named(self, name):
        return [pod for pod in list(self._pods.values()) if pod.name == name][-1]

    @contextlib.contextmanager
    def noting_failure(self, what):
        try:
            yield
        except Exception:
            self.failures.append(f"{what}: {traceback.format_exc()}")
            print(self.failures[-1])

    def run(self):
        with self.noting_failure("the kubelet"):
            while not self.stopping.wait(_PERIOD_SECONDS):
                self._follow_pods()
                self._publish_services()

    def _serving(self):
        return [pod for pod in list(self._pods.values()) if pod.ready and not pod.deleted.is_set()]

    def _follow_pods(self):
        listed = {pod["metadata"]["uid"]: pod for pod in self.namespace.list("pods")}
        for uid, pod in listed.items():
            if uid not in self._pods and "nodeName" not in pod["spec"]:
                self._pods[uid] = RunningPod(self, pod)
                self._pods[uid].start()
        for uid, running in self._pods.items():
            if uid not in listed or "deletionTimestamp" in listed[uid]["metadata"]:
                running.deleted.set()

    def _publish_services(self):
        """With no kube-proxy, every Service is headless, so its ports must be its pods' own."""
        for service in self.namespace.list("services"):
            spec = service["spec"]
            alive = [pod for pod in self._pods.values() if not pod.deleted.is_set()]
            pods = alive if spec.get("publishNotReadyAddresses") else self._serving()
            pods = [pod for pod in pods if spec["selector"].items() <= pod.labels.items()]
            for pod in pods:
                assert all(pod.port(port["targetPort"]) == port["port"] for port in spec["ports"]), spec
            self.node.publish(f"{service['metadata']['name']}.{self.namespace.name}.svc", [pod.ip for pod in pods])


class RunningPod(threading.Thread):
    def __init__(self, kubelet, pod):
        super().__init__(name=pod["metadata"]["name"])
        self.labels = pod["metadata"].get("labels", {})
        self.ip = new_ip()
        self.ready = False
        self.deleted = threading.Event()
        self.last_output = None
        self._kubelet, self._namespace, self._pod = kubelet, kubelet.namespace, pod
        self._running = []

    def port(self, port):
        return self._running[-1][0].port(port) if isinstance(port, str) else port

    def exec(self, *command):
        """Like `kubectl exec`."""
        container, _ = self._running[-1]
        with Process(*map(container.localize, command), env=container.variables) as process:
            return process.wait(120), process.output()

    def output(self):
        return "\n".join(process.output() for _, process in self._running)

    def run(self):
        with self._kubelet.noting_failure(self.name), contextlib.ExitStack() as stack:
            self._namespace.create("bindings", {"metadata": {"name": self.name}, "target": {"name": "loopback"}})
            self._start_containers(stack)
            if self._pod["spec"]["restartPolicy"] == "Never":
                self._run_to_its_end()
            else:
                self._serve()
            while not (self._kubelet.stopping.is_set() or self.deleted.wait(_PERIOD_SECONDS)):
                pass
            if not self._kubelet.stopping.is_set():
                self._terminate()

    def _start_containers(self, stack):
        sidecars = [each for each in self._pod["spec"].get("initContainers", []) if each.get("restartPolicy")]
        for spec in (*sidecars, *self._pod["spec"]["containers"]):
            container = Container(self._kubelet.node, self._namespace, self._pod, spec, self.ip)
            self._running.append((container, stack.enter_context(Process(*container.command, env=container.variables))))

    def _run_to_its_end(self):
        _, process = self._running.pop()
        code, self.last_output = process.wait(150), process.output()
        self._report(phase="Failed" if code else "Succeeded")

    def _serve(self):
        self._report()
        while not (self._kubelet.stopping.is_set() or self.deleted.wait(_PERIOD_SECONDS)):
            for _, process in self._running:
                assert process.running(), f"{process.command} ended:\n{process.output()}"
            if not self.ready and all(map(self._passes_probes, self._running)):
                self.ready = True
                self._report()

    def _report(self, phase="Running"):
        try:
            self._namespace.set_status(self.name, self.ip, ready=self.ready, phase=phase)
        except Refused as refusal:
            assert refusal.status == 404, refusal

    def _passes_probes(self, running):
        container, _ = running
        try:
            for probe in (value for key, value in container.spec.items() if key.endswith("Probe")):
                if http := probe.get("httpGet"):
                    url = f"{http['scheme'].lower()}://{self.ip}:{container.port(http['port'])}{http['path']}"
                    urllib.request.urlopen(url, timeout=10, context=_ANY_CERTIFICATE).close()
                else:
                    socket.create_connection((self.ip, container.port(probe["tcpSocket"]["port"])), 10).close()
        except OSError:
            return False
        return True

    def _terminate(self):
        deadline = time.monotonic() + self._pod["spec"]["terminationGracePeriodSeconds"]
        for container, process in reversed(self._running):
            if hook := container.spec.get("lifecycle", {}).get("preStop"):
                with Process(*hook["exec"]["command"]) as waiting:
                    while waiting.running():
                        if self._kubelet.stopping.wait(_PERIOD_SECONDS):
                            return
            process.send(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            assert not process.running(), f"{process.command} outlived its grace period"
        with contextlib.suppress(Refused):
            self._namespace.delete("pods", self.name, grace=0)
