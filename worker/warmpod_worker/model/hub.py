"""Finds a model's files, in a folder or on the Hub."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from warmpod_indexer.tokens.loading import is_path
from warmpod_proto.runtime.errors import UsageError
from warmpod_worker.model.config import ModelConfig, read_config
from warmpod_worker.model.tensors import LoadError, read_small_file


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class ModelFiles(NamedTuple):
    config: ModelConfig
    weights: list[Path]


def fetch_model(source: str) -> ModelFiles:
    """Blocks. An unsupported model is refused before its weights are downloaded."""
    try:
        return ModelFiles(read_config(_need(source, "config.json")), _weight_files(source))
    except LoadError as error:
        raise cannot_load(source, error) from None


def cannot_load(source: str, cause: Exception) -> UsageError:
    return UsageError(f"cannot load the model {source}: {str(cause).splitlines()[0]}")


def _weight_files(source: str) -> list[Path]:
    if single := _find(source, "model.safetensors"):
        return [single]
    if (index := _find(source, "model.safetensors.index.json")) is None:
        raise LoadError("it has no model.safetensors, whole or in shards")
    try:
        shards = msgspec.json.decode(read_small_file(index), type=_ShardIndex).weight_map.values()
    except msgspec.DecodeError as error:
        raise LoadError(f"{index.name}: {error}") from None
    return [_need(source, shard) for shard in sorted(set(shards))]


def _need(source: str, name: str) -> Path:
    if (path := _find(source, name)) is None:
        raise LoadError(f"it has no {name}")
    return path


def _find(source: str, name: str) -> Path | None:
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    if is_path(source):
        raise LoadError("there is no such folder")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        if isinstance(error, errors.EntryNotFoundError) and name != "config.json":
            return None
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise LoadError(f"it is no folder, and the Hub said: {cause}") from None
