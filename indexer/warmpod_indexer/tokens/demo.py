"""The built-in `demo` model: one token a byte, and a ChatML template. It needs no file and no network."""

import json

from tokenizers import Tokenizer

from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.template import ChatTemplate, ChatTemplates

DEMO_MODEL = "demo"
_START, _END = 256, 257
_TEMPLATE = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def demo_tokenizer() -> ModelTokenizer:
    """Ids 0 to 255 are the bytes of the UTF-8 text. 256 opens a message and 257 ends it."""
    # Byte-level vocabularies spell each unprintable byte as a letter from U+0100 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    unprintable = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(unprintable)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    description = {
        "version": "1.0",
        "added_tokens": [
            {"id": _START, "content": "<|im_start|>", **flags},
            {"id": _END, "content": "<|im_end|>", **flags},
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    compiled = Tokenizer.from_str(json.dumps(description)).compile()
    return ModelTokenizer(
        compiled, ChatTemplates({"default": ChatTemplate(_TEMPLATE, {})}), [_END], fingerprint=DEMO_MODEL
    )
