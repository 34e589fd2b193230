"""Block keys: one function makes them, for events and for queries.

A key is XXH64 of a block's tokens, seeded with the key before it. Whatever else splits an engine's cache (a salt,
a picture) is a label, which is mixed into the chain ahead of the block where it starts. Later blocks inherit it.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import msgspec
from xxhash import xxh64_intdigest

from warmpod_indexer import kernel
from warmpod_indexer.kernel import NATIVE
from warmpod_indexer.prompt import Prompt, TokenIds

__all__ = ["NATIVE", "TWIN_NOTICE", "cut_token_ids", "parse_token_ids", "prompt_keys"]

TWIN_NOTICE = (
    "The native module is not installed, so the index runs on its much slower Python twin. "
    "Install a C++17 compiler, then reinstall warmpod."
)

Label: TypeAlias = tuple[int, bytes]
"""The position of a token, and what applies from there on."""


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@lru_cache(maxsize=256)
def root_key(base_model: str, adapter: str | None, revision: str = "") -> int:
    """Where a chain starts. `revision` tells apart the weights that have gone by one adapter's name."""
    fields = (_utf8(base_model), None if adapter is None else _utf8(adapter), _utf8(revision))
    return xxh64_intdigest(msgspec.msgpack.encode(fields))


def salt_label(salt: str) -> Label:
    return 0, b"salt:" + _utf8(salt)


def media_label(position: int, identifier: str) -> Label:
    return position, b"media:" + _utf8(identifier)


def prompt_labels(prompt: Prompt) -> list[Label]:
    labels = [salt_label(prompt.salt)] if prompt.salt else []
    if prompt.media:
        spans = sorted(prompt.media, key=lambda span: span.offset)
        labels += [media_label(span.offset, span.identifier) for span in spans]
    return labels


def block_keys(
    parent: int, tokens: "bytes | TokenIds", labels: Sequence[Label], size: int, lookahead: int = 0
) -> bytes:
    """The packed keys of the whole blocks in `tokens`. `labels` are in order of position."""
    if not labels:
        return kernel.chain(parent, tokens, size, lookahead)
    ids, pieces, start = memoryview(tokens).cast("B").cast("Q"), [], 0
    for position, label in labels:
        if (boundary := position - position % size) > start:
            if piece := kernel.chain(parent, ids[start : boundary + lookahead], size, lookahead):
                pieces.append(piece)
                parent = words(piece)[-1]
            start = boundary
        parent = xxh64_intdigest(label, parent)
    return b"".join([*pieces, kernel.chain(parent, ids[start:], size, lookahead)])


def packed_keys(prompt: Prompt, root: int, block_size: int, lookahead: int = 0) -> bytes:
    """A router and its index mostly want the same keys, which are then made once."""
    if (keys := prompt.keys.get(kind := (root, block_size, lookahead))) is None:
        keys = prompt.keys[kind] = block_keys(root, prompt.tokens, prompt_labels(prompt), block_size, lookahead)
    return keys


def prompt_keys(prompt: Prompt, base_model: str, adapter: str | None, block_size: int) -> "array[int]":
    """A key for each whole block of `prompt`."""
    return array("Q", packed_keys(prompt, root_key(base_model, adapter), block_size))


def words(packed: bytes) -> memoryview:
    return memoryview(packed).cast("Q")


def every(packed: bytes, stride: int) -> bytes:
    """The keys of blocks that span `stride` links of a chain. Each takes its last link's key."""
    return packed if stride == 1 else words(packed)[stride - 1 :: stride].tobytes()


def parse_token_ids(text: bytes | memoryview | msgspec.Raw) -> TokenIds:
    """Reads a JSON list of token ids. Raises ValueError for any other text."""
    if (ids := kernel.parse_ids(memoryview(text))) is None:
        raise ValueError("token ids must be a flat list of integers from 0 to 2**64 - 1")
    return array("Q", ids)


def cut_token_ids(body: bytes, field: bytes = b"prompt") -> tuple[TokenIds, bytes] | None:
    """Takes a flat list of token ids out of a JSON object, which saves the JSON decoder its pass over them.

    Returns the ids and the object with `[]` in their place, still to be validated, or None if `field` is no such list.
    """
    cut = kernel.cut_ids(body, field)
    return cut and (array("Q", cut[0]), cut[1])
