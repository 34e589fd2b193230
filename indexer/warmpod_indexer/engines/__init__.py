"""All that is known of each serving engine, one file an engine. No I/O: the fleet fetches the pages."""

from collections.abc import Mapping

from warmpod_indexer.engines.base import Engine
from warmpod_indexer.engines.llama_cpp import LlamaCpp
from warmpod_indexer.engines.sglang import Sglang
from warmpod_indexer.engines.vllm import Vllm
from warmpod_indexer.engines.worker import WarmpodWorker

__all__ = ["ENGINES", "Engine", "by_owner", "by_pages"]

ENGINES: tuple[type[Engine], ...] = (Vllm, Sglang, LlamaCpp, WarmpodWorker)


def by_owner(owner: str | None) -> type[Engine] | None:
    """The engine that writes this `owned_by` in `/v1/models`."""
    return next((engine for engine in ENGINES if engine.owner == owner), None)


def by_pages(pages: Mapping[str, bytes]) -> type[Engine] | None:
    """The engine that serves these pages, for a pod whose `/v1/models` a proxy has rewritten."""
    return next((engine for engine in ENGINES if engine.serves(pages)), None)
