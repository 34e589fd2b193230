"""Whose metrics are worth reading first, in a fleet too large to read them all every second."""

from collections.abc import Iterable

from warmpod_router.scheduling.state.target import Target

# `benchmarks/large_fleet.py` compares these weights with reading the pods in turn.
_IN_DOUBT = 10.0
_IN_USE = 2.0
_FULL_CACHE = 0.8


def urgency(ranks: Iterable[Target], now: float) -> float:
    """How many times as often as an idle pod's this pod's metrics should be read.

    The ledger already knows the routers' own requests. Metrics matter where they have shown more than those, or where
    a request is later than the ledger can explain.
    """
    weight = 1.0
    for target in ranks:
        load = target.engine
        if target.outside.in_flight or target.overdue(now) or (load and (load.waiting or load.kv_usage > _FULL_CACHE)):
            return _IN_DOUBT
        if target.in_flight:
            weight = _IN_USE
    return weight
