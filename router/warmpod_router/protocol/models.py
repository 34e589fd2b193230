"""`/v1/models`: the union of what the pods serve."""

import time
from collections.abc import Callable, Mapping

from warmpod_indexer.pods import Catalog, ServedModels
from warmpod_proto.runtime.errors import model_not_found
from warmpod_router.protocol.aliases import Alias

_STARTED = int(time.time())


def list_models(catalog: Catalog, aliases: Mapping[str, Alias], may_use: Callable[[str], bool]) -> dict[str, object]:
    entries = [_find(catalog, aliases, name) for name in sorted({*catalog, *aliases}) if may_use(name)]
    return {"object": "list", "data": list(filter(None, entries))}


def describe_model(
    catalog: Catalog, aliases: Mapping[str, Alias], name: str, may_use: Callable[[str], bool]
) -> dict[str, object]:
    if not (may_use(name) and (entry := _find(catalog, aliases, name))):
        raise model_not_found(name)
    return entry


def _find(catalog: Catalog, aliases: Mapping[str, Alias], name: str) -> dict[str, object] | None:
    """An alias is described by its heaviest model, with the shortest context of them all."""
    weights = aliases[name].weights if name in aliases else [(name, 1.0)]
    if not (known := {model: weight for model, weight in weights if weight and model in catalog}):
        return None
    entry = _entry(heaviest := max(known, key=known.__getitem__), catalog[heaviest])
    if name in aliases:
        contexts = filter(None, (catalog[model].max_model_len for model in known))
        entry |= {"id": name, "max_model_len": min(contexts, default=None)}
    return entry


def _entry(name: str, served: ServedModels) -> dict[str, object]:
    is_base = name in served.names
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "warmpod",
        "root": served.root if is_base else served.adapters[name],
        "parent": None if is_base else served.names[0],
        "max_model_len": served.max_model_len if is_base else None,
    }
