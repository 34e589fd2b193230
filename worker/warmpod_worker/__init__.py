"""What runs in a serving pod: the engine, its models and the sidecar."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmpod_worker.backend import AdapterBuffer, AdapterError
    from warmpod_worker.server import serve
    from warmpod_worker.settings import WorkerSettings
    from warmpod_worker.worker import Worker

__all__ = ["AdapterBuffer", "AdapterError", "Worker", "WorkerSettings", "serve"]

_MODULES = {
    "AdapterBuffer": "backend",
    "AdapterError": "backend",
    "Worker": "worker",
    "WorkerSettings": "settings",
    "serve": "server",
}


def __getattr__(name: str) -> object:
    # On demand, since the sidecar and the simulator import this package and need no server or tokenizer.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
