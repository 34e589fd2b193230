"""The chart's two pools."""

import json

import pytest
import yaml

from tests.charts.chart import CHART, flags, render
from tests.support.kubernetes import run_tool


def pools(objects):
    return [objects["Deployment", f"warmpod-{name}"]["spec"] for name in ("prefill", "serving")]


def test_each_pool_has_its_role_its_connector_and_pods_that_the_routers_select():
    objects = render("serving.prefill.gpus=2", examples=["prefill-decode"])
    prefill, decode = pools(objects)
    for spec, role, kind, replicas, gpus in (
        (prefill, "prefill", "kv_producer", 2, 2),
        (decode, "decode", "kv_consumer", 4, 1),
    ):
        pod, (engine,) = spec["template"]["metadata"], spec["template"]["spec"]["containers"]
        (config,) = [word.partition("=")[2] for word in engine["command"] if word.startswith("--kv-transfer-config")]
        assert (pod["annotations"]["warmpod/role"], json.loads(config)["kv_role"]) == (role, kind)
        assert (spec["replicas"], engine["resources"]["limits"]["nvidia.com/gpu"]) == (replicas, gpus)
        assert {"name": "VLLM_NIXL_SIDE_CHANNEL_HOST", "value": "$(POD_IP)"} in engine["env"]
        assert ("--max-num-batched-tokens=16384" in engine["args"], engine["args"][0]) == (
            spec is prefill,
            "--max-model-len=32768",
        )
        assert spec["selector"]["matchLabels"].items() <= pod["labels"].items()
    assert prefill["selector"] != decode["selector"]
    config = yaml.safe_load(objects["ConfigMap", "warmpod-router"]["data"]["config.yaml"])
    assert config["selector"].endswith("component in (serving,prefill)")
    assert ("PodDisruptionBudget", "warmpod-prefill") in objects


def test_timed_workers_take_part():
    for spec in pools(render("serving.prefill.enabled=true", examples=["demo"])):
        assert "--kv-transfer" in spec["template"]["spec"]["containers"][0]["command"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ([], "needs serving.enabled"),
        (["serving.enabled=true", "serving.model=m", "serving.engine=worker"], "needs vLLM"),
        (["serving.enabled=true", "serving.model=m", "picker.enabled=true"], "llm-d's sidecar"),
    ],
)
def test_a_second_pool_that_could_not_work_is_refused(settings, said):
    given = flags(settings=["serving.prefill.enabled=true", *settings])
    assert said in run_tool("helm", "template", CHART, *given, check=False).stderr
