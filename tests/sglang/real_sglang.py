"""Real SGLang behind the router. `make test-sglang` runs this; its name keeps it out of the usual suite."""

import json
import random
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.sglang.servers import MAMBA, MODEL, PAGE_SIZE, SLIDING_WINDOW, Sglang, write_adapter, write_model
from tests.support.adapters import check_adapter_sources
from tests.support.calls import call, metric_sum
from tests.support.chats import said
from tests.support.processes import free_address, wait_until, warmpod
from warmpod_indexer.engines import sglang

pytestmark = pytest.mark.timeout(1800)

REQUESTS = 400
CHAT = "/v1/chat/completions"
WORDS = (  # noqa: SIM905
    "the harbour tide boat rope gull net lamp fog pier keel mast salt wind chart bell 7 12 1850 café, north. \n\n \n\n3"
).split(" ")
# The keys are not in the order in which engines write them.
TOOLS = [
    {"function": {"parameters": {"type": "object", "properties": {}}, "name": name}, "type": "function"}
    for name in ("tide", "wind")
]


@contextmanager
def routed(engine, folder, *flags):
    listen, admin = free_address(), free_address()
    options = ["--pod", engine.url, "--tokenizer", f"{MODEL}={folder}"]
    with warmpod("router", *options, "--listen", listen, "--admin", admin, "--token-check-rate", 1, *flags) as router:
        router.wait_for(f"http://{admin}/readyz")
        yield SimpleNamespace(
            engine=engine, folder=folder, options=options, url=f"http://{listen}", admin=f"http://{admin}"
        )


