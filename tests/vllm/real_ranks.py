"""One real vLLM server with two data-parallel ranks. `make test-vllm` runs this."""

import json
import random

import pytest

from tests.support.calls import call
from tests.support.models import SMOLLM2
from tests.support.processes import free_address, free_endpoint, warmpod
from tests.vllm.servers import Vllm

pytestmark = pytest.mark.timeout(3600)


def test_a_prompt_is_pinned_to_the_rank_that_has_it():
    events, replay, listen, admin = free_endpoint(2), free_endpoint(2), free_address(), free_address()
    flags = ("--data-parallel-size", 2, "--api-server-count", 1, "--enable-prompt-tokens-details")
    with Vllm(*flags, "--data-parallel-address", "127.0.0.1", events=events, replay=replay) as engine:
        options = [f"--pod={engine.ready().url},replay={replay}", "--events", events, "--ranks", 2, "--admin", admin]
        with warmpod("router", *options, "--listen", listen) as router:
            router.wait_for(f"http://{admin}/readyz")
            dice, hits = random.Random(1), []
            for rank in (0, 1, 1, 0, 1, 0):
                body = {"model": SMOLLM2, "prompt": dice.choices(range(300, 9000), k=100), "max_tokens": 1}
                call(f"{engine.url}/v1/completions", body, {"X-data-parallel-rank": str(rank)})
                answer = call(f"http://{listen}/v1/completions", body)
                cached = answer.body["usage"]["prompt_tokens_details"]["cached_tokens"]
                hits.append((int(answer.headers["x-warmpod-cached-tokens"]), cached))
            assert hits == [(96, 96)] * 6
            pods = call(f"http://{admin}/v1/pods").body["pods"]
            assert [(pod["rank"], pod["state"], pod["blocks"]) for pod in pods] == [(0, "exact", 9), (1, "exact", 9)]
            with warmpod("doctor", *options, "--json") as doctor:
                assert doctor.wait(600) == 0
                (report,) = json.loads(doctor.output())["pods"]
            assert [probe["cached_tokens"] for probe in report["probes"]] == [64, 64]
            assert set(report["salts"].values()) == {"honoured"}
