"""The tokens of pieces of text seen before, so that the next turn of a conversation costs only what is new."""

import secrets
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import compress

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from warmpod_indexer import kernel
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.request import too_long
from warmpod_indexer.tokens.shared_pieces import SharedPieces

# Shorter pieces would cost more in look-ups than they save.
_PIECE_CHARACTERS = 4096
# What an entry takes beside its tokens: the key, the bytes object's header and the table's slot.
_ENTRY_BYTES = 200


class _OwnPieces:
    """Pieces in this process's memory. The least recently used go first."""

    def __init__(self, budget: int) -> None:
        self.secret, self.size = secrets.randbits(64), 0
        self._budget = budget
        self._pieces: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._lock:
            found = list(map(self._pieces.get, keys))
            deque(map(self._pieces.move_to_end, compress(keys, found)), 0)
        return found

    def add(self, key: bytes, piece: bytes) -> None:
        with self._lock:
            if key not in self._pieces and len(piece) + _ENTRY_BYTES <= self._budget:
                self._pieces[key] = piece
                self.size += len(piece) + _ENTRY_BYTES
            while self.size > self._budget:
                self.size -= len(self._pieces.popitem(last=False)[1]) + _ENTRY_BYTES


class TokenCache:
    """It keeps no text, and threads can share it."""

    def __init__(
        self, budget: int, piece_characters: int = _PIECE_CHARACTERS, shared: SharedPieces | None = None
    ) -> None:
        self._budget = budget
        self._piece_characters = piece_characters
        self._pieces = shared or _OwnPieces(budget)

    @property
    def size(self) -> int:
        """In bytes."""
        return self._pieces.size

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
        # Salts keep tenants from timing each other's prompts, and the secret keeps them from making keys collide.
        scope = f"{tokenizer.fingerprint} {len(first_bytes) // first_length} {salt or ''}".encode(
            errors="surrogatepass"
        )
        seed = xxh3_64_intdigest(scope, self._pieces.secret)
        keys = [xxh3_128_digest(units, seed) for _, _, units in cuts]
        found = self._pieces.find(keys)
        missing = [at for at, ids in enumerate(found) if ids is None]
        if max_new_characters is not None and sum([cuts[at][1] - cuts[at][0] for at in missing]) > max_new_characters:
            return None
        pieces = [ids or b"" for ids in found]
        size = sum(map(len, pieces))
        for at in missing:
            pieces[at] = tokenizer.encode_piece(text[cuts[at][0] : cuts[at][1]], max_tokens)
            size += len(pieces[at])
            if max_tokens is not None and size > 8 * max_tokens:
                break
        if max_tokens is not None and size > 8 * max_tokens:
            raise too_long(max_tokens)
        for at in missing:
            if cuts[at][1] - cuts[at][0] >= self._piece_characters:  # The next turn will extend a short last piece.
                self._pieces.add(keys[at], pieces[at])
        return pieces