def cached_tokens(answer):
    return (answer.body["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def predicted_tokens(answer):
    return int(answer.headers["x-warmpod-cached-tokens"])


def has_all_events(fleet):
    return not fleet.engine.has_published_after([rank["seq"] for rank in call(f"{fleet.admin}/v1/pods").body["pods"]])


def doctor(fleet, *flags):
    with warmpod("doctor", *fleet.options, *flags, "--json") as process:
        assert process.wait(300) == 0
        return json.loads(process.output())["pods"][0]


class TestTwoRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("sglang")
        adapters = [f"{name}={write_adapter(folder / name, seed)}" for seed, name in enumerate("ab")]
        flags = ["--page-size", PAGE_SIZE, "--enable-lora", "--lora-backend", "torch_native", "--lora-paths", *adapters]
        with Sglang(model := write_model(folder / "model"), *flags, ranks=2) as engine:  # noqa: SIM117
            with routed(engine.ready(), model) as fleet:
                yield fleet

    def test_predictions_equal_cached_tokens(self, fleet):
        dice = random.Random(1)

        def words(least, most):
            return " ".join(dice.choices(WORDS, k=dice.randint(least, most)))

        def new_chat():
            fields = {
                "model": dice.choice([MODEL, MODEL, "a", "b"]),
                "messages": [said("system", dice.choice(systems))],
            }
            fields |= dice.choice([{}, {}, {"cache_salt": "red"}, {"cache_salt": "blue"}])
            fields |= dice.choice([{}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}])
            return SimpleNamespace(fields=fields, has_parts=False, before=0)

        systems = [words(60, 110) for _ in range(3)]
        chats = [new_chat() for _ in range(9)]
        tally, wrong = Counter(), []
        for _ in range(REQUESTS):
            # Some chats are busy, and others rest long enough to be evicted.
            (slot,) = dice.choices(range(len(chats)), weights=[6, 6, 4, 4, 2, 2, 1, 1, 1])
            chat = chats[slot]
            parts = [{"type": "text", "text": words(5, 20)} for _ in range(2)] if dice.random() < 0.3 else None
            chat.fields["messages"].append(said("user", parts or words(5, 45)))
            wait_until(lambda: has_all_events(fleet), "the last answer's events")
            answer = call(fleet.url + CHAT, chat.fields | {"max_tokens": dice.choice([1, 2, 4, 12]), "temperature": 0})
            cached = cached_tokens(answer)
            if predicted_tokens(answer) != cached:
                wrong.append((predicted_tokens(answer), cached))
            tally["hits"] += cached > 0
            tally["hits under an adapter"] += cached > 0 and chat.fields["model"] != MODEL
            tally["hits under a salt"] += cached > 0 and "cache_salt" in chat.fields
            tally["hits with tools"] += cached > 0 and "tools" in chat.fields
            tally["hits with parts"] += cached > 0 and chat.has_parts
            tally["later turns that had lost pages"] += cached < chat.before // PAGE_SIZE * PAGE_SIZE
            chat.before, chat.has_parts = answer.body["usage"]["prompt_tokens"], chat.has_parts or bool(parts)
            chat.fields["messages"].append(said("assistant", answer.body["choices"][0]["message"]["content"] or ""))
            if chat.before > 400:
                chats[slot] = new_chat()

        print(f"\n{REQUESTS - len(wrong)} of {REQUESTS} predictions equal cached_tokens. Wrong: {wrong}\n{dict(tally)}")
        assert wrong == []
        assert min(tally.values()) >= 10
        ranks = call(f"{fleet.admin}/v1/pods").body["pods"]
        assert [(rank["engine"], rank["state"], rank["blocks"] > 0) for rank in ranks] == [
            ("sglang", "exact", True)
        ] * 2
        assert metric_sum(fleet.admin, 'warmpod_token_checks_total{result="match"}') > 0
        assert metric_sum(fleet.admin, 'warmpod_token_checks_total{result="mismatch"}') == 0

    def test_an_adapter_answers_to_the_name_that_is_listed(self, fleet):
        def text(url, model):
            body = {"model": model, "prompt": "The tide", "max_tokens": 8, "temperature": 0}
            return call(f"{url}/v1/completions", body).body["choices"][0]["text"]

        assert text(fleet.url, "a") == text(fleet.engine.url, f"{MODEL}:a") != text(fleet.url, MODEL)

    @pytest.mark.parametrize("route", ["/v1/messages", "/v1/responses"])
    def test_on_which_other_routes_it_applies_an_adapter(self, fleet, route):
        turns = [said("user", "an adapter on another route, " * 10)]
        body = {"messages": turns, "max_tokens": 1} if "messages" in route else {"input": turns, "max_output_tokens": 1}
        call(fleet.engine.url + route, body | {"model": f"{MODEL}:b", "cache_salt": route[4:]})
        wait_until(lambda: has_all_events(fleet))
        scored = [{"model": model, "messages": turns, "cache_salt": route[4:]} for model in ("b", MODEL)]
        hits = [call(f"{fleet.admin}/v1/score", each).body["pods"][0]["cached_tokens"] > 0 for each in scored]
        applies = sglang.Sglang().applies_adapters(route)
        assert hits == [applies, not applies]

    @pytest.mark.parametrize("fields", [{"echo": True}, {"n": 2}, {"prompt_logprobs": 1}], ids=str)
    def test_options_that_read_the_cache(self, fleet, fields):
        body = {"model": MODEL, "prompt": f"{fields} {'and the tide comes in, ' * 10}", "max_tokens": 1}
        call(f"{fleet.url}/v1/completions", body)
        wait_until(lambda: has_all_events(fleet))
        answer = call(f"{fleet.url}/v1/completions", body | fields)
        assert predicted_tokens(answer) == cached_tokens(answer) > 0

    def test_health_checks_generate_nothing(self, fleet):
        assert "GET /ready" in fleet.engine.output() and "GET /health" not in fleet.engine.output()

    def test_keys_share_nothing_on_the_messages_route(self, fleet):
        body = {"model": MODEL, "max_tokens": 1, "messages": [said("user", "a secret of one key, " * 20)]}
        with routed(fleet.engine, fleet.folder, "--salt-by-key") as salted:
            answers = [call(f"{salted.url}/v1/messages", body, {"x-api-key": key}) for key in ("one", "one", "two")]
        assert [bool(answer.body["usage"].get("cache_read_input_tokens")) for answer in answers] == [False, True, False]

    def test_the_doctor_finds_nothing(self, fleet):
        report = doctor(fleet, "--salt-by-key")
        assert (report["findings"], [probe["predicted_tokens"] for probe in report["probes"]]) == ([], [32, 32])
        assert list(report["salts"].values()) == ["honoured"] * 4


@pytest.mark.parametrize(
    ("architecture", "flags"), [(SLIDING_WINDOW, ()), (MAMBA, ("--max-mamba-cache-size", 40))], ids=["window", "mamba"]
)
def test_a_hybrid_model_is_estimated_from_above(tmp_path, architecture, flags):
    folder, dice = write_model(tmp_path / "model", architecture), random.Random(1)
    with Sglang(folder, "--page-size", 1, *flags) as engine, routed(engine.ready(), folder) as fleet:
        prompt = dice.choices(range(300, 9000), k=200)
        for length in (200, 200, 120, 60, 150, 200):
            body = {"model": MODEL, "prompt": prompt[:length] + dice.choices(range(300, 9000), k=9), "max_tokens": 1}
            wait_until(lambda: has_all_events(fleet))
            answer = call(f"{fleet.url}/v1/completions", body)
            assert predicted_tokens(answer) >= cached_tokens(answer)
        (pod,) = wait_until(lambda: [pod for pod in call(f"{fleet.admin}/v1/pods").body["pods"] if pod["blocks"]])
        assert (pod["state"], "upper bounds" in pod["cause"]) == ("estimated", True)
        findings = doctor(fleet)["findings"]
        assert [cause["code"] for finding in findings for cause in finding["causes"]] == ["hybrid-model"]


def test_adapters_are_loaded_on_demand(tmp_path):
    folder = write_model(tmp_path / "model")
    adapters = {name: write_adapter(tmp_path / name, seed) for seed, name in enumerate(["theirs", "a", "b", "c"])}
    flags = ["--page-size", PAGE_SIZE, "--enable-lora", "--lora-backend", "torch_native", "--max-loras-per-batch", 2]
    (key := tmp_path / "key").write_text("admin")
    with Sglang(folder, *flags, "--admin-api-key=admin", "--lora-paths", f"theirs={adapters.pop('theirs')}") as engine:
        options = "--tokenizer", f"{MODEL}={folder}", "--engine-api-key-file", key
        # SGLang never hits the pages of an adapter's earlier load, and no event says so.
        check_adapter_sources(engine.ready().url, adapters, *options, hit_after_reload=0)
