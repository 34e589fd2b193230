"""What a checkpoint turns into, and how a bad one is refused."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import LAYOUTS, load_backend
from tests.support.processes import Process, free_address, warmpod
from warmpod_proto.runtime.errors import UsageError


def altered(source, tmp_path, config=None, tensors=None):
    folder = shutil.copytree(source, tmp_path / "model")
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | (config or {})))
    if tensors:
        save_file(tensors(load_file(source / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "prefix"), [("gemma3n", "model"), ("gemma3n-multimodal", "model.language_model")])
def test_sharing_layers_read_the_last_owner_of_their_type_and_allocate_nothing(models, name, prefix, layout):
    backend = load_backend(models / name, kv_layout=layout, cache_tokens=None, cache_mib=1)
    assert [layer.source for layer in backend.layout.layers] == [f"{prefix}.layers.{n}" for n in (0, 1, 2, 3, 2, 3, 2)]
    assert backend.layout.bytes_per_block(4) == 4 * (2 * 2 * 16 * 4) * 4
    assert backend.cache.num_blocks == 256
    assert [buffer.nbytes for buffer in backend.store.buffers.values()] == [2**18] * 4


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, 512),
        ({"cache_tokens": 103}, 100),
        ({"cache_tokens": 103, "max_model_len": 400}, 100),
        ({"max_model_len": 50}, 50),
        ({"kv_layout": "per-sequence", "max_sequences": 4}, 256),
    ],
)
def test_a_small_cache_lowers_max_model_len(models, options, limit):
    assert load_backend(models / "qwen3", **options).max_model_len == limit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 513}, "beyond the model's context of 512"),
        ({"cache_tokens": 3}, "does not hold one block of 4"),
        ({"cache_tokens": 10**15}, "no memory for a KV cache"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
        ({"device": "tpu"}, "cpu, cuda or cuda:N"),
    ],
)
def test_settings_that_cannot_be_met(models, options, message):
    with pytest.raises(UsageError, match=message):
        load_backend(models / "qwen3", **options)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel .* is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"num_key_value_heads": [2, 2]}, "lists 2 values for 3 layers"),
        ({"num_kv_heads": [2]}, "lists 1 values for 3 layers"),
        ({"num_key_value_heads": 3}, "no multiple"),
        ({"num_key_value_heads": [2, 1, 2]}, r"layers\.1\.self_attn\.k_proj\.weight' has the shape \[32, 48\]"),
        ({"model_type": "llama"}, "_norm.weight' has no place"),
        ({"tie_word_embeddings": False}, "no tensor 'lm_head.weight'"),
        ({"num_kv_shared_layers": 3}, "no earlier full_attention layer"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(models, tmp_path, config, message):
    with pytest.raises(UsageError, match=message):
        load_backend(altered(models / "qwen3", tmp_path, config))


def test_an_unexpected_prefix_is_named(models, tmp_path):
    def rename(tensors):
        return {name.replace("model.", "model.decoder.", 1): tensor for name, tensor in tensors.items()}

    with pytest.raises(UsageError, match=r"unexpected prefix 'model\.decoder\.'"):
        load_backend(altered(models / "gemma3n", tmp_path, tensors=rename))


def test_weights_that_are_not_floats_are_refused(models, tmp_path):
    folder = altered(models / "qwen3", tmp_path, tensors=lambda all: all | {"model.norm.weight": torch.ones(48).char()})
    with pytest.raises(UsageError, match=r"'model\.norm\.weight' has the type I8"):
        load_backend(folder)


def test_missing_files_are_named(models, tmp_path):
    folder = shutil.copytree(models / "qwen2", tmp_path / "model")
    shard = max(folder.glob("model-*.safetensors"))
    shard.unlink()
    for source, message in ((folder, shard.name), (tmp_path, "no config.json"), (tmp_path / "none", "no such folder")):
        with pytest.raises(UsageError, match=message):
            load_backend(source)


def test_without_torch_the_timed_back_end_runs_and_the_default_says_how_to_get_it():
    program = "import sys; sys.modules['torch'] = None; from warmpod.cli import main; main()"
    address = free_address()
    command = (sys.executable, "-c", program, "worker", "--listen", address, "--model", "./some-model")
    with Process(*command) as refused:
        assert refused.wait() == 2
        assert 'pip install ".[torch]"' in refused.output()
    with Process(*command, "--backend", "timed") as timed:
        timed.wait_for(f"http://{address}/health")
        with warmpod("worker", "--model", "demo", "--backend", "timed", "--listen", address) as second:
            assert second.wait() == 2
            assert second.output().count("\n") == 1
        assert timed.stop() == 0
