"""Values as Helm's users write them."""

import json
import shutil

import pytest
import yaml

from tests.charts.chart import CHART, containers, pod_specs, render
from tests.charts.defaults import COPY, defaults
from tests.support.kubernetes import run_tool

SWITCHED_OFF_BY_NULL = {"config", "labels", "resources", "securityContext", "podSecurityContext"}
IN_USE = {"serving": {"enabled": True, "model": "m"}, "valkey": {"enabled": True}}


def template(tmp_path, values, chart=CHART):
    (path := tmp_path / "given.yaml").write_text(yaml.safe_dump(values))
    text = run_tool("helm", "template", "warmpod", chart, "--values", path).stdout
    return [each for each in yaml.safe_load_all(text) if each]


def emptied(values, depth):
    """Every key at `depth`, left with nothing under it."""
    if depth == 0:
        keys = (key for key, value in values.items() if not isinstance(value, bool) and key != "replicas")
        return dict.fromkeys(key for key in keys if key not in SWITCHED_OFF_BY_NULL)
    sections = {key: value for key, value in values.items() if isinstance(value, dict) and value}
    return {key: emptied(value, depth - 1) for key, value in sections.items() if key not in SWITCHED_OFF_BY_NULL}


def test_the_copy_of_the_defaults_is_current():
    assert json.loads(COPY.read_text()) == defaults(), "run `make docs`"


@pytest.mark.parametrize("depth", range(3))
def test_an_emptied_key_means_its_default(tmp_path, depth):
    values = emptied(defaults(), depth)
    for section, switches in IN_USE.items():
        values[section] = (values.get(section) or {}) | switches
    assert template(tmp_path, values) == template(tmp_path, IN_USE)


def test_null_still_removes_what_kubernetes_can_do_without():
    settings = "router.resources=null", "podSecurityContext.runAsUser=null", "router.replicas=null"
    spec = render(*settings, "pods.selector.matchLabels=null")["Deployment", "warmpod-router"]["spec"]
    assert not spec["replicas"]
    assert not spec["template"]["spec"]["containers"][0]["resources"]
    assert "runAsUser" not in spec["template"]["spec"]["securityContext"]


def test_as_a_subchart_it_takes_a_condition_globals_and_emptied_keys(tmp_path):
    shutil.copytree(CHART, tmp_path / "parent/charts/warmpod")
    dependency = {"name": "warmpod", "version": "*", "condition": "warmpod.enabled"}
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "parent/Chart.yaml").write_text(yaml.safe_dump(parent))
    own = {"enabled": True, "router": {"podLabels": None, "service": None}, "indexer": None}
    values = {"global": {"team": "search"}, "warmpod": own}
    assert template(tmp_path, values, tmp_path / "parent") == template(tmp_path, {})
    assert template(tmp_path, {"warmpod": {"enabled": False}}, tmp_path / "parent") == []


def test_names_labels_and_pull_secrets_can_be_set_for_all_objects():
    objects = render("nameOverride=kv", "commonLabels.team=7", "imagePullSecrets={mine}", release="chat")
    assert all(name.startswith("chat-kv") for _, name in objects)
    pod = objects["Deployment", "chat-kv-router"]["spec"]["template"]
    for each in (*objects.values(), pod):
        assert {"team": "7", "app.kubernetes.io/name": "kv"}.items() <= each["metadata"]["labels"].items()
    assert pod["spec"]["imagePullSecrets"] == [{"name": "mine"}]
    assert ("Service", "llm-router") in render("fullnameOverride=llm")


def test_the_inference_port_can_be_a_fixed_node_port():
    settings = "type=NodePort", "nodePort=30080", "externalTrafficPolicy=Local"
    spec = render(*(f"router.service.{setting}" for setting in settings))["Service", "warmpod-router"]["spec"]
    assert (spec["type"], spec["ports"][0]["nodePort"], spec["externalTrafficPolicy"]) == ("NodePort", 30080, "Local")


@pytest.mark.parametrize(
    ("setting", "drains"),
    [
        ("image=", True),
        ("image=mirror:5000/vllm/vllm-openai:v0.18.0-cu130", True),
        ("image=vllm/vllm-openai:v0.17.1", False),
        ("image=mine/engine:v2.0.0", False),
        ("image=mine/engine:v2.0.0,serving.shutdownTimeout=always", True),
        ("shutdownTimeout=never", False),
    ],
)
def test_vllm_drains_within_its_grace_period_if_it_has_the_flag(setting, drains):
    objects = render(f"serving.{setting}", "router.drainSeconds=200", examples=("vllm",))
    (spec,) = (spec for spec in pod_specs(objects) if containers(spec)[-1]["name"] == "engine")
    assert ("--shutdown-timeout=200" in containers(spec)[-1]["command"]) == drains
    assert spec["terminationGracePeriodSeconds"] == 230
