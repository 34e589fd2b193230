"""All that is known of each serving engine, one file an engine. No I/O: the fleet fetches the pages."""

from collections.abc import Mapping

from warmpod_indexer.engines.base import Engine
from warmpod_indexer.engines.llama_cpp import LlamaCpp
from warmpod_indexer.engines.sglang import Sglang
from warmpod_indexer.engines.vllm import Vllm
from warmpod_indexer.engines.worker import WarmpodWorker
from warmpod_indexer.pods import Catalog
from warmpod_indexer.tokens.request import InferenceRequest

__all__ = [
    "ENGINES",
    "IDENTIFYING_PAGES",
    "PRIORITY_HEADERS",
    "STRIPPED_OPTIONS",
    "TRANSFER_FIELDS",
    "TRANSFER_HEADERS",
    "Engine",
    "by_owner",
    "by_pages",
    "can_split",
    "listed_name",
]

ENGINES: tuple[type[Engine], ...] = (Vllm, Sglang, LlamaCpp, WarmpodWorker)
PRIORITY_HEADERS = tuple({engine.priority_header for engine in ENGINES if engine.priority_header})
IDENTIFYING_PAGES = ("/metrics", "/kv_event_sources", "/server_info")
"""What `by_pages` goes by."""
STRIPPED_OPTIONS = {field: names for engine in ENGINES for field, names in engine.stripped_options.items()}
TRANSFER_FIELDS = frozenset(field for engine in ENGINES for field in engine.transfer_fields)
TRANSFER_HEADERS = frozenset(header for engine in ENGINES for header in engine.transfer_headers)


def by_owner(owner: str | None) -> type[Engine] | None:
    """The engine that writes this `owned_by` in `/v1/models`."""
    return next((engine for engine in ENGINES if engine.owner == owner), None)


def by_pages(pages: Mapping[str, bytes]) -> type[Engine] | None:
    """The engine that serves these pages, for a pod whose `/v1/models` a proxy has rewritten."""
    return next((engine for engine in ENGINES if engine.serves(pages)), None)


def can_split(request: InferenceRequest) -> bool:
    """Whether every engine that has the choice may split the request."""
    return all(engine.can_split(request) for engine in ENGINES)


def listed_name(model: str, fields: Mapping[str, object], catalog: Catalog) -> str:
    """The name in `/v1/models` of what a request asks for. A client may select an adapter in any engine's way."""
    for engine in ENGINES:
        if adapter := engine.selected_adapter(model, fields, catalog):
            return adapter
    return model
