import dataclasses

import pytest

from warmpod_proto.runtime.errors import UsageError
from warmpod_router.settings import RouterSettings
from warmpod_router.tenants.directory import TenantDirectory
from warmpod_router.tenants.file import Tenant, read_tenants

CLEAN = """\
tenants:
  chat: {priority: 10}
  batch: {weight: 2, max-in-flight: 500, tokens-per-minute: 2000000, models: [qwen, llama], isolate-cache: true}
"""
TYPED = """\
---
# Who may use the fleet
x-limits: &limits
  Max_In_Flight: "500"
  weight: 9
Tenants:

  chat:   # people
    priority: +10
    models:
  batch:
    <<: *limits
    weight: 2.0
    tokens-per-minute: 2_000_000
    models: qwen, llama
    isolate-cache: Yes
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "tenants.yaml").write_bytes(text.encode(encoding))
    return [dataclasses.replace(tenant, line=0) for tenant in read_tenants(tmp_path / "tenants.yaml").values()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [CLEAN, TYPED, TYPED.replace("\n", "\r\n")], ids=["clean", "typed", "Windows"])
def test_a_file_as_people_type_it(tmp_path, text, encoding):
    limits = {"max_in_flight": 500, "tokens_per_minute": 2_000_000, "models": frozenset(["qwen", "llama"])}
    batch = Tenant(name="batch", weight=2, isolate_cache=True, **limits)
    assert read(tmp_path, text, encoding) == [Tenant(name="chat", priority=10), batch]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no tenant"),
        ("chat: {priority: 1}", "line 1: unknown key 'chat'"),
        ("tenants: [chat]", "line 1: expected a name"),
        ("tenants:\n  chat:\n  chat:", "line 3: 'chat' is already set on line 2"),
        ("tenants:\n  chat:\n    prio: 1", "line 3: unknown field 'prio'"),
        ("tenants:\n  chat:\n    priority:1", "line 3: expected fields"),
        ("tenants:\n  chat:\n  priority: 1", "line 3: expected fields"),
        ("tenants:\n  chat:\n    priority: high", "line 3: priority of 'chat': expected a whole number"),
        ("tenants:\n  chat: {weight: 0}", "line 2: weight of 'chat'"),
        ("tenants:\n  chat: {weight: .nan}", "line 2: weight of 'chat'"),
        ("tenants:\n  chat: {max-in-flight: -1}", "line 2: max-in-flight"),
        ("tenants:\n  chat: {tokens-per-minute: 2,000,000}", "line 2: '000' is already set"),
        ("tenants:\n  chat: {models: []}", "line 2: models of 'chat': an empty list"),
        ("tenants:\n  chat: {isolate-cache: maybe}", "expected true or false"),
        ("tenants:\n\tchat:", "line 2: not valid YAML"),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_cause(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("key_file", "cause"),
    [("two", r"line 3: key 2 in .*two is shared by the tenants 'chat' and 'batch'"), ("none", "line 3: the key-file")],
)
def test_a_shared_or_missing_key_is_refused_and_not_quoted(tmp_path, key_file, cause):
    (tmp_path / "one").write_text("hunter2")
    (tmp_path / "two").write_text("own\nhunter2")
    read(tmp_path, f"tenants:\n  chat: {{key-file: one}}\n  batch: {{key-file: {key_file}}}")
    with pytest.raises(UsageError, match=cause) as refusal:
        TenantDirectory(RouterSettings(tenants_file=tmp_path / "tenants.yaml"))
    assert "hunter2" not in str(refusal.value)
