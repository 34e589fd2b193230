"""One model's tokenizer and chat templates."""

import math
import secrets
from array import array
from collections.abc import Callable, Iterable, Sequence

from tokenizers import CompiledTokenizer, DecodeStream

from warmpod_indexer.prompt import TokenIds
from warmpod_indexer.tokens.boundaries import safe_marks
from warmpod_indexer.tokens.buffers import id_bytes
from warmpod_indexer.tokens.request import (
    Api,
    CannotRender,
    Fields,
    InferenceRequest,
    TooLargeToRender,
    switch,
    too_long,
)
from warmpod_indexer.tokens.rules import DEFAULT_RULES, RenderingRules
from warmpod_indexer.tokens.template import ChatTemplates
from warmpod_indexer.tokens.truncation import Truncation, truncation

# A text without spaces is one word. The tokenizer takes some 50 times a word's size, in each thread, and keeps it.
_MAX_PIECE_BYTES = 2**20

ChatEncoder = Callable[[Fields], TokenIds]


class ModelTokenizer:
    """Immutable, so threads can share it. Long texts are encoded without holding the interpreter."""

    def __init__(
        self,
        compiled: CompiledTokenizer,
        templates: ChatTemplates,
        eos_ids: Iterable[int],
        kinds: Iterable[str] = (),
        mistral_chats: ChatEncoder | None = None,
        fingerprint: str | None = None,
    ) -> None:
        self._compiled = compiled
        self.templates = templates
        self._mistral_chats = mistral_chats
        self.fingerprint = fingerprint or secrets.token_hex(16)
        """Tokenizers with the same one give the same tokens, in any process."""
        self.eos_ids = frozenset(eos_ids)
        self.vocab_size = compiled.get_vocab_size()
        self.kinds = frozenset(kinds)
        """The model's type and architectures, by which engines choose how to render."""
        self._leading, self._trailing = _special_ids(compiled)
        ends = (compiled.id_to_token(token) or "" for token in self.eos_ids)
        wanted = "".join([*ends, templates.sources])
        self.marks = safe_marks(compiled.added_tokens.values(), wanted)

    def tokenize(
        self,
        request: InferenceRequest,
        max_model_len: int | None = None,
        index: int = 0,
        rules: RenderingRules = DEFAULT_RULES,
        days_ahead: int = 0,
    ) -> TokenIds:
        """The tokens of a conversation, or of a completion's prompt number `index`. Raises `CannotRender`."""
        request = rules.convert(request, self.templates)
        if request.api is Api.CHAT and (encode := self.chat_encoder(rules)):
            return truncation(request, max_model_len).apply(encode(request.fields))
        source = (
            self.render(request, rules, days_ahead=days_ahead) if request.api is Api.CHAT else request.prompts[index]
        )
        cut = truncation(request, max_model_len)
        if isinstance(source, array):
            return cut.apply(source)
        if not isinstance(source, str):
            raise TooLargeToRender
        return self.finish(request, [self.encode_piece(source)], cut)

    def chat_encoder(self, rules: RenderingRules) -> ChatEncoder | None:
        """The maker's own code for this model's chats, if it is installed and the engine uses it too."""
        return self._mistral_chats if rules.uses_mistral_common else None

    def render(
        self,
        chat: InferenceRequest,
        rules: RenderingRules = DEFAULT_RULES,
        deadline: float = math.inf,
        days_ahead: int = 0,
    ) -> str:
        if not self.kinds.isdisjoint(rules.rendered_in_code):
            raise CannotRender("Engines build this model's chats without a template. Use /v1/completions.", "messages")
        template, variables = rules.template_input(chat.fields, self.templates)
        return template.render(variables, deadline, days_ahead)

    def count(self, text: str) -> int:
        return len(self._compiled.encode(text, add_special_tokens=False))

    def encode(self, text: str, add_special_tokens: bool = False) -> TokenIds:
        tokens = array("Q", self.encode_piece(text))
        return self._leading + tokens + self._trailing if add_special_tokens else tokens

    def encode_piece(self, text: str, max_tokens: int | None = None) -> bytes:
        """The bytes of `encode(text)`. Over `max_tokens`, it raises `ApiError` before it takes memory for them."""
        try:
            if len(text) > _MAX_PIECE_BYTES // 4 and len(text[: _MAX_PIECE_BYTES + 1].encode()) > _MAX_PIECE_BYTES:
                raise TooLargeToRender
            encoding = self._compiled.encode(text, add_special_tokens=False)
        except (ValueError, TypeError) as error:
            raise CannotRender(f"The prompt cannot be tokenized: {type(error).__name__}.") from None
        if max_tokens is not None and len(encoding) > max_tokens:
            raise too_long(max_tokens)
        return id_bytes(encoding)

    def finish(self, request: InferenceRequest, pieces: Sequence[bytes], cut: Truncation) -> TokenIds:
        """Joins encoded pieces, adds the special tokens that the request asks for, and truncates."""
        tokens = _joined(pieces)
        if switch(request.fields, "add_special_tokens", request.api is not Api.CHAT) and (
            self._leading or self._trailing
        ):
            if cut.side is None:  # The tokenizer then truncates, and keeps its special tokens.
                tokens = cut.apply(tokens, reserve=len(self._leading) + len(self._trailing))
            tokens = self._leading + tokens + self._trailing
        return cut.apply(tokens)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._compiled.decode(list(tokens), skip_special_tokens)

    def decode_stream(self, context: Sequence[int] = (), skip_special_tokens: bool = True) -> DecodeStream:
        """Its `step(token)` gives the new text, or None while a character is incomplete."""
        return self._compiled.decode_stream(list(context), skip_special_tokens)

    def token_text(self, token: int) -> str | None:
        """A token as the vocabulary spells it."""
        return self._compiled.id_to_token(token)


def _joined(pieces: Sequence[bytes]) -> TokenIds:
    """Allocates once, since for a long prompt the page faults of a second buffer cost more than the copying."""
    if len(pieces) == 1:
        return array("Q", pieces[0])
    tokens, start = array("Q", [0]) * (sum(map(len, pieces)) // 8), 0
    with memoryview(tokens) as ids, ids.cast("B") as view:
        for piece in pieces:
            view[start : (start := start + len(piece))] = piece
    return tokens


def _special_ids(compiled: CompiledTokenizer) -> tuple[TokenIds, TokenIds]:
    """What `add_special_tokens` puts before and after a text."""
    plain, wrapped = (compiled.encode("a b", add_special_tokens=add).ids for add in (False, True))
    start = next(at for at in range(len(wrapped) - len(plain) + 1) if wrapped[at : at + len(plain)] == plain)
    return array("Q", wrapped[:start]), array("Q", wrapped[start + len(plain) :])
