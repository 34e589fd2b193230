"""Runs in the oracle's venv. Reads jobs from standard input, and prints what `transformers` makes of each."""

import json
import sys
from functools import cache

from transformers import AutoTokenizer

load = cache(lambda folder: AutoTokenizer.from_pretrained(folder, truncation_side="left"))


def run(folder, body):
    tokenizer = load(folder)
    if "prompt" in body:
        length = body.get("truncate_prompt_tokens")
        options = {"add_special_tokens": body.get("add_special_tokens", True), "max_length": length}
        return {"ids": tokenizer.encode(body["prompt"], truncation=length is not None, **options)}
    for message in body["messages"]:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    arguments = {"add_generation_prompt": True} | body.pop("chat_template_kwargs", {}) | body
    text = tokenizer.apply_chat_template(arguments.pop("messages"), tokenize=False, **arguments)
    return {"text": text, "ids": tokenizer.encode(text, add_special_tokens=False)}


json.dump([run(*job) for job in json.load(sys.stdin)], sys.stdout)
