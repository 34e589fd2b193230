"""A model's `config.json`, in the forms that transformers 4 and 5 write."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from warmpod_worker.model.tensors import LoadError, read_small_file

_T = TypeVar("_T")
_Positive = Annotated[int, msgspec.Meta(gt=0)]
_PerLayer = _Positive | list[_Positive]
AttentionType = Literal["full_attention", "sliding_attention"]

# Older releases leave out the keys whose values are these.
_GEMMA3N = {
    "hidden_activation": "gelu_pytorch_tanh",
    "head_dim": 256,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "sliding_window": 512,
    "num_kv_shared_layers": 15,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
_DEFAULTS: dict[str, dict[str, Any]] = {"llama": {}, "qwen2": {}, "qwen3": {"head_dim": 128}, "gemma3n_text": _GEMMA3N}
_ALIASES = {"num_kv_heads": "num_key_value_heads", "num_query_heads": "num_attention_heads", "torch_dtype": "dtype"}


class Rope(msgspec.Struct, frozen=True):
    rope_theta: float
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    partial_rotary_factor: float = 1.0


class LayerConfig(NamedTuple):
    heads: int
    kv_heads: int
    intermediate_size: int
    attention_type: AttentionType
    window: int | None
    rope: Rope
    sparsity: float


class ModelConfig(msgspec.Struct):
    model_type: str
    vocab_size: _Positive
    hidden_size: _Positive
    num_hidden_layers: _Positive
    num_attention_heads: _PerLayer
    intermediate_size: _PerLayer
    num_key_value_heads: _PerLayer | None = None
    head_dim: _Positive | None = None
    max_position_embeddings: _Positive = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = None
    dtype: str | None = None

    rope_theta: float = 10_000.0
    rope_local_base_freq: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    layer_types: list[AttentionType] | None = None
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28

    num_kv_shared_layers: Annotated[int, msgspec.Meta(ge=0)] = 0
    final_logit_softcapping: float | None = None
    activation_sparsity_pattern: float | list[float] | None = None
    vocab_size_per_layer_input: _Positive = 262_144
    hidden_size_per_layer_input: _Positive = 256
    altup_num_inputs: _Positive = 4
    altup_active_idx: int = 0
    altup_correct_scale: bool = True
    laurel_rank: _Positive = 64

    @property
    def is_gemma(self) -> bool:
        return self.model_type == "gemma3n_text"

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.layer(0).heads

    @property
    def eos_ids(self) -> frozenset[int]:
        return frozenset([self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or ())

    def layer(self, index: int) -> LayerConfig:
        heads = self._of_layer("num_attention_heads", self.num_attention_heads, index)
        kv_heads = self._of_layer("num_key_value_heads", self.num_key_value_heads or heads, index)
        if heads % kv_heads:
            raise LoadError(f"layer {index} has {heads} heads, which is no multiple of its {kv_heads} KV heads")
        kind = self._attention_type(index)
        sparsity = self.activation_sparsity_pattern
        if sparsity is None:
            sparsity = 0.95 if self.is_gemma and index < 10 < self.num_hidden_layers else 0.0
        return LayerConfig(
            heads,
            kv_heads,
            self._of_layer("intermediate_size", self.intermediate_size, index),
            kind,
            self.sliding_window if kind == "sliding_attention" else None,
            self._rope(kind),
            self._of_layer("activation_sparsity_pattern", sparsity, index),
        )

    def _of_layer(self, key: str, value: _T | list[_T], index: int) -> _T:
        if not isinstance(value, list):
            return value
        if len(value) != self.num_hidden_layers:
            raise LoadError(f"{key} lists {len(value)} values for {self.num_hidden_layers} layers")
        return value[index]

    def _attention_type(self, index: int) -> AttentionType:
        if self.layer_types:
            return self._of_layer("layer_types", self.layer_types, index)
        slides = index % 5 != 4 if self.is_gemma else self.use_sliding_window and index >= self.max_window_layers
        return "sliding_attention" if slides else "full_attention"

    def _rope(self, kind: AttentionType) -> Rope:
        local = self.is_gemma and kind == "sliding_attention"
        stated = self.rope_parameters or {}
        stated = {
            "rope_theta": self.rope_local_base_freq if local else self.rope_theta,
            **(stated.get(kind) or stated),
            **({} if local else self.rope_scaling or {}),
        }
        rope = msgspec.convert({"rope_type": stated.get("type", "default")} | stated, Rope)
        if rope.rope_type not in ("default", "linear", "llama3") or rope.partial_rotary_factor != 1:
            raise LoadError(
                f"its rotary embedding ({rope.rope_type!r}) is not default, linear or llama3 on whole heads"
            )
        return rope


def read_config(path: Path) -> ModelConfig:
    content = read_small_file(path)
    try:
        stated = msgspec.json.decode(content, type=dict[str, Any])
        if stated.get("quantization_config"):
            raise LoadError("quantized weights are not supported")
        if stated.get("model_type") == "gemma3n":
            stated = stated | (stated.get("text_config") or {}) | {"model_type": "gemma3n_text"}
        model_type = str(stated.get("model_type"))
        if model_type not in _DEFAULTS:
            name = ", ".join(map(str, stated.get("architectures") or ["unnamed"]))
            raise LoadError(
                f"the architecture {name} (model_type {model_type!r}) is not supported. "
                "Supported: llama, qwen2, qwen3, gemma3n and gemma3n_text"
            )
        stated = _DEFAULTS[model_type] | {_ALIASES.get(key, key): value for key, value in stated.items()}
        stated["hidden_act"] = stated.get("hidden_activation") or stated.get("hidden_act", "silu")
        config = msgspec.convert(stated, ModelConfig)
        for index in range(config.num_hidden_layers):
            config.layer(index)
    except (ValueError, TypeError) as error:
        raise LoadError(f"{path.name}: {error}") from None
    return config
