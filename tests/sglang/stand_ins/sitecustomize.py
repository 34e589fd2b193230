"""Lets SGLang's GPU build start on a CPU. Its routes, rendering, scheduler, radix cache and events stay its own.

Python imports this module at start, so it also reaches the workers that SGLang spawns.
"""

import functools
import importlib.abc
import importlib.util
import os
import sys
import types

GPU_PACKAGES = ("triton", "sgl_kernel", "torchvision")
NEEDS_TORCHVISION = "sglang.srt.multimodal.exact_gpu_image_preprocess"


class Anything(type):
    """A class that can be subclassed, indexed, called, and used as a decorator with or without arguments."""

    def __getattr__(cls, name):
        return attribute(name)

    def __getitem__(cls, _):
        return cls

    def __iter__(cls):
        return iter(())

    def __call__(cls, *args, **kwargs):
        if "made_up" not in vars(cls):  # One of SGLang's own subclasses.
            return super().__call__(*args, **kwargs)
        return cls


def no_driver(*_):
    raise RuntimeError("there is no GPU")  # This is how SGLang learns that it runs on a CPU.


REAL = {
    "__version__": "3.6.0",
    "cdiv": lambda a, b: -(-a // b),
    "next_power_of_2": lambda n: 1 << max(n - 1, 0).bit_length(),
    "get_current_target": no_driver,
}


class Constexpr:
    def __new__(cls, value):
        return value


def attribute(name):
    if name in REAL:
        return REAL[name]
    if name.startswith("__"):
        raise AttributeError(name)
    return Constexpr if name == "constexpr" else Anything(name, (), {"made_up": True})


class MadeUpModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        package = name.partition(".")[0]
        if name == NEEDS_TORCHVISION or (package in GPU_PACKAGES and (name != package or asked_by_sglang())):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        module = types.ModuleType(spec.name)
        module.__getattr__ = attribute
        return module

    def exec_module(self, module):
        pass


def asked_by_sglang():
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("sglang")


def drop_pinned_memory(torch):
    def unpinned(make):
        return functools.wraps(make)(lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs))

    for name in ("tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor, *_: tensor


def skip_attention():
    """Hybrid models' arithmetic needs GPU kernels. Their caches work without it."""
    import torch

    class Kernels:
        def __getattr__(self, name):
            if name.endswith("_cpu"):
                return no_driver
            raise AttributeError(name)

    torch.ops.sgl_kernel = Kernels()
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.models.lfm2 import Lfm2ShortConv

    def write_zeros(self, query, output, *args, **kwargs):
        return output.zero_()

    TorchNativeAttnBackend._run_sdpa_forward_extend = TorchNativeAttnBackend._run_sdpa_forward_decode = write_zeros
    Lfm2ShortConv.forward = lambda self, hidden_states, *args, **kwargs: hidden_states


def install():
    import torch
    import torch._dynamo
    import transformers.utils
    from torch.utils._triton import has_triton, has_triton_package

    # These remember their first answer, so they must be asked before the made-up packages exist.
    assert not (has_triton_package() or has_triton() or transformers.utils.is_torchvision_available())
    drop_pinned_memory(torch)
    sys.meta_path.insert(0, MadeUpModules())
    if os.environ.get("SKIP_ATTENTION"):
        skip_attention()


# SGLang renders /metrics in a helper process with a short deadline, which importing torch would miss.
if {"sglang.launch_server", "--multiprocessing-fork"} & set(sys.orig_argv):
    install()
