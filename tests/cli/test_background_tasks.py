"""A server whose background task dies must not stay ready."""

import sys

import pytest

from tests.support.processes import Process, free_address, free_endpoint

PROGRAM = """
import asyncio, pathlib, pkgutil, sys
from warmpod.cli import main

owner, name, trigger = sys.argv[1:4]
del sys.argv[1:4]

async def fail(*_):
    while not pathlib.Path(trigger).exists():
        await asyncio.sleep(0.02)
    raise RuntimeError("a planted fault")

assert hasattr(pkgutil.resolve_name(owner), name)
setattr(pkgutil.resolve_name(owner), name, fail)
main()
"""
COMMANDS = {
    "indexer": "indexer --http {http} --grpc {other}",
    "router": "router --admin {http} --listen {other} --pod http://{absent} --indexer {absent}",
    "worker": "worker --model demo --backend timed --listen {http} --events tcp://{other} --replay {endpoint}",
    "sidecar": "sidecar --http {http} --engine http://{absent} --engine-events {endpoint} --events tcp://{other}",
}


@pytest.mark.parametrize(
    ("server", "owner", "task"),
    [
        ("indexer", "warmpod_indexer.streams.streams:Streams", "_keep_ticking"),
        ("router", "warmpod_indexer.client.replica:Replica", "_send_reports"),
        ("indexer", "warmpod_proto.runtime.reloader:Reloader", "run"),
        ("router", "warmpod_router.live.driver:Driver", "run"),
        ("worker", "warmpod_worker.worker:Worker", "_run"),
        ("worker", "warmpod_proto.kv.publisher:Publisher", "_serve_replay"),
        ("sidecar", "warmpod_worker.sidecar.server", "_keep_ticking"),
    ],
)
def test_the_server_logs_the_error_and_exits(tmp_path, server, owner, task):
    http, trigger = free_address(), tmp_path / "fail"
    words = COMMANDS[server].format(http=http, other=free_address(), absent=free_address(), endpoint=free_endpoint())
    with Process(sys.executable, "-c", PROGRAM, owner, task, trigger, *words.split()) as process:
        process.wait_for(f"http://{http}/{'health' if server == 'worker' else 'healthz'}")
        trigger.touch()
        assert process.wait() == 1
        assert "Stopping, since a background task failed" in process.output()
        assert "RuntimeError: a planted fault" in process.output()
