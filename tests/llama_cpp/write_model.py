"""Writes a tiny Llama with random weights and SmolLM2's tokenizer as a GGUF file. Runs in llama.cpp's venv."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

WIDTH, LAYERS = 64, 2

folder, path = Path(sys.argv[1]), sys.argv[2]
tokenizer = json.loads((folder / "tokenizer.json").read_text())
tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
special = {token["content"] for token in tokenizer["added_tokens"]}
merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]

writer = gguf.GGUFWriter(path, "llama")
writer.add_context_length(2048)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(WIDTH)
writer.add_block_count(LAYERS)
writer.add_head_count(1)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
writer.add_token_merges(merges)
writer.add_bos_token_id(1)
writer.add_eos_token_id(2)
writer.add_add_bos_token(False)
writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])

random = np.random.default_rng(0)
embedding = random.standard_normal((len(tokens), WIDTH), np.float32)
output = random.standard_normal((len(tokens), WIDTH), np.float32)
# The model says only whole words, since the server refuses to send half a character.
output[[not (token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha()) for token in tokens]] = 0
writer.add_tensor("token_embd.weight", embedding)
writer.add_tensor("output.weight", output)
writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
for layer in range(LAYERS):
    for name in ("attn_norm", "ffn_norm"):
        writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.{layer}.{name}.weight", 0.1 * random.standard_normal((WIDTH, WIDTH), np.float32))
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
