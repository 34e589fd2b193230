"""The product with a weight matrix, where nearly all the time goes."""

import torch
from torch import Tensor
from torch.nn import functional

_TYPICAL_ROWS = 16


class Matrix:
    """On x86 it calls oneDNN through private operators, as torch's compiler does. docs/worker.md has the gain."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, shared: bool = False) -> None:
        """A `shared` weight has other users, so it is not copied into oneDNN's own order."""
        self._onednn = _suits_onednn(weight)
        repack = self._onednn and not shared
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS) if repack else weight
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(0, len(self._weight))
        if not self._onednn:
            return functional.linear(x, self._weight, self._bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return product


def _suits_onednn(weight: Tensor) -> bool:
    # pyproject.toml bounds torch's version, and a test fails if these operators go or change.
    needed = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
    if not (weight.is_cpu and all(hasattr(torch.ops.mkldnn, name) for name in needed)):
        return False
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX") or not torch.backends.mkldnn.enabled:
        return False
    is_fast_bfloat16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(weight.dtype == torch.float32 or is_fast_bfloat16)
