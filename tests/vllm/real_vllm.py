"""Two real vLLM servers behind the router. `make test-vllm` runs this; its name keeps it out of the usual suite."""

import gzip
import json
import random
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from openai import OpenAI

from tests.support.calls import call, metric_sum
from tests.support.chats import ENGINE_CHATS, PLAIN_CHATS, RENDERED_BY_VLLM, TEMPLATES, said
from tests.support.models import SMOLLM2
from tests.support.processes import free_address, free_endpoint, warmpod
from tests.vllm.servers import Vllm, write_adapter

pytestmark = pytest.mark.timeout(3600)

REQUESTS = 400
WORDS = (  # noqa: SIM905
    "the harbour tide boat rope gull net lamp fog pier keel mast salt wind chart bell 7 12 1850 café, north. \n\n"
).split(" ")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, events = tmp_path_factory.mktemp("adapters"), free_endpoint()
    adapters = [f"{name}={write_adapter(folder / name, seed)}" for seed, name in enumerate("ab")]
    flags = ["--enable-prompt-tokens-details", "--enable-lora", "--max-lora-rank", 8, "--lora-modules", *adapters]
    flags += ["--enable-scale-out", "--trust-request-chat-template"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    replays, listen, admin = [free_endpoint(), free_endpoint()], free_address(), free_address()
    with ExitStack() as stack:
        engines = [stack.enter_context(Vllm(*flags, events=events, replay=replay)) for replay in replays]
        pods = [f"--pod={engine.ready().url},replay={replay}" for engine, replay in zip(engines, replays, strict=True)]
        options = [*pods, "--events", events, "--admin", admin]
        router = stack.enter_context(warmpod("router", *options, "--listen", listen, "--token-check-rate", 1))
        router.wait_for(f"http://{admin}/readyz")
        yield SimpleNamespace(engines=engines, options=options, url=f"http://{listen}", admin=f"http://{admin}")


def test_predictions_equal_cached_tokens(fleet):
    dice, client = random.Random(1), OpenAI(base_url=f"{fleet.url}/v1", api_key="none", max_retries=0)

    def words(least, most):
        return " ".join(dice.choices(WORDS, k=dice.randint(least, most)))

    def new_chat():
        model, salt = dice.choice([SMOLLM2, SMOLLM2, "a", "b"]), dice.choice([None, None, "red", "blue"])
        return SimpleNamespace(model=model, salt=salt, messages=[said("system", dice.choice(systems))], before=0)

    systems = [words(60, 110) for _ in range(3)]
    chats = [new_chat() for _ in range(9)]
    tally, pods, wrong = Counter(), Counter(), []
    for _ in range(REQUESTS):
        # Some chats are busy, and others rest long enough to be evicted.
        (slot,) = dice.choices(range(len(chats)), weights=[6, 6, 4, 4, 2, 2, 1, 1, 1])
        chat = chats[slot]
        chat.messages.append(said("user", words(5, 45)))
        response = client.chat.completions.with_raw_response.create(
            model=chat.model,
            messages=chat.messages,
            max_tokens=dice.choice([1, 2, 4, 12]),
            temperature=0,
            extra_body={"cache_salt": chat.salt} if chat.salt else None,
        )
        answer = response.parse()
        details = answer.usage.prompt_tokens_details
        predicted, cached = int(response.headers["x-warmpod-cached-tokens"]), details.cached_tokens if details else 0
        if predicted != cached:
            wrong.append((predicted, cached))
        pods[response.headers["x-warmpod-pod"]] += 1
        tally["hits"] += cached > 0
        tally["hits under an adapter"] += cached > 0 and chat.model != SMOLLM2
        tally["hits under a salt"] += cached > 0 and chat.salt is not None
        tally["later turns that had lost blocks"] += cached < chat.before // 32 * 32
        chat.before = answer.usage.prompt_tokens
        chat.messages.append(said("assistant", answer.choices[0].message.content or ""))
        if chat.before > 400:
            chats[slot] = new_chat()

    print(f"\n{REQUESTS - len(wrong)} of {REQUESTS} predictions equal cached_tokens. Wrong: {wrong}")
    print(f"{dict(tally)}; requests by pod: {sorted(pods.values())}")
    assert len(wrong) <= REQUESTS // 100
    assert len(pods) == 2
    assert min(tally.values()) >= 10
    assert metric_sum(fleet.admin, 'warmpod_token_checks_total{result="match"}') > 0
    assert metric_sum(fleet.admin, 'warmpod_token_checks_total{result="mismatch"}') == 0


@pytest.mark.parametrize(
    ("path", "field", "limit"), [("responses", "input", "max_output_tokens"), ("messages", "messages", "max_tokens")]
)
def test_other_apis_are_rendered_locally(fleet, path, field, limit):
    body = {"model": SMOLLM2, field: [said("user", f"{path} {'and the tide comes in, ' * 20}")], limit: 1}
    before = metric_sum(fleet.admin, 'warmpod_prompts_tokenized_total{way="local"}')
    predictions = []
    for _ in range(2):
        predictions.append(int(call(f"{fleet.url}/v1/{path}", body).headers["x-warmpod-cached-tokens"]))
    assert predictions == [0, 128]
    assert metric_sum(fleet.admin, 'warmpod_prompts_tokenized_total{way="local"}') == before + 2


def test_the_doctor_finds_nothing_beside_the_router(fleet):
    with warmpod("doctor", *fleet.options, "--json") as doctor:
        assert doctor.wait(300) == 0
        report = json.loads(doctor.output())
    assert [(pod["findings"], pod["probes"][0]["predicted_tokens"]) for pod in report["pods"]] == [([], 64)] * 2


def test_the_recorded_renderings_are_vllm_s(fleet):
    """The usual suite holds our rendering to this recording. Delete the file to have it made anew."""

    def render(template, body):
        url = f"{fleet.engines[0].url}/v1/chat/completions/render"
        return call(url, {"model": SMOLLM2, "chat_template": template, **body}).body["token_ids"]

    rendered = {
        kind: {name: render(template, body) for name, body in (PLAIN_CHATS | ENGINE_CHATS).items()}
        for kind, template in (TEMPLATES | {"own": None}).items()
    }
    if not RENDERED_BY_VLLM.exists():
        RENDERED_BY_VLLM.write_bytes(gzip.compress(json.dumps(rendered).encode(), mtime=0))
    assert rendered == json.loads(gzip.decompress(RENDERED_BY_VLLM.read_bytes()))
