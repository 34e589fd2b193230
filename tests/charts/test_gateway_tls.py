"""The gateway example's certificate, between real Envoy and a router."""

import re
import subprocess

import openai
import yaml

from tests.charts.chart import EXAMPLES
from tests.support.envoy import envoy
from tests.support.fleet import pod_flags, workers
from tests.support.processes import free_address, wait_until, warmpod


def test_a_gateway_that_speaks_tls_to_the_picker_gets_a_pod(tmp_path):
    example = EXAMPLES["gateway"].read_text()
    assert yaml.safe_load(example)["secrets"]["tls"]["name"]
    command = re.search(r"openssl .*\n.*", example)[0].replace("#", "")
    subprocess.run(command, shell=True, cwd=tmp_path, check=True, capture_output=True)
    picker, tls = free_address(), ["--tls-cert-file", tmp_path / "tls.crt", "--tls-key-file", tmp_path / "tls.key"]
    ports = ["--ext-proc", picker, "--listen", free_address(), "--admin", free_address()]
    with workers(1) as pods, warmpod("router", *pod_flags(pods), *ports, *tls) as router:
        wait_until(lambda: picker in router.output(), "the picker's port")
        with envoy(picker, tls=True) as (_, url), openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
            answer = client.completions.with_raw_response.create(model="demo", prompt="Hello", max_tokens=1)
            assert answer.headers["x-warmpod-pod"] == pods[0].id
