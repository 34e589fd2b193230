"""A file of lines that is bounded in size, and for which no caller ever waits."""

import asyncio
import contextlib
import os
import threading
from collections import Counter, deque
from pathlib import Path
from typing import Self

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__, interval=60.0)

_WRITE_SECONDS = 0.25
_LAST_WRITE_SECONDS = 2.0


class LineFile:
    """A full file becomes `NAME.1`. A line that the buffer or the disk has no room for is lost, and counted."""

    def __init__(self, path: Path, flag: str, file_bytes: int = 2**29, buffer_bytes: int = 2**24) -> None:
        self.lines = Counter({"written": 0, "slow_disk": 0, "write_failed": 0})
        self._path, self._file_bytes, self._buffer_bytes = path, file_bytes, buffer_bytes
        self._waiting: deque[bytes] = deque()
        # Each total has one thread that writes it, so no lock is needed.
        self._bytes_in = self._bytes_out = 0
        self._stopping = threading.Event()
        # A daemon, since a disk that hangs must not keep the process from ending.
        self._thread = threading.Thread(target=self._keep_writing, name=flag, daemon=True)
        try:
            self._file = self._open()
        except OSError as error:
            raise UsageError(f"cannot write {flag} {path}: {error.strerror}") from None

    async def __aenter__(self) -> Self:
        self._thread.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stopping.set()
        await asyncio.to_thread(self._thread.join, _LAST_WRITE_SECONDS)

    def write(self, line: bytes) -> None:
        if self._bytes_in - self._bytes_out + len(line) > self._buffer_bytes:
            self.lines["slow_disk"] += 1
            log.warning("lines are lost, since %s is not written fast enough", self._path)
        else:
            self._bytes_in += len(line)
            self._waiting.append(line)

    def _open(self) -> int:
        """Without O_NONBLOCK, a pipe that nobody reads would hang here."""
        file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        os.set_blocking(file, True)
        return file

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stopping.wait(_WRITE_SECONDS)
            if lines := [self._waiting.popleft() for _ in range(len(self._waiting))]:
                try:
                    self._append(b"\n".join([*lines, b""]))
                    self.lines["written"] += len(lines)
                except OSError as error:
                    self.lines["write_failed"] += len(lines)
                    log.warning("lines are lost, since %s cannot be written: %s", self._path, error.strerror)
                self._bytes_out += sum(map(len, lines))
        os.close(self._file)

    def _append(self, data: bytes) -> None:
        if self._path.is_file() and 0 < self._path.stat().st_size > self._file_bytes - len(data):
            (real := self._path.resolve()).replace(f"{real}.1")
        # The file may also have been moved or deleted by its user.
        if not (self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file))):
            before, self._file = self._file, self._open()
            os.close(before)
        size, rest = os.fstat(self._file).st_size, memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._file, rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, size)  # Half a line would spoil the next one too.
            raise
