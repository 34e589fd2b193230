"""The per-token and per-block loops: native where the C++ module was built, else its Python twin.

Both have the interface that `twin` documents. Lists of ids, hashes and keys cross it as packed 64-bit words.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmpod_indexer.kernel import twin as _kernel
else:
    try:
        from warmpod_indexer import _native as _kernel
    except ImportError:
        from warmpod_indexer.kernel import twin as _kernel

__all__ = [
    "NATIVE",
    "BlockTable",
    "KeyTable",
    "chain",
    "count_values",
    "cut_ids",
    "cut_text",
    "key_of",
    "keys_of",
    "parse_ids",
    "split_batch",
    "whole_values",
]

NATIVE = _kernel.__name__.endswith("_native")

BlockTable = _kernel.BlockTable
KeyTable = _kernel.KeyTable
chain = _kernel.chain
count_values = _kernel.count_values
cut_ids = _kernel.cut_ids
cut_text = _kernel.cut_text
key_of = _kernel.key_of
keys_of = _kernel.keys_of
parse_ids = _kernel.parse_ids
split_batch = _kernel.split_batch
whole_values = _kernel.whole_values
