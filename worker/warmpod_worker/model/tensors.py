"""One safetensors reader for a memory-mapped file and for a buffer. The library has one for each."""

import contextlib
import math
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import torch
from torch import Tensor

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LARGEST_HEADER = 100_000_000  # The format's own limit.
_Size = Annotated[int, msgspec.Meta(ge=0)]


class LoadError(ValueError):
    """Weights or their configuration cannot be used. The message names the file and, where there is one, the tensor."""


class _TensorHeader(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


class TensorFile:
    def __init__(self, content: bytes | bytearray | memoryview | mmap.mmap, label: str) -> None:
        self.label = label
        self._content = content
        header_size = int.from_bytes(content[:8], "little")
        self._data_start = 8 + header_size
        if header_size > _LARGEST_HEADER:
            raise LoadError(f"{label} is not a safetensors file")
        if self._data_start > len(content):
            raise LoadError(f"{label} is truncated: it ends within its header, after {len(content)} bytes")
        try:
            header = msgspec.json.decode(content[8 : self._data_start], type=dict[str, msgspec.Raw])
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{label} has no valid safetensors header: {error}") from None
        self._entries = {name: self._entry(name, raw) for name, raw in header.items() if name != "__metadata__"}
        end = 0
        for name, entry in sorted(self._entries.items(), key=lambda item: item[1].data_offsets):
            if entry.data_offsets[0] < end:
                raise self.error(name, "overlaps another")
            end = entry.data_offsets[1]
            if self._data_start + end > len(content):
                raise self.error(name, f"is truncated: the data ends after {len(content)} bytes")

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator["TensorFile"]:
        try:
            if not path.is_file():
                raise LoadError(f"there is no file {path}")
            with path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else None
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from None
        with mapped or contextlib.nullcontext(b"") as content:
            yield cls(content, str(path))

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A copy, so that the file may change or the buffer be wiped afterwards."""
        entry = self._entries[name]
        if entry.shape != shape:
            raise self.error(name, f"has the shape {list(entry.shape)}, where {list(shape)} is needed")
        if entry.dtype not in _DTYPES:
            raise self.error(name, f"has the type {entry.dtype[:20]}, and only {', '.join(_DTYPES)} are supported")
        start, end = (self._data_start + offset for offset in entry.data_offsets)
        if end - start != math.prod(shape) * _DTYPES[entry.dtype].itemsize:
            raise self.error(name, f"has {end - start} bytes, which do not fit its shape and type")
        raw = torch.empty(end - start, dtype=torch.uint8)
        with memoryview(self._content) as view:
            raw.numpy().data[:] = view[start:end]
        return raw.view(_DTYPES[entry.dtype]).view(shape)

    def error(self, name: str, fault: str) -> LoadError:
        return LoadError(f"in {self.label}, the tensor {name[:300]!r} {fault}")

    def _entry(self, name: str, raw: msgspec.Raw) -> _TensorHeader:
        try:
            entry = msgspec.json.decode(raw, type=_TensorHeader)
        except ValueError as error:
            raise self.error(name, f"is not described properly: {error}") from None
        if entry.data_offsets[0] > entry.data_offsets[1]:
            raise self.error(name, "ends before it starts")
        return entry


def read_small_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise LoadError(f"there is no file {path}")
        return path.read_bytes()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
