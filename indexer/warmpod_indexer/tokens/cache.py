"""The tokens of pieces of text seen before, so that the next turn of a conversation costs only what is new."""

import threading
from collections import OrderedDict

from xxhash import xxh3_128_digest

from warmpod_indexer.tokens.boundaries import PIECE_CHARACTERS
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.request import too_long

# The key, the bytes object's header and the table's slot.
_ENTRY_BYTES = 200


class TokenCache:
    """Least recently used pieces go first. It keeps no text, and threads can share it."""

    def __init__(self, budget: int, piece_characters: int = PIECE_CHARACTERS) -> None:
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
        texts = list(tokenizer.boundaries.split(text, self._piece_characters))
        # Salts keep tenants from timing each other's prompts. Python's hash is keyed afresh in each process.
        seed = hash((tokenizer.serial, f"salt:{salt or ''}")) % 2**64
        keys = [xxh3_128_digest(_bytes_of(piece), seed) for piece in texts]
        with self._lock:
            found = list(map(self._pieces.get, keys))
        new = sum(len(piece) for piece, ids in zip(texts, found, strict=True) if ids is None)
        if max_new_characters is not None and new > max_new_characters:
            return None
        pieces, size = [], 0
        for piece, ids in zip(texts, found, strict=True):
            pieces.append(ids or tokenizer.encode_piece(piece, max_tokens))
            size += len(pieces[-1])
            if max_tokens is not None and size > 8 * max_tokens:
                raise too_long(max_tokens)
        if len(texts[-1]) < self._piece_characters:
            keys.pop()  # The next turn's piece will run on past this one's end.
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


def _bytes_of(text: str) -> bytes:
    """In the encoding nearest to how Python holds it. UTF-16 starts with a mark that no ASCII text has."""
    return text.encode() if text.isascii() else text.encode("utf-16", "surrogatepass")
