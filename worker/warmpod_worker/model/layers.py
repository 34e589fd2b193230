"""The layers that the architectures share. They hold plain tensors, since nothing here is trained."""

from collections.abc import Callable
from functools import partial
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn import functional

from warmpod_worker.model.checkpoint import Checkpoint
from warmpod_worker.model.config import LayerConfig, ModelConfig
from warmpod_worker.model.kv_layout import LayerKV
from warmpod_worker.model.matrix import Matrix
from warmpod_worker.model.step import Step

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


class Linear:
    """One or more projections of the same input, fused into one product. Adapters still target each by its name."""

    def __init__(self, checkpoint: Checkpoint, inputs: int, outputs: dict[str, int]) -> None:
        weight = torch.cat([checkpoint.take(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        bias = None
        if any(f"{name}.bias" in checkpoint for name in outputs):
            bias = torch.cat([checkpoint.take(f"{name}.bias", size) for name, size in outputs.items()])
        self._matrix = Matrix(weight, bias)
        self._columns: dict[str, slice] = {}
        start = 0
        for name, size in outputs.items():
            target = name.removeprefix(checkpoint.prefix)
            checkpoint.projections[target] = (size, inputs)
            self._columns[target] = slice(start, start + size)
            start += size

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        output = self._matrix(x)
        for rows, adapter in step.adapters:
            for target, columns in self._columns.items():
                if low_rank := adapter.get(target):
                    output[:, columns].index_add_(0, rows, x[rows] @ low_rank.down.T @ low_rank.up.T)
        return output


class Norm:
    def __init__(self, checkpoint: Checkpoint, name: str, size: int, config: ModelConfig) -> None:
        self._weight = checkpoint.take(f"{name}.weight", size)
        self._epsilon = config.rms_norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x, self._weight.shape, self._weight, self._epsilon)


class Attention:
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, layer: LayerConfig, kv: LayerKV) -> None:
        name, size = f"{kv.name}.self_attn", kv.head_size
        self._config, self._layer, self._kv = config, layer, kv
        self._scale = 1.0 if config.is_gemma else size**-0.5
        outputs = {f"{name}.q_proj": layer.heads * size}
        if kv.shares:
            for unused in ("k_proj", "v_proj", "k_norm"):
                checkpoint.skip(f"{name}.{unused}")
        else:
            outputs |= {f"{name}.k_proj": kv.heads * size, f"{name}.v_proj": kv.heads * size}
        self._project = Linear(checkpoint, config.hidden_size, outputs)
        self._merge = Linear(checkpoint, layer.heads * size, {f"{name}.o_proj": config.hidden_size})
        normed = config.is_gemma or config.model_type == "qwen3"
        self._query_norm = Norm(checkpoint, f"{name}.q_norm", size, config) if normed else None
        self._key_norm = Norm(checkpoint, f"{name}.k_norm", size, config) if normed and not kv.shares else None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        heads, kv, rope = self._layer.heads, self._kv, self._layer.rope
        projected = self._project(x, step).view(len(x), -1, kv.head_size)
        queries, new = projected[:, :heads], None
        queries = step.rotate(self._query_norm(queries) if self._query_norm else queries, rope)
        if not kv.shares:
            keys, values = projected[:, heads:].chunk(2, dim=1)
            keys = step.rotate(self._key_norm(keys) if self._key_norm else keys, rope)
            if self._config.is_gemma:
                values = torch.rms_norm(values, (kv.head_size,), None, self._config.rms_norm_eps)
            new = torch.stack((keys, values), dim=1)
        return self._merge(step.store.attend(kv, queries, new, self._scale).flatten(1), step)


class GatedMlp:
    def __init__(self, checkpoint: Checkpoint, name: str, config: ModelConfig, layer: LayerConfig) -> None:
        hidden, size = config.hidden_size, layer.intermediate_size
        self._widen = Linear(checkpoint, hidden, {f"{name}.gate_proj": size, f"{name}.up_proj": size})
        self._narrow = Linear(checkpoint, size, {f"{name}.down_proj": hidden})
        self._activation = ACTIVATIONS[config.hidden_act]
        self._cutoff = NormalDist().inv_cdf(layer.sparsity) if 0 < layer.sparsity < 1 else None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        gate, up = self._widen(x, step).chunk(2, dim=-1)
        if self._cutoff is not None:
            # Gaussian top-k: keeps the values above a quantile of a fitted normal distribution.
            deviation, mean = torch.std_mean(gate, dim=-1, correction=0, keepdim=True)
            gate = (gate - (mean + deviation * self._cutoff)).relu()
        return self._narrow(self._activation(gate) * up, step)


class Vocabulary:
    """The token embedding and the output head."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        shape = (config.vocab_size, config.hidden_size)
        self._embedding = head = checkpoint.take(f"{checkpoint.prefix}embed_tokens.weight", *shape)
        if not config.tie_word_embeddings:
            nested = "language_model.lm_head.weight"
            head = checkpoint.take(nested if nested in checkpoint else "lm_head.weight", *shape)
        self._head = Matrix(head, shared=head is self._embedding)
        self._norm = Norm(checkpoint, f"{checkpoint.prefix}norm", config.hidden_size, config)
        self._cap = config.final_logit_softcapping

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(self._norm(hidden)).float()
        return (logits / self._cap).tanh() * self._cap if self._cap else logits
