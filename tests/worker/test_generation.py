"""Output does not depend on how it was scheduled, or on the cache's layout."""

import json
import random
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from tests.support.models import LAYOUTS, generate, load_backend, logits_along, sequence
from warmpod_worker.engine.sequence import Sampling
from warmpod_worker.model.sampler import sample

HEADS, KV_HEADS, SIZE, HIDDEN, VOCABULARY = (4, 6, 6), (1, 3, 2), 8, 24, 272
OUTPUT = 11


@pytest.fixture(scope="module")
def varying(tmp_path_factory):
    """A Llama whose layers differ in their heads: its folder and its tensors."""
    shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}
    for index, (heads, kv_heads) in enumerate(zip(HEADS, KV_HEADS, strict=True)):
        layer = {"self_attn.q_proj": (heads * SIZE, HIDDEN), "self_attn.o_proj": (HIDDEN, heads * SIZE)}
        layer |= {f"self_attn.{name}_proj": (kv_heads * SIZE, HIDDEN) for name in "kv"}
        layer |= {f"mlp.{name}_proj": (HIDDEN, HIDDEN) for name in ("gate", "up", "down")}
        layer |= {f"{name}_layernorm": (HIDDEN,) for name in ("input", "post_attention")}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(1)
    tensors = {f"{name}.weight": torch.randn(shape) * 0.3 + ("norm" in name) for name, shape in shapes.items()}
    folder = tmp_path_factory.mktemp("varying")
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": HIDDEN}
    config |= {"num_hidden_layers": 3, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": SIZE}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, tensors


def plain_forward(tensors, tokens):
    """The textbook forward pass: no cache, no SDPA, and rotation by complex numbers."""

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * tensors[f"{name}.weight"]

    def project(x, name):
        return x @ tensors[f"{name}.weight"].T

    def rotate(x):
        angles = torch.arange(len(tokens))[:, None, None] * 1e4 ** (-torch.arange(0, SIZE, 2) / SIZE)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat((turned.real, turned.imag), -1)

    x = tensors["model.embed_tokens.weight"][tokens]
    future = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)
    for index, (heads, kv_heads) in enumerate(zip(HEADS, KV_HEADS, strict=True)):
        at = f"model.layers.{index}"
        normed = norm(x, f"{at}.input_layernorm")
        q, k, v = (project(normed, f"{at}.self_attn.{name}_proj").unflatten(1, (-1, SIZE)) for name in "qkv")
        k, v = (each.repeat_interleave(heads // kv_heads, 1) for each in (rotate(k), v))
        weights = (torch.einsum("qhd,khd->hqk", rotate(q), k) / SIZE**0.5 + future).softmax(-1)
        x = x + project(torch.einsum("hqk,khd->qhd", weights, v).flatten(1), f"{at}.self_attn.o_proj")
        gate, up = (
            project(norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp.{name}_proj") for name in ("gate", "up")
        )
        x = x + project(gate * gate.sigmoid() * up, f"{at}.mlp.down_proj")
    return project(norm(x, "model.norm"), "lm_head")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_varying_heads_match_a_plain_forward_pass(varying, layout):
    folder, tensors = varying
    backend, tokens = load_backend(folder, kv_layout=layout), random.Random(0).choices(range(VOCABULARY), k=30)
    for ours in logits_along(backend, tokens, 13, [None, None], prefill_tokens=5):
        torch.testing.assert_close(ours, plain_forward(tensors, tokens)[12:], atol=1e-4, rtol=1e-4)
    assert backend.layout.bytes_per_block(4) == 2 * sum(KV_HEADS) * SIZE * 4 * 4


def poisoned(folder, **options):
    """Fresh memory may hold anything, and must never be read."""
    backend = load_backend(folder, **options)
    for buffer in backend.store.buffers.values():
        buffer.fill_(torch.nan)
    return backend


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(temperature=0.8, top_p=0.9, seed=5)], ids=["greedy", "seeded"]
)
@pytest.mark.parametrize("name", ["qwen2", "gemma3n", "varying"])
def test_output_is_the_same_cold_warm_batched_chunked_and_preempted(models, varying, name, sampling):
    folder = varying[0] if name == "varying" else models / name
    shared = random.Random(2).choices(range(256), k=17)
    prompts = [shared[:length] for length in (3, 4, 5, 8, 9, 16, 17)] + [[*shared[:4], 1, 2, 3], [9]]

    def run(backend, prompts, **limits):
        sequences = [sequence(prompt, OUTPUT, sampling=sampling) for prompt in prompts]
        outputs, scheduler = generate(backend, sequences, **limits)
        return outputs, [each.cached_tokens for each in sequences], scheduler.preemptions

    cold, hits, _ = run(poisoned(folder, prefix_caching=False), prompts, max_sequences=1)
    assert not any(hits)
    assert len({token for output in cold for token in output}) > len(prompts)
    for layout in LAYOUTS:
        backend = poisoned(folder, kv_layout=layout, max_sequences=12)
        assert run(backend, prompts)[0] == cold
        warm, hits, _ = run(backend, prompts, max_sequences=1)
        assert (warm, hits) == (cold, [(len(prompt) - 1) // 4 * 4 for prompt in prompts])
        assert run(poisoned(folder, kv_layout=layout, max_sequences=3), prompts, prefill_tokens=3)[0] == cold
    preempted, _, preemptions = run(poisoned(folder, cache_tokens=36), prompts)
    assert preempted == cold
    assert preemptions > 0


def test_a_hit_is_read_from_the_cache_and_not_computed(models):
    backend, prompt = load_backend(models / "qwen3"), list(range(20))
    (honest,) = logits_along(backend, prompt, 20)
    for buffer in backend.store.buffers.values():
        buffer.zero_()
    assert not torch.allclose(logits_along(backend, prompt, 20)[0], honest, atol=1e-2)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
        ({"temperature": 1, "top_p": 0.7}, [0, 2 / 3, 1 / 3]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"temperature": 1e-9}, [0, 1, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(options, shares):
    draws = 1500
    sequences = [sequence([0], sampling=Sampling(seed=seed, **options)) for seed in range(draws)]
    counts = Counter(sample(torch.tensor([0.1, 0.6, 0.3]).log().expand(draws, 3), sequences))
    assert [counts[token] / draws for token in range(3)] == pytest.approx(shares, abs=0.035)
    assert set(counts) == {token for token, share in enumerate(shares) if share}
