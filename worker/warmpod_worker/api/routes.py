"""The worker's routes."""

import contextlib
import time
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from warmpod_indexer.tokens.demo import DEMO_MODEL
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.request import Api, InferenceRequest, parse_request, switch
from warmpod_proto.runtime.addresses import Endpoint
from warmpod_proto.runtime.errors import ApiError
from warmpod_proto.runtime.http import json_response, openai_errors
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.security import BearerTokens
from warmpod_worker.api.adapter_routes import AdapterRoutes
from warmpod_worker.api.completions import CompletionAnswer
from warmpod_worker.api.messages import MessagesAnswer
from warmpod_worker.api.options import StreamOptions, read_options
from warmpod_worker.api.prompts import Prompts
from warmpod_worker.api.response_routes import ResponseRoutes
from warmpod_worker.api.streaming import stream
from warmpod_worker.settings import WorkerSettings
from warmpod_worker.worker import Worker

_LARGEST_BODY = 32 << 20
_MOST_PROMPTS = 1024


class Routes:
    def __init__(
        self,
        settings: WorkerSettings,
        worker: Worker,
        tokenizer: ModelTokenizer | None,
        reloader: Reloader[WorkerSettings],
    ) -> None:
        self._settings = settings
        self._worker = worker
        self._prompts = Prompts(settings, worker, tokenizer)
        self._responses = ResponseRoutes(worker, self._prompts, settings.prompt_tokens_details)
        self._keys = BearerTokens.followed(settings.api_key_file, "--api-key-file", reloader)
        # Routers load the tokenizer that `root` names, from a working directory of their own.
        folder = Path(settings.model).expanduser()
        self._root = str(folder.resolve()) if settings.model != DEMO_MODEL and folder.is_dir() else settings.model
        self._started = int(time.time())

    def app(self) -> web.Application:
        app = web.Application(middlewares=[openai_errors, self._authenticate], client_max_size=_LARGEST_BODY)
        adapters = AdapterRoutes(self._settings, self._worker)
        self._responses.add_to(app)
        if self._worker.transfers:
            self._worker.transfers.add_to(app)
        for api in Api:
            app.router.add_post(api.value, self._generate)
            app.router.add_post(f"{api.value}/render", self._render)
        app.router.add_post("/v1/messages/count_tokens", self._count_tokens)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/v1/load_lora_adapter", adapters.load)
        app.router.add_post("/v1/unload_lora_adapter", adapters.unload)
        app.router.add_post("/reset_prefix_cache", self._reset)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/kv_event_sources", self._event_sources)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        return app

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        guarded = request.path.startswith(("/v1/", "/reset_"))
        offered = request.headers.get("Authorization") or f"Bearer {request.headers.get('x-api-key', '')}"
        if self._keys and guarded and not self._keys.match(offered):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        return await handler(request)

    async def _parse(self, http: web.Request) -> InferenceRequest:
        path = http.path.removesuffix("/render")
        request = parse_request(path, await http.read(), default_model=self._settings.names[0])
        if len(request.prompts) > _MOST_PROMPTS:
            raise ApiError(400, f"A batch holds at most {_MOST_PROMPTS} prompts.", param="prompt")
        if request.fields.get("prompt_embeds") is not None:
            raise ApiError(400, "This worker does not support `prompt_embeds`.", param="prompt_embeds")
        return request

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        request = await self._parse(http)
        options = read_options(request.fields, filler=self._settings.timed)
        params = options.kv_transfer_params
        if params and request.fields["kv_transfer_params"] and (not self._worker.transfers or len(request.prompts) > 1):
            cause = "`kv_transfer_params` needs a worker with --kv-transfer, and a single prompt."
            raise ApiError(400, cause, code="unsupported_parameter", param="kv_transfer_params")
        if request.api is Api.RESPONSES:
            return await self._responses.create(http, request, options)
        tokenizer, prompts = await self._prompts.tokenize(request)
        sequences = [self._prompts.sequence(request, options, tokenizer, tokens) for tokens in prompts]
        with contextlib.ExitStack() as running:
            generations = [running.enter_context(self._worker.generating(*each, params)) for each in sequences]
            if request.api is Api.MESSAGES:
                block_size = self._worker.backend.cache.block_size
                message = MessagesAnswer(request.model, generations[0], self._settings, block_size)
                if options.stream:
                    return await stream(http, message.events())
                return json_response(await message.whole() | self._worker.offer(http, sequences[0][0]))
            answer = CompletionAnswer(
                request.model,
                generations,
                chat=request.api is Api.CHAT,
                report_cached=self._settings.prompt_tokens_details,
            )
            if options.stream:
                return await stream(http, answer.events(options.stream_options or StreamOptions()))
            return json_response(await answer.whole() | self._worker.offer(http, sequences[0][0]))

    async def _count_tokens(self, http: web.Request) -> web.Response:
        _, (tokens,) = await self._prompts.tokenize(await self._parse(http))
        return json_response({"input_tokens": len(tokens)})

    async def _render(self, http: web.Request) -> web.Response:
        request = await self._parse(http)
        _, prompts = await self._prompts.tokenize(request)
        rendered = [
            {"model": request.model, "token_ids": tokens.tolist(), "features": None, "cache_salt": request.salt}
            for tokens in prompts
        ]
        return json_response(rendered if request.api is Api.COMPLETIONS else rendered[0])

    async def _tokenize(self, http: web.Request) -> web.Response:
        request = await self._parse(http)
        if len(request.prompts) > 1:
            raise ApiError(400, "`prompt` must be one text.", param="prompt")
        tokenizer, (tokens,) = await self._prompts.tokenize(request)
        spelled = switch(request.fields, "return_token_strs", False)
        if spelled and request.prompts and not isinstance(request.prompts[0], str):
            raise ApiError(400, "`prompt` must be one text.", param="prompt")
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": self._worker.backend.max_model_len,
                "tokens": tokens.tolist(),
                "token_strs": list(map(tokenizer.token_text, tokens)) if spelled else None,
            }
        )

    async def _models(self, _: web.Request) -> web.Response:
        def entry(name: str, root: str, parent: str | None, max_model_len: int | None) -> dict[str, Any]:
            card = {"id": name, "object": "model", "created": self._started, "owned_by": "warmpod"}
            return card | {"root": root, "parent": parent, "max_model_len": max_model_len}

        names = self._settings.names
        bases = [entry(name, self._root, None, self._worker.backend.max_model_len) for name in names]
        adapters = [entry(name, each.root, names[0], None) for name, each in self._worker.adapters.served.items()]
        return json_response({"object": "list", "data": bases + adapters})

    async def _event_sources(self, _: web.Request) -> web.Response:
        settings = self._settings
        if not (settings.events or settings.events_to):
            return json_response({})
        source = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": _as_bound(settings.events) or str(settings.events_to[0]),
            "replay_endpoint": _as_bound(settings.replay),
            "buffer_steps": settings.replay_batches,
            "topic": settings.event_topic,
        }
        return json_response({"0": source})

    async def _reset(self, _: web.Request) -> web.Response:
        if not self._settings.reset_route:
            raise ApiError(404, "This route is off. Start the worker with --reset-route.")
        if not await self._worker.reset_cache():
            raise ApiError(409, "The cache cannot be reset while requests run.")
        return web.Response()

    async def _health(self, _: web.Request) -> web.Response:
        if not self._worker.healthy:
            raise ApiError(503, "The engine has stopped.")
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        page = generate_latest(self._worker.metrics.registry)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


def _as_bound(endpoint: Endpoint | None) -> str | None:
    """In vLLM's report a `*` is what tells a bound socket from one that connects."""
    return f"tcp://*:{endpoint.address.port}" if endpoint else None
