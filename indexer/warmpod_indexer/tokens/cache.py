"""The tokens of pieces of text seen before, so that the next turn of a conversation costs only what is new."""

import threading
from collections import OrderedDict

from xxhash import xxh3_128_digest

from warmpod_indexer import kernel
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.request import too_long

# Shorter pieces would cost more in look-ups than they save.
_PIECE_CHARACTERS = 4096
# What an entry takes beside its tokens: the key, the bytes object's header and the table's slot.
_ENTRY_BYTES = 200


class TokenCache:
    """Least recently used pieces go first. It keeps no text, and threads can share it."""

    def __init__(self, budget: int, piece_characters: int = _PIECE_CHARACTERS) -> None:
        self.size = 0
        """In bytes."""
        self._budget = budget
        self._piece_characters = piece_characters
        self._pieces: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def encode(
        self,
        tokenizer: ModelTokenizer,
        text: str,
        salt: str | None,
        max_new_characters: int | None = None,
        max_tokens: int | None = None,
    ) -> list[bytes] | None:
        """The encoded pieces of `text`, or None if too much of it is new. Raises `ApiError` past `max_tokens`."""
        if not self._budget or len(text) < self._piece_characters:
            too_much = max_new_characters is not None and len(text) > max_new_characters
            return None if too_much else [tokenizer.encode_piece(text, max_tokens)]
        # Each cut depends only on the text before its mark, so a longer conversation repeats the earlier pieces.
        cuts = kernel.cut_text(text, tokenizer.marks, self._piece_characters)
        _, first_length, first_bytes = cuts[0]
        # Salts keep tenants from timing each other's prompts. Python's hash has a secret key in each process.
        seed = hash((tokenizer.serial, len(first_bytes) // first_length, f"salt:{salt or ''}")) % 2**64
        keys = [xxh3_128_digest(units, seed) for _, _, units in cuts]
        with self._lock:
            found = list(map(self._pieces.get, keys))
        new = sum([end - start for (start, end, _), ids in zip(cuts, found, strict=True) if ids is None])
        if max_new_characters is not None and new > max_new_characters:
            return None
        pieces, size = [], 0
        for (start, end, _), ids in zip(cuts, found, strict=True):
            pieces.append(ids or tokenizer.encode_piece(text[start:end], max_tokens))
            size += len(pieces[-1])
            if max_tokens is not None and size > 8 * max_tokens:
                raise too_long(max_tokens)
        if len(text) - cuts[-1][0] < self._piece_characters:
            keys.pop()  # A short last piece is not kept, since the next turn will extend it.
        self._keep(keys, pieces)
        return pieces

    def _keep(self, keys: list[bytes], pieces: list[bytes]) -> None:
        with self._lock:
            for key, tokens in zip(keys, pieces, strict=False):
                if key in self._pieces:
                    self._pieces.move_to_end(key)
                elif len(tokens) + _ENTRY_BYTES <= self._budget:
                    self._pieces[key] = tokens
                    self.size += len(tokens) + _ENTRY_BYTES
            while self.size > self._budget:
                self.size -= len(self._pieces.popitem(last=False)[1]) + _ENTRY_BYTES
