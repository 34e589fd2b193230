"""Reads a LoRA adapter in PEFT's format, from a folder or from memory."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import torch

from warmpod_worker.backend import ADAPTER_FILES, AdapterBuffer, AdapterSource
from warmpod_worker.model.checkpoint import TEXT_PREFIXES, is_other_modality
from warmpod_worker.model.step import AdapterWeights, LowRank
from warmpod_worker.model.tensors import LoadError, TensorFile, read_small_file

Projections = Mapping[str, tuple[int, int] | None]

_TENSOR = re.compile(r"(?P<module>.+)\.lora_(?P<half>[AB])(\.default)?\.weight")
_Rank = Annotated[int, msgspec.Meta(gt=0)]
# Each of these makes PEFT compute something other than a plain low-rank sum.
_VARIANTS = ("use_dora", "use_qalora", "lora_bias", "alora_invocation_tokens", "layer_replication", "target_parameters")
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


class _Config(msgspec.Struct):
    r: _Rank
    lora_alpha: float
    peft_type: str = "LORA"
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None


def read_adapter(
    source: AdapterSource, projections: Projections, dtype: torch.dtype, device: torch.device
) -> AdapterWeights:
    if isinstance(source, AdapterBuffer):
        config = _parse_config(source.config, f"the config of {source.label}")
        return _read_weights(TensorFile(source.weights, source.label), config, projections, dtype, device)
    config_path, weights_path = (source / name for name in ADAPTER_FILES)
    config = _parse_config(read_small_file(config_path), str(config_path))
    with TensorFile.open(weights_path) as file:
        return _read_weights(file, config, projections, dtype, device)


def _parse_config(content: bytes | str | Mapping[str, Any], label: str) -> _Config:
    try:
        stated = content if isinstance(content, Mapping) else msgspec.json.decode(content, type=dict[str, Any])
        if stated.get("peft_type", "LORA") != "LORA":
            raise ValueError(f"its peft_type is {stated['peft_type']!r}, and only LORA is supported")
        for variant in _VARIANTS:
            if stated.get(variant):
                raise ValueError(f"{variant} is not supported")
        if str(stated.get("init_lora_weights")).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
            raise ValueError("its init_lora_weights changes the base model; convert it to plain LoRA with PEFT")
        config = msgspec.convert(stated, _Config)
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            re.compile(_whole_name(pattern))
    except (ValueError, RecursionError, re.error) as error:
        raise LoadError(f"{label}: {error}") from None
    return config


def _read_weights(
    file: TensorFile, config: _Config, projections: Projections, dtype: torch.dtype, device: torch.device
) -> AdapterWeights:
    weights = {}
    for module, names in _pairs(file).items():
        target = next(module.removeprefix(prefix) for prefix in TEXT_PREFIXES if module.startswith(prefix))
        name = next(iter(names.values()))
        if target not in projections:
            raise file.error(name, "targets no projection of this model that an adapter can change")
        if (shape := projections[target]) is None:
            continue
        if len(names) != 2:
            raise file.error(name, "lacks its other half: lora_A and lora_B come in pairs")
        rank = int(_for_module(config.rank_pattern, module, config.r))
        alpha = _for_module(config.alpha_pattern, module, config.lora_alpha)
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        down, up = file.read(names["A"], (rank, shape[1])), file.read(names["B"], (shape[0], rank)).float() * scale
        weights[target] = LowRank(down.to(device, dtype), up.to(device, dtype))
        for half, tensor in zip("AB", weights[target], strict=True):
            if not tensor.isfinite().all():
                raise file.error(names[half], "holds NaN or infinity")
    if not weights:
        raise LoadError(f"{file.label} has no LoRA tensor for this model")
    return weights


def _pairs(file: TensorFile) -> dict[str, dict[str, str]]:
    """For each module of the text model, the names of its tensors A and B."""
    pairs: dict[str, dict[str, str]] = {}
    for name in file:
        inner = name.removeprefix("base_model.model.")
        if is_other_modality(inner):
            continue
        if (match := _TENSOR.fullmatch(inner)) is None:
            raise file.error(
                name, "is no lora_A or lora_B weight; embeddings, biases and saved modules are unsupported"
            )
        pairs.setdefault(match["module"], {})[match["half"]] = name
    return pairs


def _for_module(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    matching = (value for pattern, value in (patterns or {}).items() if re.fullmatch(_whole_name(pattern), module))
    return next(matching, default)


def _whole_name(pattern: str) -> str:
    return rf"(.*\.)?({pattern})"
