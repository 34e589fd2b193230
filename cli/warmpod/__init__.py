"""A KV-cache-aware router and indexer for LLM fleets."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmpod_indexer.client.asynchronous import AsyncClient
    from warmpod_indexer.client.blocking import Client
    from warmpod_indexer.client.common import ClientError
    from warmpod_indexer.scorer import PodStatus
    from warmpod_indexer.scores import PodScore, PodState, Scores
    from warmpod_proto.runtime.security import ClientTls

__all__ = ["AsyncClient", "Client", "ClientError", "ClientTls", "PodScore", "PodState", "PodStatus", "Scores"]

# Loaded on first use: every command imports this package, and most need no gRPC client.
_MODULES = {
    "AsyncClient": "warmpod_indexer.client.asynchronous",
    "Client": "warmpod_indexer.client.blocking",
    "ClientError": "warmpod_indexer.client.common",
    "ClientTls": "warmpod_proto.runtime.security",
    "PodScore": "warmpod_indexer.scores",
    "PodState": "warmpod_indexer.scores",
    "PodStatus": "warmpod_indexer.scorer",
    "Scores": "warmpod_indexer.scores",
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'warmpod' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)
