"""Real SGLang on the CPU, from the venv that `make sglang` builds, with tiny models whose weights are random."""

import contextlib
import json
import shutil
from pathlib import Path

import torch
import zmq
from safetensors.torch import save_file

from tests.support.calls import call
from tests.support.chats import smol_folder
from tests.support.processes import ProcessGroup, free_address, free_endpoint
from warmpod_proto.kv import framing
from warmpod_proto.runtime.addresses import Endpoint

SGLANG_PYTHON = Path(__file__).parents[2] / ".venv-sglang/bin/python"
MODEL = "tiny"
PAGE_SIZE = 16
_ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parent / "stand_ins"),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
}
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 49152,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
SLIDING_WINDOW = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "sliding_window": 32,
    "layer_types": ["sliding_attention", "full_attention"],
}
MAMBA = {"architectures": ["Lfm2ForCausalLM"], "model_type": "lfm2", "layer_types": ["conv", "full_attention"]}
# SmolLM2's own template leaves tools out.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Sglang(ProcessGroup):
    """A server with a cache of 1,024 tokens for each rank, so that a few chats evict each other."""

    def __init__(self, folder, *flags, ranks=1):
        self.id = free_address()
        self.url = f"http://{self.id}"
        events, replay = free_endpoint(ranks), free_endpoint(ranks)
        self._replay = Endpoint.parse(replay)
        config = {"publisher": "zmq", "endpoint": events, "replay_endpoint": replay, "bind": True}
        host, port = self.id.split(":")
        environment = dict(_ENVIRONMENT)
        if not (folder / "model.safetensors").exists():
            flags, environment["SKIP_ATTENTION"] = (*flags, "--load-format", "dummy"), "1"
        if ranks > 1:
            flags = (*flags, "--dp-size", ranks)
            environment["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, range(ranks)))
        super().__init__(
            *(SGLANG_PYTHON, "-m", "sglang.launch_server", "--host", host, "--port", port),
            *("--model-path", folder, "--served-model-name", MODEL, "--dtype", "bfloat16"),
            *("--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none"),
            *("--disable-overlap-schedule", "--sleep-on-idle", "--mem-fraction-static", 0.3),
            *("--max-total-tokens", 1024, "--context-length", 1000, "--max-running-requests", 8),
            *("--chunked-prefill-size", 128, "--enable-cache-report", "--enable-metrics"),
            *("--kv-events-config", json.dumps(config), *flags),
            env=environment,
        )

    def ready(self):
        return self.wait_for(f"{self.url}/ready", seconds=900)

    def has_published_after(self, seqs):
        """Whether any rank has a batch past its number in `seqs`. SGLang publishes only after it has answered."""
        for _ in range(2):
            call(f"{self.url}/server_info")  # Each scheduler answers this, so it has been idle between the two.
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(zmq.Context.instance().socket(zmq.DEALER)) for _ in seqs]
            for rank, (socket, seq) in enumerate(zip(sockets, seqs, strict=True)):
                socket.connect(str(self._replay.for_rank(rank)))
                socket.send_multipart(framing.replay_request(0 if seq is None else seq + 1))
            return any(framing.parse_replay(socket.recv_multipart()) for socket in sockets)


def write_model(folder, architecture=LLAMA):
    """A model with SmolLM2's tokenizer. Only the Llama has weights: the others' arithmetic needs a GPU."""
    folder.mkdir()
    shutil.copyfile(smol_folder() / "tokenizer.json", folder / "tokenizer.json")
    tokenizer = json.loads((smol_folder() / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"chat_template": TEMPLATE}))
    (folder / "config.json").write_text(json.dumps(_SHAPE | architecture))
    if architecture is LLAMA:
        save_file(_llama_weights(), folder / "model.safetensors")
    return folder


def _llama_weights():
    shapes = {"model.embed_tokens": (49152, 64), "lm_head": (49152, 64), "model.norm": (64,)}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.self_attn.{name}_proj": (64, 64) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.gate_proj": (128, 64), f"{layer}.mlp.up_proj": (128, 64)}
        shapes |= {f"{layer}.mlp.down_proj": (64, 128)}
        shapes |= {f"{layer}.input_layernorm": (64,), f"{layer}.post_attention_layernorm": (64,)}
    generator = torch.Generator().manual_seed(0)
    return {f"{name}.weight": torch.randn(shape, generator=generator).bfloat16() / 4 for name, shape in shapes.items()}


def write_adapter(folder, seed):
    """A random rank-8 LoRA in PEFT's format, strong enough to change what the model says."""
    folder.mkdir()
    generator, modules = torch.Generator().manual_seed(seed), ["q_proj", "k_proj", "v_proj", "o_proj"]
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{side}.weight": torch.randn(
            shape, generator=generator
        )
        for layer in range(2)
        for module in modules
        for side, shape in (("A", (8, 64)), ("B", (64, 8)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": modules, "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
