"""Picks load and start time out of an engine's `/metrics`.

vLLM's page has 700 lines and is read every second for each pod, so only the few wanted lines are parsed.
"""

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

from warmpod_indexer.pods import MAX_RANKS, EngineLoad

_FIELDS = {
    b"vllm:num_requests_running": "running",
    b"vllm:num_requests_waiting": "waiting",
    b"vllm:kv_cache_usage_perc": "kv_usage",
    b"vllm:gpu_cache_usage_perc": "kv_usage",
    b"vllm:cache_config_info": "cache_config",
    b"vllm:lora_requests_info": "adapters",
    b"sglang:num_running_reqs": "running",
    b"sglang:num_queue_reqs": "waiting",
    b"sglang:token_usage": "kv_usage",
    b"sglang:max_total_num_tokens": "cache_tokens",
    b"llamacpp:requests_processing": "running",
    b"llamacpp:requests_deferred": "waiting",
    b"process_start_time_seconds": "started_at",
}
_SAMPLE = re.compile(rb"\n(%b)(\{.*\})? +(\S+)" % b"|".join(_FIELDS))
_LARGEST = 2.0**53


class Gauges(NamedTuple):
    load: dict[int, EngineLoad]
    started_at: float | None


def read_gauges(page: bytes, now: float) -> Gauges:
    ranks: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    started_at, adapters_at, adapter_labels = None, -1.0, b""
    for name, labels, text in _SAMPLE.findall(b"\n" + page):
        field, value = _FIELDS[name], _number(text)
        if value is None:
            continue
        if field == "started_at":
            started_at = value
        elif field == "adapters":
            # Old series stay on the page. The value is the time at which each was true.
            if value > adapters_at:
                adapters_at, adapter_labels = value, labels
        elif (rank := _count(labels, b"engine") or _count(labels, b"dp_rank") or 0) < MAX_RANKS:
            if field == "cache_config":
                ranks[rank]["cache_tokens"] = _cache_tokens(labels)
            else:
                # SGLang repeats a value for each tensor-parallel rank.
                value = min(value, 1.0) if field == "kv_usage" else int(value)
                ranks[rank][field] = max(value, ranks[rank].get(field) or 0)
    active = frozenset(filter(None, _label(adapter_labels, b"running_lora_adapters").split(",")))
    limit = _count(adapter_labels, b"max_lora") or None
    load = {rank: EngineLoad(now, active_adapters=active, max_adapters=limit, **ranks[rank]) for rank in sorted(ranks)}
    return Gauges(load, started_at)


def _number(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and 0 <= value < _LARGEST else None


def _label(labels: bytes, name: bytes) -> str:
    match = re.search(rb'[{,] ?%b="((?:[^"\\]|\\.)*)"' % name, labels)
    return match[1].decode(errors="replace") if match else ""


def _count(labels: bytes, name: bytes) -> int:
    return int(_number(_label(labels, name).encode()) or 0)


def _cache_tokens(labels: bytes) -> int | None:
    stated = _count(labels, b"kv_cache_size_tokens")
    return stated or _count(labels, b"num_gpu_blocks") * _count(labels, b"block_size") or None
