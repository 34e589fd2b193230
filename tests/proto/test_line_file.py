import os
import sys
from pathlib import Path

import pytest

from tests.support.processes import Process
from tests.support.scripted_pods import eventually
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.line_file import LineFile


async def test_a_full_file_is_set_aside_and_a_deleted_one_is_made_again(tmp_path):
    path = tmp_path / "lines"
    async with LineFile(path, "--lines", file_bytes=10) as file:
        for count, line in enumerate((b"first", b"second", b"third"), 1):
            file.write(line)
            await eventually(lambda count=count: file.lines["written"] == count)
        assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {
            "lines": "third\n",
            "lines.1": "second\n",
        }
        path.unlink()
        file.write(b"last")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("last\n", 0o600)


async def test_a_disk_that_hangs_loses_lines_and_keeps_no_caller_waiting(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    async with LineFile(path, "--lines", buffer_bytes=2**20) as file:
        for _ in range(20):
            file.write(b"x" * 2**17)
        assert file.lines["slow_disk"] == 12
    os.close(reader)


def test_a_disk_that_fills_up_is_left_with_whole_lines(tmp_path):
    program = """
import asyncio, pathlib, resource, sys
from warmpod_proto.runtime.line_file import LineFile

async def main():
    for _ in range(2):
        async with LineFile(pathlib.Path(sys.argv[1]), "--lines") as file:
            file.write(b"x" * 3000)
    print(dict(file.lines))

resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
asyncio.run(main())
"""
    with Process(sys.executable, "-c", program, tmp_path / "lines") as process:
        assert process.wait() == 0
        assert "'write_failed': 1" in process.output()
    assert (tmp_path / "lines").read_bytes() == b"x" * 3000 + b"\n"


def test_a_missing_folder_is_named_at_start():
    with pytest.raises(UsageError, match="cannot write --lines /no/such/file: No such file"):
        LineFile(Path("/no/such/file"), "--lines")
