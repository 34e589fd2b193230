"""Stand-in ids for a prompt that cannot be tokenized.

Four bytes of text make one id, which is about what a token holds. Keys chain over these as over real tokens, so the
turns of a conversation share a prefix. A high bit keeps them from matching any engine's block.
"""

from array import array
from collections.abc import Iterator

import msgspec
from xxhash import xxh3_64_hexdigest

from warmpod_indexer.prompt import TokenIds
from warmpod_indexer.tokens.conversation import BILLING_HEADER
from warmpod_indexer.tokens.json_limits import text_pieces
from warmpod_indexer.tokens.request import InferenceRequest

# In the order in which templates print them.
_PROMPT_FIELDS = ("tools", "documents", "instructions", "system", "messages", "input")
# Clients move cache marks from turn to turn, and write one text either as a string or as a typed part.
_IGNORED_KEYS = ("cache_control", "type")
_MEDIA_KEYS = ("url", "image_url", "data", "file_data")
# Sorting holds the interpreter from start to end.
_MAX_SORTED_KEYS = 10_000
_NO_TOKEN = (1 << 62).to_bytes(8, "little")


def prompt_texts(request: InferenceRequest) -> Iterator[str]:
    """The texts that go into the prompt, with a digest in place of each picture, clip or sound."""
    return _texts([*request.prompts[:1], *map(request.fields.get, _PROMPT_FIELDS)])


def estimated_tokens(request: InferenceRequest, limit: int) -> TokenIds:
    text = bytearray()
    for piece in prompt_texts(request):
        text += piece[: 4 * limit - len(text)].encode() + b"\n"
        if len(text) > 4 * limit:
            break
    del text[min(len(text) - 1, 4 * limit) :]
    count = len(text) // 4
    ids = bytearray(_NO_TOKEN) * count
    for byte in range(4):
        ids[byte::8] = text[byte : 4 * count : 4]
    return array("Q", ids)


def _texts(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, str):
        if key in _MEDIA_KEYS:
            yield xxh3_64_hexdigest(value.encode())  # An inline image is far fewer tokens than it is bytes.
        elif text := value.partition("\n")[2] if value.startswith(BILLING_HEADER) else value:
            yield text
    elif isinstance(value, msgspec.Raw):
        yield from [xxh3_64_hexdigest(memoryview(value))] if key in _MEDIA_KEYS else text_pieces(value)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name in sorted(value) if len(value) <= _MAX_SORTED_KEYS else value:
            if name not in _IGNORED_KEYS:
                yield from _texts(value[name], name)
    elif isinstance(value, int | float):
        yield str(value)
