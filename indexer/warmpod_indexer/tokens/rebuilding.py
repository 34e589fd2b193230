"""The splitting rules that `transformers` puts in place of those in tokenizer.json.

`transformers` 5 keeps only the vocabulary of that file if the config names a class of its own, and builds the steps
before it afresh. For two classes, popular files say something else: SmolLM2's splits digits off, and those of
Llama 2's family put a space after every special token.
"""

import json
from typing import Any

# For other types of model, `transformers` distrusts the class that the config names.
_TYPES_BY_CLASS = {"GPT2Tokenizer": (None, "llama", "gpt2", "phi"), "LlamaTokenizer": (None, "llama")}


def as_transformers_loads_it(text: str, config: dict[str, Any], model_type: str | None) -> str:
    """`text` is tokenizer.json, and `config` is tokenizer_config.json."""
    named = str(config.get("tokenizer_class")).removesuffix("Fast")
    if model_type not in _TYPES_BY_CLASS.get(named, ()) or "auto_map" in config:
        return text
    description, prefix_space = json.loads(text), config.get("add_prefix_space")
    if named == "GPT2Tokenizer":
        step = {"type": "ByteLevel", "add_prefix_space": bool(prefix_space), "trim_offsets": True, "use_regex": True}
    elif description["model"].get("byte_fallback"):
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        step = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}
    else:
        return text
    return json.dumps(description | {"normalizer": None, "pre_tokenizer": step})
