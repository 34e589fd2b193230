"""`/v1/models`: the union of what the pods serve."""

import time
from collections.abc import Callable

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.pods import ServedModels
from warmpod_proto.runtime.errors import model_not_found

_STARTED = int(time.time())


def list_models(fleet: Fleet, may_use: Callable[[str], bool]) -> dict[str, object]:
    entries = [_entry(name, served) for name, served in sorted(fleet.catalog().items()) if may_use(name)]
    return {"object": "list", "data": entries}


def describe_model(fleet: Fleet, name: str, may_use: Callable[[str], bool]) -> dict[str, object]:
    served = fleet.catalog().get(name)
    if served is None or not may_use(name):
        raise model_not_found(name)
    return _entry(name, served)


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
