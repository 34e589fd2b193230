"""The tokens of pieces of text seen before, so that the next turn of a conversation costs only what is new."""

import threading
from collections import OrderedDict

from xxhash import xxh3_128_digest

from warmpod_indexer.tokens.boundaries import PIECE_CHARACTERS
from warmpod_indexer.tokens.model import ModelTokenizer

# The key, the bytes object's header and the table's slot.
_ENTRY_BYTES = 200


class TokenCache:
    """Least recently used pieces go first. It keeps no text, and threads can share it."""

    def __init__(self, budget: int, piece_characters: int = PIECE_CHARACTERS) -> None:
        self.size = 0
        """In bytes."""
        self.hit_characters = self.missed_characters = 0
        self._budget = budget
        self._piece_characters = piece_characters
        self._pieces: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, tokenizer: ModelTokenizer, text: str, salt: str | None, limit: int | None) -> list[bytes] | None:
        """The encoded pieces of `text`, or None if over `limit` characters of it would have to be tokenized."""
        if not self._budget or len(text) < self._piece_characters:
            return None if limit is not None and len(text) > limit else [tokenizer.encode_piece(text)]
        texts = list(tokenizer.boundaries.split(text, self._piece_characters))
        # Salts keep tenants from timing each other's prompts. Python's hash is keyed afresh in each process.
        seed = hash((tokenizer.serial, salt or "no salt", salt is None)) % 2**64
        keys = [xxh3_128_digest(piece.encode(errors="surrogatepass"), seed) for piece in texts]
        with self._lock:
            found = list(map(self._pieces.get, keys))
        new = sum(len(piece) for piece, tokens in zip(texts, found, strict=True) if tokens is None)
        if limit is not None and new > limit:
            return None
        pieces = [tokens or tokenizer.encode_piece(piece) for piece, tokens in zip(texts, found, strict=True)]
        if len(texts[-1]) < self._piece_characters:
            keys.pop()  # The next turn's piece will run on past this one's end.
        self._keep(keys, pieces)
        self.hit_characters += len(text) - new
        self.missed_characters += new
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
