"""`--adapter-source` before a real vLLM server. `make test-vllm` runs this."""

import pytest

from tests.support.adapters import check_adapter_sources
from tests.support.processes import free_endpoint
from tests.vllm.servers import Vllm, write_adapter

pytestmark = pytest.mark.timeout(3600)


def test_adapters_are_loaded_on_demand(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    folders = {name: write_adapter(tmp_path / name, seed) for seed, name in enumerate(["theirs", "a", "b", "c"])}
    flags = ["--enable-prompt-tokens-details", "--enable-lora", "--max-lora-rank", 8, "--max-loras", 2]
    events = free_endpoint()
    with Vllm(*flags, "--lora-modules", f"theirs={folders.pop('theirs')}", events=events) as engine:
        check_adapter_sources(engine.ready().url, folders, "--events", events)
