"""An unmodified `openai` client chats with two SmolLM2 workers through the router."""

import openai
import pytest

from tests.support.calls import call
from tests.support.fleet import pod_flags, workers
from tests.support.models import SMOLLM2
from tests.support.processes import free_address, wait_until, warmpod

pytestmark = pytest.mark.timeout(600)


def best_score(admin, messages):
    return call(f"http://{admin}/v1/score", {"model": SMOLLM2, "messages": messages}).body["pods"][0]["cached_tokens"]


def test_each_conversation_stays_with_its_cache_and_gets_the_models_answers():
    listen, admin = free_address(), free_address()
    with (
        workers(2, "--threads", 1, "--cache-tokens", 2048, model=SMOLLM2, backend="torch") as fleet,
        warmpod("router", "--listen", listen, "--admin", admin, *pod_flags(fleet)) as router,
        openai.OpenAI(base_url=f"http://{listen}/v1", api_key="unused", max_retries=0) as client,
    ):
        router.wait_for(f"http://{admin}/readyz")
        # One conversation begins on each worker, so that the router has to find both.
        for worker, country, capital in zip(fleet, ("France", "Italy"), ("Paris", "Rome"), strict=True):
            system = f"{country} is today's subject. " + "You teach geography, and answer in one short sentence. " * 6
            messages = [
                {"role": "system", "content": system},
                {"role": "user", "content": f"What is the capital of {country}?"},
            ]
            first = worker.post("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 12})
            assert capital in first["choices"][0]["message"]["content"]
            messages += [first["choices"][0]["message"], {"role": "user", "content": "Repeat this: 你好 🙂"}]
            computed = (first["usage"]["total_tokens"] - 1) // 16 * 16
            wait_until(lambda m=messages, n=computed: best_score(admin, m) == n, "the first turn's events")

            options = {"model": SMOLLM2, "messages": messages, "temperature": 0, "max_tokens": 12}
            response = client.chat.completions.with_raw_response.create(
                **options, stream=True, stream_options={"include_usage": True}
            )
            *chunks, last = response.parse()
            assert response.headers["x-warmpod-pod"] == worker.id
            assert int(response.headers["x-warmpod-cached-tokens"]) == computed
            assert last.usage.prompt_tokens_details.cached_tokens == computed

            streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
            cold = client.chat.completions.create(**options, extra_body={"cache_salt": "cold"})
            assert cold.usage.prompt_tokens_details.cached_tokens == 0
            assert streamed == cold.choices[0].message.content
            assert "你好" in streamed  # These characters take several tokens each.
