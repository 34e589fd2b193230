"""The chart and its examples, for the tests of this folder."""

import json
import re

import yaml

from tests.support.kubernetes import ROOT, run_tool

CHART = ROOT / "charts/warmpod"
EXAMPLES = {path.stem: path for path in sorted((ROOT / "examples/values").glob("*.yaml"))}
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
ALERTS = CHART / "files/alerts.yaml"


def flags(*examples, settings=()):
    return [*(f"--values={EXAMPLES[name]}" for name in examples), *(f"--set={setting}" for setting in settings)]


def render(*settings, examples=(), release="warmpod"):
    """The objects of a release in the namespace `llm`, by kind and name."""
    text = run_tool("helm", "template", release, CHART, "-n", "llm", *flags(*examples, settings=settings)).stdout
    objects = [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    assert len(by_name) == len(objects)
    return by_name


def pod_specs(objects):
    for (kind, _), each in objects.items():
        if kind in ("Deployment", "Pod"):
            yield each["spec"]["template"]["spec"] if kind == "Deployment" else each["spec"]


def containers(pod_spec):
    return [*pod_spec.get("initContainers", []), *pod_spec["containers"]]


def dashboard_queries():
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    variables = [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    queries += [re.fullmatch(r"label_values\((.*), \w+\)", query)[1] for query in variables]
    return [query.replace("$__rate_interval", "1m") for query in queries]


def alert_rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
