"""The stages that read a request's body and parse it."""

import math
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import xxhash

from warmpod_indexer.engines import STRIPPED_OPTIONS
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.tokens.request import InferenceRequest
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime.content_encoding import body_too_large, decoded_body
from warmpod_proto.runtime.errors import missing_model, model_not_found
from warmpod_router.lifecycle.aliasing import AliasResolver, set_model
from warmpod_router.lifecycle.authenticator import KEY_HEADERS
from warmpod_router.lifecycle.context import Exchange, RequestContext
from warmpod_router.lifecycle.roles import decide_may_split, remove_own_transfer
from warmpod_router.lifecycle.watchdog import Watch
from warmpod_router.live.link import AwaitFirstChecks, AwaitModel, FindResponse, SchedulerLink
from warmpod_router.live.models import ModelDirectory
from warmpod_router.protocol import bodies
from warmpod_router.protocol.conversations import conversation_of
from warmpod_router.protocol.routes import RANK_HEADER, RESPONSES, BodyKind
from warmpod_router.settings import RouterSettings

_BYTES_PER_TOKEN = 4
_PARSED_BYTES_PER_BYTE = 4
_CROWDED_BODY_SECONDS = 5.0  # How long a body may take to arrive while the memory budget is nearly full.


@dataclass
class Intake:
    fleet: Fleet
    tokenizers: Tokenizers
    models: ModelDirectory
    aliases: AliasResolver
    link: SchedulerLink
    settings: RouterSettings

    async def read(self, context: RequestContext, exchange: Exchange, watch: Watch) -> None:
        limit, encoding = self.settings.max_body_bytes, exchange.headers.get("content-encoding", "")
        if (stated := _number(exchange.headers.get("content-length"), 20) or 0) > limit:
            raise body_too_large(limit)
        context.memory.add(ahead := stated if exchange.may_read_whole_body else 0)

        def on_part(size: int) -> None:
            nonlocal ahead
            context.memory.add(max(0, size - ahead))
            ahead = max(0, ahead - size)
            watch.quiet = 0.0

        def crowds_out() -> bool:
            is_slow = time.monotonic() - context.arrived_at > _CROWDED_BODY_SECONDS
            return is_slow and context.memory.size > 0 and not context.memory.fits(context.memory.size, bulk=True)

        watch.limit, watch.crowds_out = self.settings.client_timeout, crowds_out
        context.body = await decoded_body(exchange.read, encoding, limit, on_part)
        watch.limit, watch.crowds_out, context.read_at = math.inf, None, time.monotonic()
        context.request.rank = _number(exchange.headers.get(RANK_HEADER), 5)
        context.request.fallbacks = exchange.fallbacks
        # A pod may refuse one caller's key, and another pod serve the same body for another caller.
        asked = [context.route.path, *(exchange.headers.get(name) for name in KEY_HEADERS)]
        context.body_hash = xxhash.xxh3_64_intdigest(ascii(asked).encode())

    def room_to_parse(self, context: RequestContext) -> AbstractAsyncContextManager[None]:
        return context.memory.scratch(_PARSED_BYTES_PER_BYTE * len(context.body))

    async def parse(self, context: RequestContext, headers: Mapping[str, str]) -> InferenceRequest | None:
        """Finds out which pods may serve the request, and salts it. None for a route without a prompt."""
        route, request, parsed, stored_id = context.route, context.request, None, context.route.response_id
        if not self.fleet.catalog():
            await self.link.await_first_checks(AwaitFirstChecks())
        match route.body:
            case BodyKind.FORM:
                request.model = bodies.form_model(context.body)
            case BodyKind.JSON:
                request.model = context.own_model = await self.tokenizers.parse_model(context.body)
                context.has_own_priority = b'"priority"' in context.body
                await _edit(context)
            case BodyKind.PROMPT:
                parsed = await self._parse_prompt(context)
                context.conversation = conversation_of(headers, parsed.fields) if self.settings.capture else None
                stored_id = parsed.fields["previous_response_id"] if parsed.continues_stored_response else None
        if self.models.has_roles:
            await remove_own_transfer(context, headers, parsed)
        if route.body is not BodyKind.NONE and context.caller.tenant and context.caller.tenant.models is not None:
            await self._check_model(context, parsed)
        if self.aliases.by_name:
            await self.aliases.resolve(context, parsed, headers)
        if context.caller.salt_key is not None and route.body is not BodyKind.NONE:
            request.must_isolate = request.salted = True
        request.route, request.size_hint = route.name, len(context.body) // _BYTES_PER_TOKEN * route.runs_model
        context.body_hash = xxhash.xxh3_64_intdigest(context.body, context.body_hash)
        if isinstance(stored_id, str):
            found = await self.link.find_response(FindResponse(stored_id, context.caller.identity))
            if found:
                request.subset, request.rank, request.is_pinned = frozenset([found.pod]), found.rank, True
        if not self.fleet.serving(request.model):
            await self.link.await_model(AwaitModel(context.number, request.model))
        if parsed and self.models.has_roles:
            decide_may_split(context, parsed, self.fleet)
        return parsed

    async def _parse_prompt(self, context: RequestContext) -> InferenceRequest:
        parsed = await self.tokenizers.parse(context.route.name, context.body, self._default_model(context))
        context.memory.add(parsed.parsed_bytes - _PARSED_BYTES_PER_BYTE * len(context.body))
        request, fields = context.request, parsed.fields
        request.model, request.stream, request.max_tokens = parsed.model, parsed.stream, parsed.max_tokens
        request.salted = bool(parsed.salt)
        context.own_model = own_model if isinstance(own_model := fields.get("model"), str) else parsed.model
        context.has_own_priority = "priority" in fields
        context.is_batch = len(parsed.prompts) > 1
        context.has_choices = type(choices := fields.get("n")) is int and choices > 1
        if context.route.name == RESPONSES and fields.get("store") is not False:
            context.is_stored, context.is_background = True, fields.get("background") is True
            # With keys on, a caller that chose ids could overwrite another's responses.
            context.keeps_own_id = fields.get("request_id") is not None and not context.caller.identity
        if context.caller.salt_key is not None or not STRIPPED_OPTIONS.keys().isdisjoint(fields):
            if salt := await _edit(context):
                parsed.salt = fields["cache_salt"] = salt
            parsed.body = context.body
        return parsed

    async def _check_model(self, context: RequestContext, parsed: InferenceRequest | None) -> None:
        """For a tenant that may use only some models. A pod would give a body without one its base model."""
        is_named = parsed.fields.get("model") if parsed else context.request.model
        model = context.request.model or self._default_model(context)
        if not (model and context.caller.may_use(model)):
            raise model_not_found(model) if model else missing_model()
        is_form = context.route.body is BodyKind.FORM
        for other in await bodies.off_loop_if_large(bodies.other_model_names, context.body, is_form):
            if not context.caller.may_use(other):
                raise model_not_found(other[:200])
        if not is_named:
            await set_model(context, parsed, model)

    def _default_model(self, context: RequestContext) -> str | None:
        if not self.fleet.catalog():
            return ""  # With no pod, a body that names no model must get 503 like the others, not 400.
        tenant = context.caller.tenant
        return min(tenant.models) if tenant and tenant.models and len(tenant.models) == 1 else self.models.only_model()


async def _edit(context: RequestContext) -> str | None:
    """Returns the salt that was set, if any."""
    context.body, salt = await bodies.off_loop_if_large(bodies.edited, context.body, context.caller.salt_key)
    return salt


def _number(header: str | None, most_digits: int) -> int | None:
    return int(header) if header and header.isascii() and header.isdecimal() and len(header) <= most_digits else None
