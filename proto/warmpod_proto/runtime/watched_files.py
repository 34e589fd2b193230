"""Reads files, and notes which were read, so that a server can watch them for changes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

Contents = dict[Path, bytes | None]
"""What each file holds. None for one that cannot be read."""

_noted: ContextVar[Contents] = ContextVar("noted")
_pipes: dict[Path, bytes] = {}
_pinned: Contents = {}


def pin(contents: Contents) -> None:
    """From now on, this process takes these files' contents from here, and not from the disk."""
    _pinned.update(contents)


@contextmanager
def as_pinned(path: Path | str) -> Iterator[Path | str]:
    """A path with the file's pinned content, for a library that opens files itself."""
    if (content := _pinned.get(Path(path))) is None:
        yield path
        return
    with os.fdopen(os.memfd_create("pinned"), "wb", buffering=0) as file:
        file.write(content)
        yield f"/proc/self/fd/{file.fileno()}"


def read_bytes(path: Path) -> bytes:
    """Raises `OSError`. A pipe, as from a shell's `<(...)`, can be read only once, so its content is kept."""
    noted = _noted.get({})
    noted[path] = None
    if (content := _pinned.get(path, _pipes.get(path))) is None:
        content = path.read_bytes()
        if not path.is_file():
            _pipes[path] = content
    noted[path] = content
    return content


@contextmanager
def noting_reads() -> Iterator[Contents]:
    token = _noted.set({})
    try:
        yield _noted.get()
    finally:
        _noted.reset(token)


def contents_of(paths: Iterable[Path]) -> Contents:
    """Contents are compared, not times: Kubernetes swaps a symlink, and a file's own time may not change."""
    with noting_reads() as contents:
        for path in paths:
            with suppress(OSError):
                read_bytes(path)
    return contents


def is_cut_short(content: bytes | None, before: bytes | None) -> bool:
    """Whether a file is empty, or is its former self up to the middle of a line. Its start may well be valid."""
    if content is None or not before or not before.startswith(content):
        return False
    rest_of_line = before[len(content) :].partition(b"\n")[0]
    return not content or (not content.endswith(b"\n") and bool(rest_of_line.strip(b"\0\r\t ")))
