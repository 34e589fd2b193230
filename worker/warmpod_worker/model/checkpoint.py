"""A model's tensors by name, whichever prefix its checkpoint puts before them."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from warmpod_worker.model.tensors import LoadError, TensorFile

# Longest first. A multimodal checkpoint nests its text model; a bare one has no wrapper at all.
TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.", "")
_LAYER = re.compile(r"(.*?)layers\.\d+\.")
_OTHER_MODALITY = re.compile(r"(model\.)?(vision_tower|audio_tower|embed_vision|embed_audio)\.")
# What some checkpoints hold and no forward pass reads: tables that we compute, and a tied head.
_REDUNDANT = re.compile(r".*rotary_emb\.inv_freq|(language_model\.)?lm_head\.weight")


def is_other_modality(name: str) -> bool:
    return _OTHER_MODALITY.match(name) is not None


class Checkpoint:
    def __init__(self, files: Iterable[TensorFile], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.projections: dict[str, tuple[int, int] | None] = {}
        """What an adapter may target, by name without the prefix: outputs and inputs, or None if it has no effect."""
        self._unread = {name: file for file in files for name in file if not is_other_modality(name)}
        self.prefix = self._find_prefix()

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise LoadError(f"the checkpoint has no tensor {name!r}")
        return self._unread.pop(name).read(name, shape).to(self.device, self.dtype)

    def skip(self, module: str) -> None:
        """Drops a module that the model does not run, if the checkpoint has it."""
        self.projections[module.removeprefix(self.prefix)] = None
        for suffix in ("weight", "bias"):
            self._unread.pop(f"{module}.{suffix}", None)

    def check_all_read(self) -> None:
        """A tensor that is left over belongs to some other architecture, whose output would be silently wrong."""
        for name, file in self._unread.items():
            if not _REDUNDANT.fullmatch(name):
                raise file.error(name, "has no place in this architecture")

    def _find_prefix(self) -> str:
        prefixes = {match[1]: name for name in self._unread if (match := _LAYER.match(name))}
        for prefix, name in prefixes.items():
            if prefix not in TEXT_PREFIXES:
                known = ", ".join(map(repr, TEXT_PREFIXES))
                raise self._unread[name].error(name, f"has the unexpected prefix {prefix!r}. Known: {known}")
        if len(prefixes) != 1:
            raise LoadError(f"the checkpoint's layers must have one prefix, and have {sorted(prefixes)}")
        return next(iter(prefixes))
