"""Gemma3n's text model.

A token has several residual streams (AltUp), held as [tokens, streams, hidden]. A layer computes one of them, and
predicts and corrects the others. Each layer also gets an embedding of the token that is its own.
"""

import math

import torch
from torch import Tensor

from warmpod_worker.model.checkpoint import Checkpoint
from warmpod_worker.model.config import LayerConfig, ModelConfig
from warmpod_worker.model.kv_layout import KVLayout, LayerKV
from warmpod_worker.model.layers import ACTIVATIONS, Attention, GatedMlp, Linear, Norm, Vocabulary
from warmpod_worker.model.step import Step

_HALF_ROOT = math.sqrt(0.5)


class Gemma3n:
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, layout: KVLayout) -> None:
        prefix, hidden, small = checkpoint.prefix, config.hidden_size, config.hidden_size_per_layer_input
        width, others = config.num_hidden_layers * small, range(config.altup_num_inputs - 1)
        self._vocabulary = Vocabulary(checkpoint, config)
        self._table = checkpoint.take(
            f"{prefix}embed_tokens_per_layer.weight", config.vocab_size_per_layer_input, width
        )
        self._to_layers = Linear(checkpoint, hidden, {f"{prefix}per_layer_model_projection": width})
        self._layer_norm = Norm(checkpoint, f"{prefix}per_layer_projection_norm", small, config)
        self._split = [Linear(checkpoint, hidden, {f"{prefix}altup_projections.{n}": hidden}) for n in others]
        self._join = [Linear(checkpoint, hidden, {f"{prefix}altup_unembed_projections.{n}": hidden}) for n in others]
        self._layers = [
            _Gemma3nLayer(checkpoint, config, config.layer(index), kv) for index, kv in enumerate(layout.layers)
        ]

    def __call__(self, tokens: Tensor, step: Step, wanted: Tensor) -> Tensor:
        """The logits of the `wanted` rows."""
        first = _times_root(self._vocabulary.embed(tokens))
        own_inputs = self._inputs_per_layer(tokens, first, step)
        streams = torch.stack([first, *(_as_large_as(first, split(first, step)) for split in self._split)], dim=1)
        for index, layer in enumerate(self._layers):
            streams = layer(streams, own_inputs[:, index], step)
        first, *others = streams.unbind(1)
        joined = [_as_large_as(first, join(other, step)) for join, other in zip(self._join, others, strict=True)]
        return self._vocabulary.logits(torch.stack([first, *joined]).mean(0)[wanted])

    def _inputs_per_layer(self, tokens: Tensor, embedded: Tensor, step: Step) -> Tensor:
        shape = (len(tokens), len(self._layers), -1)
        looked_up = _times_root(self._table[torch.where(tokens < len(self._table), tokens, 0)].view(shape))
        projected = self._to_layers(embedded, step) / math.sqrt(embedded.shape[-1])
        return (self._layer_norm(projected.view(shape)) + looked_up) * _HALF_ROOT


class _Gemma3nLayer:
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, layer: LayerConfig, kv: LayerKV) -> None:
        hidden, small, streams = config.hidden_size, config.hidden_size_per_layer_input, config.altup_num_inputs

        def norm(name: str) -> Norm:
            return Norm(checkpoint, f"{kv.name}.{name}", hidden, config)

        def linear(name: str, inputs: int, outputs: int) -> Linear:
            return Linear(checkpoint, inputs, {f"{kv.name}.{name}": outputs})

        self._config = config
        self._router_norm, self._router = norm("altup.router_norm"), linear("altup.modality_router", hidden, streams)
        self._prediction = linear("altup.prediction_coefs", streams, streams * streams)
        self._correction = linear("altup.correction_coefs", streams, streams)
        self._output_scale = checkpoint.take(f"{kv.name}.altup.correct_output_scale", hidden)
        self._input_norm = norm("input_layernorm")
        self._laurel_down = linear("laurel.linear_left", hidden, config.laurel_rank)
        self._laurel_up = linear("laurel.linear_right", config.laurel_rank, hidden)
        self._laurel_norm = norm("laurel.post_laurel_norm")
        self._attention = Attention(checkpoint, config, layer, kv)
        self._attention_norm = norm("post_attention_layernorm")
        self._mlp = GatedMlp(checkpoint, f"{kv.name}.mlp", config, layer)
        self._before_mlp, self._after_mlp = norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")
        self._input_gate = linear("per_layer_input_gate", hidden, small)
        self._input_up = linear("per_layer_projection", small, hidden)
        self._own_input_norm = norm("post_per_layer_input_norm")

    def __call__(self, streams: Tensor, own_input: Tensor, step: Step) -> Tensor:
        config, (tokens, count, _) = self._config, streams.shape
        mixture = self._prediction(self._route(streams[:, config.altup_active_idx], step), step)
        predicted = streams + mixture.view(tokens, count, count) @ streams
        guess = predicted[:, config.altup_active_idx]
        computed = self._compute(guess, step)
        gains = self._correction(self._route(computed, step), step) + 1
        streams = predicted + gains[:, :, None] * (computed - guess)[:, None]

        active = streams[:, config.altup_active_idx]
        active = active * self._output_scale if config.altup_correct_scale else active
        gated = ACTIVATIONS[config.hidden_act](self._input_gate(active, step)) * own_input
        streams[:, 1:] += self._own_input_norm(self._input_up(gated, step))[:, None]
        return streams

    def _compute(self, hidden: Tensor, step: Step) -> Tensor:
        normed = self._input_norm(hidden)
        low_rank = normed + self._laurel_norm(self._laurel_up(self._laurel_down(normed, step), step))
        hidden = (hidden + self._attention_norm(self._attention(normed, step)) + low_rank) * _HALF_ROOT
        return hidden + self._after_mlp(self._mlp(self._before_mlp(hidden), step))

    def _route(self, hidden: Tensor, step: Step) -> Tensor:
        return self._router(self._router_norm(hidden) / hidden.shape[-1], step).tanh()


def _times_root(embedded: Tensor) -> Tensor:
    """The factor is rounded to the weights' type first, as it was in training."""
    return embedded * embedded.new_tensor(math.sqrt(embedded.shape[-1]))


def _as_large_as(model: Tensor, x: Tensor) -> Tensor:
    wanted, actual = (each.square().mean(-1, keepdim=True) for each in (model, x))
    return x * wanted.sqrt() / actual.clamp(min=1e-5).sqrt()
