"""Why an event could not be used."""

from enum import StrEnum


class Fault(StrEnum):
    UNDECODABLE_BATCH = "undecodable_batch"
    MALFORMED_EVENT = "malformed_event"
    UNKNOWN_EVENT = "unknown_event"
    UNKNOWN_PARENT = "unknown_parent"
    UNKNOWN_HASH = "unknown_hash"
    UNKNOWN_REMOVAL = "unknown_removal"
    UNNAMED_ADAPTER = "unnamed_adapter"
    ODD_SHAPE = "odd_shape"
    FOREIGN = "foreign"
    LIMIT = "limit"

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Fault.UNDECODABLE_BATCH: "a message is not a batch of KV events",
    Fault.MALFORMED_EVENT: "an event has fields of the wrong type or length",
    Fault.UNKNOWN_EVENT: "an event has an unknown tag",
    Fault.UNKNOWN_PARENT: "a store continues a block that was never seen",
    Fault.UNKNOWN_HASH: "a sparse or offload store names a block that was never seen",
    Fault.UNKNOWN_REMOVAL: "a removal names a block that was never seen",
    Fault.UNNAMED_ADAPTER: "a store belongs to an adapter with no name (vLLM names them since 0.14)",
    Fault.ODD_SHAPE: "a store's block size or lookahead does not fit the cache, as with --prefix-match-unit",
    Fault.FOREIGN: "an event is about remote storage or another owner's cache",
    Fault.LIMIT: "an event is too large, or would pass the limit on blocks, groups or tiers",
}

HARMLESS = frozenset({Fault.UNKNOWN_EVENT, Fault.UNKNOWN_REMOVAL, Fault.FOREIGN})
"""After any other fault, the engine may hold blocks that the index does not list."""
