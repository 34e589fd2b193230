import pytest

from warmpod_indexer.streams import streams


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(streams, "_PROBE_SECONDS", 0.2)
    monkeypatch.setattr(streams, "_TICK_SECONDS", 0.05)
