from types import SimpleNamespace

from warmpod_proto.runtime import logs


def test_repeats_are_held_back_and_counted(caplog, monkeypatch):
    log = logs.ThrottledLog("test", interval=10)
    for now, template in [(0, "gap at %d"), (1, "gap at %d"), (2, "flood at %d"), (9, "gap at %d"), (11, "gap at %d")]:
        monkeypatch.setattr(logs, "time", SimpleNamespace(monotonic=lambda now=now: now))
        log.warning(template, now)
    assert caplog.messages == ["gap at 0", "flood at 2", "gap at 11 (and 2 more like it)"]
