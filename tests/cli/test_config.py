from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pytest

from warmpod.cli import command_options, load_settings
from warmpod.commands import COMMANDS, Command
from warmpod.config import Given
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Sample(Settings):
    listen: Annotated[Address, "Where."] = Address("127.0.0.1", 1)  # noqa: RUF009
    block_size: Annotated[int, "Tokens.", "positive"] = 16
    speed: Annotated[float, "Factor."] = 1.0
    model: Annotated[str | None, "Name."] = None
    policy: Annotated[Literal["fastest", "round-robin"], "Rule."] = "fastest"
    adapter: Annotated[tuple[str, ...], "Names."] = ()
    drain: Annotated[bool, "Whether."] = False
    folder: Annotated[Path | None, "Folder."] = None


class SampleCommand(Command):
    def settings_class(self):
        return Sample


@pytest.fixture
def load(tmp_path):
    def load(text, flags=None, **variables):
        path = tmp_path / "warmpod.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        given = {name: Given([value], f"--{name}") for name, value in (flags or {}).items()}
        return load_settings(SampleCommand("", "", ""), given, {"WARMPOD_CONFIG": str(path), **variables})[0]

    return load


def test_flags_beat_variables_which_beat_the_file(load):
    text = "model: file\nspeed: 2\nblock-size: 32\n"
    settings = load(text, {"model": "flag"}, WARMPOD_MODEL="variable", WARMPOD_SPEED="3")
    assert settings == Sample(model="flag", speed=3.0, block_size=32)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("# nothing\n---\n", {}),
        ("model:\n", {}),
        ("block_size: 32", {"block_size": 32}),
        ("block-size: 1e3", {"block_size": 1000}),
        ("model: 1.10", {"model": "1.10"}),
        ("model:\u00a0a\nadapter:\n\u00a0 - b", {"model": "a", "adapter": ("b",)}),
        ("model: no", {"model": "no"}),
        ("policy: Round_Robin", {"policy": "round-robin"}),
        ("adapter: |\n  # old\n  one  # note\n\n  - t#o\n", {"adapter": ("one", "t#o")}),
        ("model:\u00a0a".encode("utf-16"), {"model": "a"}),
        ("drain: yes", {"drain": True}),
        ("adapter: one", {"adapter": ("one",)}),
        ("adapter: [one, two]", {"adapter": ("one", "two")}),
        ("listen: '[::1]:80'", {"listen": Address("::1", 80)}),
        ("folder: ~/state", {"folder": Path.home() / "state"}),
        (b"\xef\xbb\xbfmodel: a\r\nspeed: 2\r\n", {"model": "a", "speed": 2.0}),
        ("model: é".encode("utf-16"), {"model": "é"}),
    ],
)
def test_values_are_read_as_typed(load, text, expected):
    assert load(text) == Sample(**expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: a\npolcy: fastest", "line 2: unknown key 'polcy'. Did you mean 'policy'?"),
        ("policy: fastets", "Did you mean 'fastest'?"),
        ("block-size: 8\nblock_size: 9", "line 2: 'block_size' is already set on line 1"),
        ("block-size: 0", "must be above 0"),
        ("block-size: 1.5", "expected a whole number"),
        ("speed: .nan", "expected a number"),
        ("speed: -1", "must be 0 or more"),
        ("drain: maybe", "expected true or false"),
        ("listen: 8080", "expected HOST:PORT"),
        ("model: [a, b]", "line 1, model: expected TEXT"),
        ("model: \u201ca\u201d", "curly quotes"),
        ("model:a", "a space after each colon"),
        ("model: a\n\tspeed: 2", "line 2: not valid YAML"),
        ("model: a\n---\nmodel: b", "expected one YAML document"),
        (b"model: \xe9", "is not UTF-8 or UTF-16"),
    ],
)
def test_a_mistake_is_named(load, text, cause):
    with pytest.raises(UsageError) as refusal:
        load(text)
    assert cause in str(refusal.value)


def test_a_variable_lists_values_with_spaces_and_is_named_when_wrong(load):
    assert load("", WARMPOD_ADAPTER="one two").adapter == ("one", "two")
    with pytest.raises(UsageError, match="WARMPOD_SPEED: expected a number"):
        load("", WARMPOD_SPEED="fast")


@pytest.mark.parametrize(
    ("text", "variable"),
    [
        ("pod: |\n  http://a:1, events=tcp://a:2\n  # http://c:1\n  http://b:1\n", ""),
        ("pod: >-\n  http://a:1,events=tcp://a:2\n  http://b:1\n", ""),
        ("pod: HTTP://a:1,Events=TCP://a:2, http://b:1,", ""),
        ("", "http://a:1, events=tcp://a:2 http://b:1"),
        ("", "http://a:1,events=tcp://a:2,http://b:1\r\n"),
    ],
)
def test_pods_are_listed_in_any_usual_way(tmp_path, text, variable):
    (path := tmp_path / "warmpod.yaml").write_text(f"log-level: INFO\n{text}")
    settings, logs = load_settings(COMMANDS["indexer"], {}, {"WARMPOD_CONFIG": str(path), "WARMPOD_POD": variable})
    assert [(pod.url, str(pod.events)) for pod in settings.pod] == [("http://a:1", "tcp://a:2"), ("http://b:1", "None")]
    assert logs.log_level == "info"


def test_variables_that_kubernetes_sets_for_services_are_ignored(load):
    assert load("", WARMPOD_ROUTER_PORT="tcp://10.0.0.1:80", WARMPOD_SERVICE_HOST="10.0.0.1") == Sample()


@pytest.mark.parametrize(
    ("text", "indexer"),
    [
        ("indexer: [a:1, b:1]\npod: http://c:1", None),
        ("indexer: a:1\nselector: app=vllm", None),
        ("indexer: a:1", "a:1"),
    ],
)
def test_score_takes_a_routers_file_but_not_its_indexer(tmp_path, text, indexer):
    (path := tmp_path / "warmpod.yaml").write_text(f"{text}\nadmin-token-file: token")
    settings, _ = load_settings(COMMANDS["score"], {}, {"WARMPOD_CONFIG": str(path)})
    assert (settings.indexer, settings.admin_token_file) == (indexer, Path("token"))


def test_every_other_key_that_score_shares_with_the_router_means_the_same():
    score, router = ({option.key for option in command_options(COMMANDS[name])} for name in ("score", "router"))
    assert score & router - set(COMMANDS["score"].unshared_keys) == {"admin-token-file", "log-level", "log-format"}
