"""Makes the `manager_*` recordings: seeded requests through vLLM's own cache manager, with no scheduler or model.

Run it in the venv that `make vllm` builds, with the folder to write to.
"""

import base64
import json
import lzma
import math
import random
import sys
from pathlib import Path

import msgspec
import torch
from vllm import SamplingParams
from vllm.distributed.kv_events import KVEventBatch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

VERSION, MODEL, PLACEHOLDER = "0.32.0", "model", 7
_HEADS = {"num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}


def full(size):
    return specs.FullAttentionSpec(block_size=size, **_HEADS)


def window(size, tokens):
    return specs.SlidingWindowSpec(block_size=size, sliding_window=tokens, **_HEADS)


# Groups, retention interval (None keeps every block), and tokens prefilled in one step.
CASES = {
    "media": ([full(16)], None, 40),
    "media_swa": ([window(16, 40), full(16)], 0, 48),
    "two_windows": ([window(16, 33), full(16), window(16, 80)], 64, 1000),
    "small_window_blocks": ([full(64), window(16, 40)], 0, 1000),
    "large_window_blocks": ([full(16), window(32, 50)], 0, 96),
}


def conversation(rng, earlier):
    """Adapter, salt and parts of a prompt that is new, or starts as a recent one does. A part is text or a picture."""
    adapter, salt, parts = rng.choice([None, None, "a"]), rng.choice([None, None, "s"]), []
    if earlier and rng.random() < 0.8:
        *names, parts = rng.choice(earlier[-6:])
        adapter, salt = names if rng.random() < 0.85 else (adapter, salt)
        parts = parts[: rng.choice([4, 6, 6])]
        if parts[1:] and rng.random() < 0.1:
            parts = [(f"{part[0]}'", part[1]) if isinstance(part, tuple) else part for part in parts]
    for _ in range(rng.randint(0 if parts else 3, 3)):
        length = rng.randint(5, 70)
        is_picture = rng.random() < 0.3
        parts = [*parts, (f"picture-{rng.random()}", length) if is_picture else rng.choices(range(10, 99), k=length)]
    return adapter, salt, parts


def record(groups, retention, step_tokens, rng):
    sizes = [group.block_size for group in groups]
    config = specs.KVCacheConfig(
        num_blocks=sum(1100 // size for size in sizes),
        kv_cache_tensors=[],
        kv_cache_groups=[specs.KVCacheGroupSpec([f"layer{number}"], group) for number, group in enumerate(groups)],
        prefix_cache_retention_interval=retention,
    )
    manager = KVCacheManager(config, 1024, math.lcm(*sizes), math.gcd(*sizes), enable_kv_cache_events=True)
    hasher, earlier, seq = get_request_block_hasher(math.gcd(*sizes), sha256), [], 0
    yield {"kind": "meta", "engine": "vllm", "version": VERSION, "how": "cache manager", "model": MODEL}
    for number in range(120):
        earlier.append(conversation(rng, earlier))
        (adapter, salt, parts), tokens, media = earlier[-1], [], []
        for part in parts:
            if isinstance(part, tuple):
                media.append((part[0], len(tokens), part[1]))
            tokens += [PLACEHOLDER] * part[1] if isinstance(part, tuple) else part
        request = Request(
            str(number),
            tokens,
            SamplingParams(),
            None,
            mm_features=[MultiModalFeatureSpec(None, "image", name, PlaceholderRange(*at)) for name, *at in media],
            lora_request=adapter and LoRARequest(adapter, 1, "/path"),
            cache_salt=salt,
            block_hasher=hasher,
        )
        blocks, hit, request.shared_prefix_boundary = manager.get_computed_blocks(request)
        probe = {"model": adapter or MODEL, "token_ids": tokens, "cache_salt": salt, "media": media}
        yield {"kind": "probe", **probe, "cached_tokens": hit}
        while (done := request.num_computed_tokens + hit) < len(tokens):
            new = min(step_tokens, len(tokens) - done)
            manager.new_step_starts()
            assert manager.allocate_slots(request, new, hit, blocks) is not None
            request.num_computed_tokens, hit, blocks = done + new, 0, None
            if events := manager.take_events():
                frames = b"", seq.to_bytes(8), msgspec.msgpack.encode(KVEventBatch(1e9 + seq, events, 0))
                yield {"kind": "frames", "frames": [base64.b64encode(frame).decode() for frame in frames]}
                seq += 1
        manager.free(request)


if __name__ == "__main__":
    init_none_hash(sha256)
    for name, case in CASES.items():
        lines = "".join(json.dumps(line) + "\n" for line in record(*case, random.Random(name)))
        Path(sys.argv[1], f"manager_{VERSION}_{name}.jsonl.xz").write_bytes(lzma.compress(lines.encode()))
