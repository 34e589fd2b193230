"""Child processes that never outlive the demo."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

import aiohttp

from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError

_PR_SET_PDEATHSIG = 1
_LAST_WORDS_BYTES = 2000


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def check_running(self) -> None:
        if self.process.poll() is not None:
            self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
            last_words = self.log.read().decode(errors="replace").strip().removeprefix("warmpod: ")
            raise UsageError(f"the {self.name} stopped: {last_words or f'status {self.process.returncode}'}")

    async def wait_for(self, session: aiohttp.ClientSession, url: str) -> None:
        """Has no deadline, since a worker may be downloading its model."""
        while True:
            self.check_running()
            try:
                async with session.get(url, timeout=aiohttp.ClientTimeout(total=2)) as response:
                    if response.status == 200:
                        return
            except (aiohttp.ClientError, TimeoutError):
                pass
            await asyncio.sleep(0.05)


@contextmanager
def child(command: str, arguments: Sequence[object], variables: Mapping[str, str] = {}) -> Iterator[Child]:
    """Runs `warmpod COMMAND`. It holds nothing worth draining, so it is killed on exit."""
    # The user's WARMPOD_* variables were meant for the demo, or for a real fleet.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARMPOD_")}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "warmpod", command, "--log-level", "warning", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**variables, **inherited},
            preexec_fn=_dies_with_parent(),
        )
        try:
            yield Child(command, process, log)
        finally:
            process.kill()
            process.wait()


def _dies_with_parent() -> Callable[[], object] | None:
    """On Linux, kills the child even if the demo dies of SIGKILL and runs no clean-up."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def free_addresses(count: int) -> list[Address]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [Address(*each.getsockname()) for each in sockets]
