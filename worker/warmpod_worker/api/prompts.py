"""From a request to the sequences that answer it."""

import asyncio
from array import array
from functools import partial

from warmpod_indexer.prompt import TokenIds
from warmpod_indexer.tokens.demo import demo_tokenizer
from warmpod_indexer.tokens.loading import load_tokenizer
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.request import Api, InferenceRequest
from warmpod_proto.runtime.errors import ApiError, UsageError
from warmpod_worker.api.options import Options
from warmpod_worker.engine.sequence import Sequence
from warmpod_worker.settings import WorkerSettings
from warmpod_worker.text import TextStream
from warmpod_worker.timed import FILLER
from warmpod_worker.worker import Worker

_COMPLETION_TOKENS = 16  # OpenAI's default.
_DECODER_CONTEXT = 4
_PROMPT_FIELDS = {Api.COMPLETIONS: "prompt", Api.RESPONSES: "input"}
_LARGEST_INLINE_BODY = 32 * 1024


class Prompts:
    def __init__(self, settings: WorkerSettings, worker: Worker, tokenizer: ModelTokenizer | None) -> None:
        """With no `tokenizer`, it is loaded when the first text comes."""
        self._settings = settings
        self._worker = worker
        self._tokenizer = tokenizer
        self._loading = asyncio.Lock()
        self._bytes = demo_tokenizer()

    async def tokenizer(self) -> ModelTokenizer:
        async with self._loading:
            if self._tokenizer is None:
                try:
                    self._tokenizer = await asyncio.to_thread(load_tokenizer, self._settings.tokenizer_source)
                except UsageError as error:
                    raise ApiError(400, f"This worker takes only token ids: {error}", param="prompt") from None
            return self._tokenizer

    async def tokenize(self, request: InferenceRequest) -> tuple[ModelTokenizer, list[TokenIds]]:
        self._worker.adapter_for(request.model)
        has_text = request.api is not Api.COMPLETIONS or any(isinstance(prompt, str) for prompt in request.prompts)
        tokenizer = await self.tokenizer() if has_text or not self._settings.timed else self._bytes

        def encode() -> list[TokenIds]:
            limit = self._worker.backend.max_model_len
            return [tokenizer.tokenize(request, limit, index) for index in range(len(request.prompts) or 1)]

        # A Responses body can be short and yet continue a long stored conversation.
        is_short = len(request.body) <= _LARGEST_INLINE_BODY and request.api is not Api.RESPONSES
        return tokenizer, encode() if is_short else await asyncio.to_thread(encode)

    def sequence(
        self, request: InferenceRequest, options: Options, tokenizer: ModelTokenizer, tokens: TokenIds
    ) -> tuple[Sequence, TextStream]:
        max_tokens = self._output_limit(request, options, tokens)
        script, context, ends = None, array("Q"), self._worker.backend.stop_tokens | tokenizer.eos_ids
        if self._settings.timed:
            # With no limit, a chat ends after one sentence of filler.
            script = tokenizer.encode(FILLER)
            ends = frozenset(script[-1:] if request.api is not Api.COMPLETIONS and options.output_limit is None else ())
        elif (highest := max(tokens)) >= self._worker.backend.vocab_size:
            raise ApiError(400, f"The token id {highest} is not in the model's vocabulary.", param="prompt")
        elif request.api is Api.COMPLETIONS:
            context = tokens[-_DECODER_CONTEXT:]
        sequence = Sequence(
            tokens,
            max_tokens,
            self._worker.adapter_for(request.model),
            request.salt,
            frozenset(options.stop_token_ids or ()).union(() if options.ignore_eos else ends),
            options.sampling,
            script,
        )
        decode = partial(tokenizer.decode, skip_special_tokens=options.skip_special_tokens is not False)
        return sequence, TextStream(decode, context, options.stop_strings)

    def _output_limit(self, request: InferenceRequest, options: Options, tokens: TokenIds) -> int:
        field, limit = _PROMPT_FIELDS.get(request.api, "messages"), self._worker.backend.max_model_len
        if not tokens:
            raise ApiError(400, "The prompt is empty.", param=field)
        room, wanted = limit - len(tokens), options.output_limit
        if room < (wanted or 1):
            message = (
                f"This model's maximum context length is {limit} tokens. "
                f"The prompt has {len(tokens)}, and the output needs room for {wanted or 1}."
            )
            raise ApiError(400, message, code="context_length_exceeded", param=field if room < 1 else "max_tokens")
        is_unlimited = request.api is not Api.COMPLETIONS or (
            "max_tokens" in request.fields and not self._settings.timed
        )
        return wanted or (room if is_unlimited else min(room, _COMPLETION_TOKENS))
