"""Our logits beside those of transformers and peft, which `oracle.py` computed in their own venv."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import LAYOUTS, SMOLLM2, load_backend, logits_along
from warmpod_worker.backend import AdapterBuffer
from warmpod_worker.engine.sequence import Adapter

TINY = ("llama3", "llama-linear-rope", "qwen2", "qwen3", "gemma3n", "gemma3n-multimodal")
FIRST = 18


def expected(folder):
    saved = load_file(folder / "expected.safetensors")
    return saved["prompt"].tolist(), saved["logits"][FIRST - 1 :]


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TINY)
def test_tiny_models_match_transformers_in_chunks_and_from_the_cache(models, name, layout):
    backend = load_backend(models / name, kv_layout=layout)
    prompt, logits = expected(models / name)
    assert_close(logits_along(backend, prompt, FIRST, prefill_tokens=7)[0], logits)
    for warm in logits_along(backend, prompt, FIRST, [None, None]):
        assert_close(warm, logits)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "adapters"), [("llama3", "ab"), ("gemma3n", "a"), ("gemma3n-multimodal", "a")])
async def test_adapters_in_one_batch_with_the_base_match_peft(models, name, adapters, layout):
    folder = models / name
    backend = load_backend(folder, kv_layout=layout)
    loaded = [Adapter(each, number) for number, each in enumerate(adapters)]
    for adapter in loaded:
        await backend.load_adapter(adapter, folder / adapter.name)
    prompt, base = expected(folder)
    ours = logits_along(backend, prompt, FIRST, [*loaded, None])
    assert_close(ours.pop(), base)
    for logits, adapter in zip(ours, adapters, strict=True):
        assert_close(logits, expected(folder / adapter)[1])
        assert (logits - base).abs().max() > 0.1


async def test_smollm2_matches_transformers_and_with_an_adapter_from_memory_peft(models):
    backend, adapter, folder = load_backend(SMOLLM2), Adapter("a", 1), models / "real"
    files = (folder / "a/adapter_model.safetensors", folder / "a/adapter_config.json")
    await backend.load_adapter(adapter, AdapterBuffer(*(file.read_bytes() for file in files)))
    prompt, logits = expected(folder)
    base, adapted = logits_along(backend, prompt, FIRST, [None, adapter])
    assert base.dtype == backend.layout.dtype == torch.float32
    assert_close(base, logits, 3e-4)
    assert_close(adapted, expected(folder / "a")[1], 3e-4)


@pytest.mark.parametrize("name", ["llama3", "qwen2", "gemma3n"])
def test_configs_as_transformers_4_wrote_them_give_the_same_logits(models, tmp_path, name):
    folder = shutil.copytree(models / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    if name == "gemma3n":
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    else:
        config.pop("layer_types", None)
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = rope if name == "llama3" else None
    (folder / "config.json").write_text(json.dumps(config))
    prompt, logits = expected(folder)
    assert_close(logits_along(load_backend(folder), prompt, FIRST)[0], logits)


def test_the_plain_product_of_other_devices_matches_too(models):
    prompt, logits = expected(models / "qwen2")
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_close(logits_along(load_backend(models / "qwen2"), prompt, FIRST, prefill_tokens=7)[0], logits)


@pytest.mark.parametrize("name", ["qwen3", "gemma3n"])
def test_bfloat16_stays_near(models, name):
    prompt, logits = expected(models / name)
    (ours,) = logits_along(load_backend(models / name, dtype="bfloat16"), prompt, FIRST)
    assert 0 < (ours - logits).abs().mean() < 0.15 * logits.std()
