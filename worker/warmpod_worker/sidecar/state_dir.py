"""A rank's checkpoint on disk."""

import asyncio
import logging
import os
import tempfile
import time
from pathlib import Path

from warmpod_indexer.streams.state.snapshot import Snapshot, SnapshotError
from warmpod_indexer.streams.state.stream import Stream
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.logs import ThrottledLog

log = ThrottledLog(__name__)


def prepare(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to --state-dir {folder}: {error.strerror}") from None


class CheckpointFile:
    def __init__(self, folder: Path, stream: Stream) -> None:
        self._path = folder / f"rank-{stream.mirror.cache.rank}.snapshot"
        self._stream = stream
        self._saved: object = None

    def load(self) -> None:
        try:
            if not self._stream.restore(Snapshot.decode(self._path.read_bytes()), time.monotonic()):
                log.warning("%s is not used: only --engine-replay can prove that it still holds", self._path)
        except FileNotFoundError:
            logging.getLogger(__name__).info("There is no checkpoint at %s yet", self._path)
        except (OSError, SnapshotError) as error:
            log.warning("%s is not used: %s", self._path, error)

    async def save(self) -> None:
        mirror = self._stream.mirror
        if not self._stream.worth_saving or mirror.version == self._saved:
            return
        version = mirror.version
        try:
            await asyncio.to_thread(self._write, mirror.snapshot().encode())
        except OSError as error:
            log.warning("Cannot write %s, and going on without: %s", self._path, error.strerror)
        else:
            self._saved = version

    def _write(self, data: bytes) -> None:
        draft = self._path.with_suffix(".draft")
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
