"""Who holds what, from KV events alone. No I/O.

Write path: `events` decodes a batch, `layout` learns the cache's shape, `resolver` finds each store's keys, and
`cache` puts them in `tables`. Read path: `index` matches a prompt's keys, and `hits` applies the engine's rules.
"""

from warmpod_indexer.index.adoption import FindPrefix
from warmpod_indexer.index.cache import Applied, PodCache
from warmpod_indexer.index.dump import DumpError
from warmpod_indexer.index.events import batch_timestamp
from warmpod_indexer.index.faults import Fault
from warmpod_indexer.index.index import DEFAULT_MAX_BLOCKS, Index
from warmpod_indexer.index.slices import is_one_slice

__all__ = [
    "DEFAULT_MAX_BLOCKS",
    "Applied",
    "DumpError",
    "Fault",
    "FindPrefix",
    "Index",
    "PodCache",
    "batch_timestamp",
    "is_one_slice",
]
