"""The status page of the admin port."""

from warmpod_router.status.board import StatusBoard
from warmpod_router.status.history import Decision

__all__ = ["Decision", "StatusBoard"]
