"""Llama and its variants: SmolLM2, Qwen2 (which adds biases) and Qwen3 (which norms queries and keys)."""

from torch import Tensor

from warmpod_worker.model.checkpoint import Checkpoint
from warmpod_worker.model.config import LayerConfig, ModelConfig
from warmpod_worker.model.kv_layout import KVLayout, LayerKV
from warmpod_worker.model.layers import Attention, GatedMlp, Norm, Vocabulary
from warmpod_worker.model.step import Step


class Llama:
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, layout: KVLayout) -> None:
        self._vocabulary = Vocabulary(checkpoint, config)
        self._layers = [
            _LlamaLayer(checkpoint, config, config.layer(index), kv) for index, kv in enumerate(layout.layers)
        ]

    def __call__(self, tokens: Tensor, step: Step, wanted: Tensor) -> Tensor:
        """The logits of the `wanted` rows."""
        hidden = self._vocabulary.embed(tokens)
        for layer in self._layers:
            hidden = layer(hidden, step)
        return self._vocabulary.logits(hidden[wanted])


class _LlamaLayer:
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, layer: LayerConfig, kv: LayerKV) -> None:
        self._attention_norm = Norm(checkpoint, f"{kv.name}.input_layernorm", config.hidden_size, config)
        self._attention = Attention(checkpoint, config, layer, kv)
        self._mlp_norm = Norm(checkpoint, f"{kv.name}.post_attention_layernorm", config.hidden_size, config)
        self._mlp = GatedMlp(checkpoint, f"{kv.name}.mlp", config, layer)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        hidden = hidden + self._attention(self._attention_norm(hidden), step)
        return hidden + self._mlp(self._mlp_norm(hidden), step)
