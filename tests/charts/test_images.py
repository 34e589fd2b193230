"""The Dockerfile, the Compose example and the workflow, as far as they go without a Docker engine."""

import contextlib
import json
import re
import uuid

import pytest

from tests.charts.dockerfile import Image, stages
from tests.charts.node import Node, new_ip
from tests.support.calls import call
from tests.support.kubernetes import run_tool
from tests.support.processes import Process, wait_until

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"), target=list(stages())[-1])


def test_a_clean_install_runs_the_demo_outside_the_checkout(image, tmp_path):
    with Process(*image.entry_point, "demo", "--prefill-pods", 1, env=image.variables, cwd=tmp_path) as demo:
        assert demo.wait(170) == 0
        assert re.search(r"Requests split +0 of 72 +[1-9]", demo.output())


def test_the_compose_example_routes_by_prefix_on_what_the_dockerfile_builds(image, tmp_path):
    def start(service):
        ip = new_ip()
        command = [*image.entry_point, *(word.replace("0.0.0.0", ip) for word in services[service]["command"])]
        return ip, stack.enter_context(Process(*command, env=node.variables() | image.variables, cwd=tmp_path))

    config = run_tool("docker-compose", "--file", "examples/compose.yaml", "config", "--format", "json").stdout
    services, node = json.loads(config)["services"], Node(tmp_path)
    assert image.user == "65532:65532"
    with contextlib.ExitStack() as stack:
        workers = [start("worker")[0] for _ in range(services["worker"]["deploy"]["replicas"])]
        node.publish("worker", workers)
        ip, router = start("router")
        router.wait_for(f"http://{ip}:8081/readyz")

        def exact():
            return {pod["pod"] for pod in call(f"http://{ip}:8081/v1/pods").body["pods"] if pod["state"] == "exact"}

        wait_until(lambda: exact() == {f"{worker}:8000" for worker in workers}, "every worker")
        request = {"model": "demo", "prompt": uuid.uuid4().hex * 32 + "!", "max_tokens": 1}
        cold, (answer, headers) = (call(f"http://{ip}:8080/v1/completions", request) for _ in range(2))
        first, second = cold.headers["x-warmpod-pod"], headers["x-warmpod-pod"]
        assert (second, answer["usage"]["prompt_tokens_details"]["cached_tokens"]) == (first, 1024)

        node.publish("worker", workers[:1])
        wait_until(lambda: exact() == {f"{workers[0]}:8000"}, "the others to be purged")


def test_the_workflow_passes_actionlint():
    assert run_tool("actionlint", "-no-color").stdout == ""
