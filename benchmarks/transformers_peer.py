"""Runs in the oracle's venv. Answers each line of JSON, a batch of prompts and an output length, with `generate`."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, logging

logging.disable_progress_bar()
torch.set_num_threads(1)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).eval()
for line in sys.stdin:
    prompts, length = json.loads(line)
    tokens = torch.tensor(prompts)
    options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False, "pad_token_id": 0}
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    print(output[:, tokens.shape[1] :].numel(), flush=True)
