"""What a container runtime gives a container, on loopback: an address, volumes, variables and DNS."""

import base64
import itertools
import os
import re
import shutil
import sys
from pathlib import Path

from tests.support.processes import wait_until

_HERE = Path(__file__).parent
_SUBNET = f"127.{10 + os.urandom(1)[0] % 240}.{os.urandom(1)[0]}"
_hosts = itertools.count(2)


def new_ip():
    """Linux answers on all of 127.0.0.0/8, so every pod can use its own fixed ports."""
    return f"{_SUBNET}.{next(_hosts)}"


class Node:
    """What all containers share: the programs of their images, and DNS."""

    def __init__(self, folder):
        self.folder = folder
        self._names, self._programs = folder / "dns", folder / "bin"
        self._names.mkdir()
        self._programs.mkdir()
        (self._programs / "valkey-server").symlink_to(shutil.which("redis-server"))
        vllm = self._programs / "vllm"
        vllm.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{_HERE / "vllm_stand_in.py"}" "$@"\n')
        vllm.chmod(0o755)

    def variables(self):
        return {
            "PATH": os.pathsep.join([str(self._programs), str(Path(sys.executable).parent), os.defpath]),
            "PYTHONPATH": str(_HERE / "cluster_dns"),
            "CLUSTER_DNS": str(self._names),
        }

    def publish(self, name, addresses):
        (self._names / ".new").write_text(" ".join(addresses))
        (self._names / ".new").replace(self._names / name)

    def look_up(self, name):
        record = self._names / name
        return wait_until(lambda: record.exists() and record.read_text().split(), f"a pod behind {name}")[0]


class Container:
    """A container's command and variables, with the pod's address and folders in place of those in its spec."""

    def __init__(self, node, namespace, pod, spec, ip):
        self.spec = spec
        self._node, self._namespace, self._ip = node, namespace, ip
        folder = node.folder / pod["metadata"]["uid"]
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in spec.get("volumeMounts", [])}
        self._folders = {path: folder / volume["name"] for path, volume in mounts.items()}
        for path, volume in mounts.items():
            self._fill(self._folders[path], volume)

        own = {entry["name"]: self._value(entry) for entry in spec.get("env", [])}
        words = [*spec["command"], *spec.get("args", [])]
        self.command = [self.localize(_expand(word, own)) for word in words]
        self.variables = node.variables() | {name: self.localize(value) for name, value in own.items()}
        if account := self._folders.get("/var/run/secrets/kubernetes.io/serviceaccount"):
            self.variables["KUBECONFIG"] = str(self._grant(account, pod))

    def localize(self, text):
        text = re.sub(r"0\.0\.0\.0|127\.0\.0\.1(?!\d)", self._ip, text)
        # These are resolved in C, out of the reach of `cluster_dns`.
        text = re.sub(r"(tcp|redis)://([\w.-]+\.svc)", lambda url: f"{url[1]}://{self._node.look_up(url[2])}", text)
        return re.sub(r"(?<![\w/.}])/[\w/.-]+", lambda path: self._on_node(path[0]), text)

    def port(self, port):
        return next((each["containerPort"] for each in self.spec.get("ports", []) if each["name"] == port), port)

    def _on_node(self, path):
        for mount, folder in self._folders.items():
            if Path(path).is_relative_to(mount):
                return str(folder / Path(path).relative_to(mount))
        return path

    def _secret(self, name):
        data = self._namespace.get("secrets", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _value(self, entry):
        match entry:
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return self._ip
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._secret(name)[key]
        return entry["value"]

    def _fill(self, folder, volume):
        folder.mkdir(parents=True, exist_ok=True)
        files = {}
        if "configMap" in volume:
            data = self._namespace.get("configmaps", volume["configMap"]["name"])["data"]
            files = {name: self.localize(text) for name, text in data.items()}
        for source in volume.get("projected", {}).get("sources") or []:
            if secret := source.get("secret"):
                data = self._secret(secret["name"])
                files |= {item["path"]: data[item["key"]] for item in secret.get("items", [])} or data
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)

    def _grant(self, folder, pod):
        """The fixed path of a mounted token is not ours to write to, so a kubeconfig names the token instead."""
        bound = {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}
        (folder / "token").write_text(self._namespace.token(pod["spec"]["serviceAccountName"], boundObjectRef=bound))
        user = {"tokenFile": str(folder / "token")}
        return self._namespace.cluster.write_kubeconfig(folder / "config", user, namespace=self._namespace.name)


def _expand(word, variables):
    """Kubernetes' own substitution: $(NAME) is a variable's value, and $$ is $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", word)
