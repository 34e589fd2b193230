"""Runs in the oracle's venv. Writes tiny random models and adapters, and the logits of transformers and peft."""

import json
import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

PROMPT_LENGTH = 45
COMMON = {
    "vocab_size": 272,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GEMMA3N = {
    "num_hidden_layers": 7,
    "num_kv_shared_layers": 3,
    "layer_types": [f"{'full' if kind == 'f' else 'sliding'}_attention" for kind in "sfsfsfs"],
    "sliding_window": 9,
    "head_dim": 16,
    "intermediate_size": [64, 32, 64, 48, 64, 64, 32],
    "activation_sparsity_pattern": [0.9, 0.6, 0.0, 0.0, 0.0, 0.0, 0.0],
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
}
CONFIGS = {
    "llama3": transformers.LlamaConfig(**COMMON, rope_parameters=LLAMA3_ROPE),
    "llama-linear-rope": transformers.LlamaConfig(
        **COMMON, rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}, mlp_bias=True
    ),
    "qwen2": transformers.Qwen2Config(**COMMON, use_sliding_window=True, sliding_window=7, max_window_layers=2),
    "qwen3": transformers.Qwen3Config(**COMMON, head_dim=16, tie_word_embeddings=True),
    "gemma3n": transformers.Gemma3nTextConfig(**COMMON | GEMMA3N),
}
ADAPTERS = {
    "llama3": {
        "a": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
        "b": {
            "r": 2,
            "lora_alpha": 3,
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"k_proj": 5},
            "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 7},
        },
    },
    "gemma3n": {"a": {"r": 3, "lora_alpha": 3, "target_modules": "all-linear"}},
}


def randomize(parameters):
    """The default initialization leaves biases, norms and lora_B at values that would hide a mistake."""
    for name, parameter in parameters:
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)


def save_logits(model, prompt, path):
    with torch.no_grad():
        save_file({"prompt": prompt, "logits": model.eval()(prompt[None]).logits[0].contiguous()}, path)


def save_adapters(base, folder, prompt, adapters):
    for name, options in adapters.items():
        model = get_peft_model(base, LoraConfig(**options))
        randomize((key, value) for key, value in model.named_parameters() if "lora_" in key)
        model.save_pretrained(folder / name)
        save_logits(model, prompt, folder / name / "expected.safetensors")
        base = model.unload()


def nest_gemma3n(text, nested):
    """The multimodal checkpoint's layout: a prefix, other towers, and unused K and V weights in sharing layers."""
    nested.mkdir()
    tensors = {
        key.replace("model.", "model.language_model.", 1): t for key, t in load_file(text / "model.safetensors").items()
    }
    tensors["model.language_model.layers.6.self_attn.k_proj.weight"] = torch.randn(32, 48)
    tensors["model.vision_tower.timm_model.layers.0.weight"] = torch.randn(2, 2)
    tensors["model.embed_audio.embedding.weight"] = torch.randn(2, 2)
    save_file(tensors, nested / "model.safetensors")
    config = {"model_type": "gemma3n", "text_config": json.loads((text / "config.json").read_text())}
    (nested / "config.json").write_text(json.dumps(config))
    for name in ("expected.safetensors", "a"):
        (nested / name).symlink_to(Path("..", text.name, name))


def main(root, real_model):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for name, config in CONFIGS.items():
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        randomize(model.named_parameters())
        model.save_pretrained(root / name, max_shard_size="100KB" if name == "qwen2" else "1GB")
        prompt = torch.randint(config.vocab_size, (PROMPT_LENGTH,))
        save_logits(model, prompt, root / name / "expected.safetensors")
        save_adapters(model, root / name, prompt, ADAPTERS.get(name, {}))
    nest_gemma3n(root / "gemma3n", root / "gemma3n-multimodal")

    folder = root / "real"
    folder.mkdir()
    text = "The harbour library opens at nine and closes at six. Members may borrow six books for three weeks, and"
    prompt = transformers.AutoTokenizer.from_pretrained(real_model)(text, return_tensors="pt").input_ids[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    save_logits(model, prompt, folder / "expected.safetensors")
    save_adapters(model, folder, prompt, {"a": {"r": 2, "lora_alpha": 1, "target_modules": ["v_proj", "down_proj"]}})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
