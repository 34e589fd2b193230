"""Real vLLM on the CPU, from the venv that `make vllm` builds."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.models import SMOLLM2
from tests.support.processes import ProcessGroup, free_address, free_port

VLLM_PYTHON = Path(__file__).parents[2] / ".venv-vllm/bin/python"
MAX_MODEL_LEN = 1024
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


class Vllm(ProcessGroup):
    """Unless `flags` say otherwise, its cache has 48 blocks of 32 tokens, so that a few chats evict each other."""

    def __init__(self, *flags, model=SMOLLM2, events=None, replay=None, env=None):
        self.id = free_address()
        self.url = f"http://{self.id}"
        host, port = self.id.split(":")
        if events:
            config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": events}
            config |= {"replay_endpoint": replay, "topic": f"kv@{self.id}@{model}"}
            flags = (*flags, "--kv-events-config", json.dumps(config))
        super().__init__(
            *(VLLM_PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model),
            *("--host", host, "--port", port),
            *("--dtype", "bfloat16", "--enforce-eager", "--block-size", 32, "--num-gpu-blocks-override", 48),
            *("--max-model-len", MAX_MODEL_LEN, "--max-num-seqs", 8, "--kv-cache-memory-bytes", 2**28, *flags),
            env=_ENVIRONMENT | (env or {}),
        )

    def ready(self):
        return self.wait_for(f"{self.url}/health", seconds=1200)


def with_nixl(role, *flags, connector="NixlConnector", **options):
    """A server for one role of a split request. Its transfers stay on loopback."""
    kind = {"prefill": "kv_producer", "decode": "kv_consumer"}[role]
    config = json.dumps({"kv_connector": connector, "kv_role": kind, "kv_buffer_device": "cpu"})
    env = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    return Vllm("--kv-transfer-config", config, *flags, env=env, **options)


def write_adapter(folder, seed):
    """A random rank-8 LoRA for SmolLM2-135M, in PEFT's format."""
    folder.mkdir()
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{side}.weight": 0.01
        * torch.randn(shape, generator=generator)
        for layer in range(30)
        for side, shape in (("A", (8, 576)), ("B", (576, 8)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
