"""Reads the JSON pages on which engines describe themselves, and `/v1/models`, which they all have."""

from typing import TypeVar

import msgspec

from warmpod_indexer.pods import ServedModels
from warmpod_proto.runtime.addresses import Endpoint

_Page = TypeVar("_Page")

# Decoding time goes by the number of values. vLLM's listing of 16,384 adapters is within both limits.
_MAX_OBJECTS, _MAX_VALUES = 40_000, 400_000
_MAX_VERSION_LENGTH, _MAX_ENDPOINT_LENGTH = 40, 300


class _LlamaCppMeta(msgspec.Struct, gc=False):
    n_ctx: int | None = None


class _ModelCard(msgspec.Struct, gc=False):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    meta: _LlamaCppMeta | None = None


class _ModelCards(msgspec.Struct):
    data: list[_ModelCard] | None


def decode(page: bytes, shape: type[_Page]) -> _Page:
    """Raises `ValueError` if the page has another shape, or would take long to decode."""
    if page.count(b"{") > _MAX_OBJECTS or page.count(b",") > _MAX_VALUES:
        raise ValueError("it has too many values")
    try:
        return msgspec.json.decode(page, type=shape)
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def served_models(page: bytes) -> ServedModels | None:
    """Reads `/v1/models`. None if it lists no base model, or is no model list."""
    try:
        models = decode(page, _ModelCards).data or []
    except ValueError:
        return None
    bases = [model for model in models if not model.parent]
    if not bases:
        return None
    first = bases[0]
    return ServedModels(
        names=tuple(dict.fromkeys(model.id for model in bases)),
        root=first.root,
        adapters={model.id: model.root for model in models if model.parent},
        max_model_len=first.max_model_len or (first.meta.n_ctx if first.meta else None),
        owner=first.owned_by,
    )


def endpoint_or_none(text: str | None) -> Endpoint | None:
    try:
        return Endpoint.parse(text) if text and len(text) <= _MAX_ENDPOINT_LENGTH else None
    except ValueError:
        return None


def printable_version(text: str | None) -> str | None:
    """A version goes into logs and pages, so it is kept short and on one line."""
    return "".join(filter(str.isprintable, (text or "")[:_MAX_VERSION_LENGTH])) or None
