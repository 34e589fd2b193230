"""What engines say about themselves, read without a socket."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod_indexer.fleet.gauges import read_gauges
from warmpod_indexer.fleet.reports import served_models, with_sglang_sources, with_vllm_sources
from warmpod_indexer.pods import EngineLoad, PodSpec, ServedModels

POD = PodSpec.parse("http://10.0.0.5:8000")
VLLM = b"""\
process_start_time_seconds 1.79816793451e+09
# HELP vllm:num_requests_running Number of requests in model execution batches.
vllm:num_requests_running{engine="0",model_name="m"} 3.0
vllm:num_requests_running{engine="1",model_name="m"} 5.0
vllm:num_requests_waiting{engine="0",model_name="a} 9 {b"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 77.0
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="m"} NaN
vllm:lora_requests_info{max_lora="2",running_lora_adapters="new,team/x",waiting_lora_adapters=""} 1.7981682e+09
vllm:lora_requests_info{max_lora="2",running_lora_adapters="old",waiting_lora_adapters=""} 1.7981680e+09
vllm:cache_config_info{hash_block_size="None",block_size="32",engine="0",num_gpu_blocks="48"} 1.0
vllm:cache_config_info{block_size="32",engine="1",num_gpu_blocks="None"} 1.0
"""


def encoded(value):
    return json.dumps(value).encode()


def test_vllm_gauges_are_read_by_rank():
    adapters = {"active_adapters": frozenset({"new", "team/x"}), "max_adapters": 2}
    assert read_gauges(VLLM, 7.0) == (
        {
            0: EngineLoad(7.0, running=3, waiting=2, kv_usage=0.25, cache_tokens=1536, **adapters),
            1: EngineLoad(7.0, running=5, **adapters),
        },
        1798167934.51,
    )


def test_sglang_tensor_ranks_are_not_added_up():
    page = b"".join(b'sglang:num_running_reqs{tp_rank="%d",dp_rank="1"} 4\n' % rank for rank in range(8))
    assert read_gauges(page + b'sglang:max_total_num_tokens{dp_rank="1"} 900\n', 0.0).load == {
        1: EngineLoad(0.0, running=4, cache_tokens=900)
    }


@given(st.integers(0, len(VLLM)), st.binary(max_size=12))
def test_a_damaged_metrics_page_gives_sane_numbers(at, junk):
    for load in read_gauges(VLLM[:at] + junk + VLLM[at:], 0.0).load.values():
        assert load.running >= 0 and load.waiting >= 0 and 0 <= load.kv_usage <= 1


def test_aliases_and_adapters_are_told_apart():
    listing = [
        {"id": "chat", "root": "org/base", "parent": None, "max_model_len": 4096},
        {"id": "alias", "root": "org/base"},
        {"id": "sql", "root": "/adapters/sql", "parent": "chat"},
    ]
    assert served_models(encoded({"data": listing})) == ServedModels(
        ("chat", "alias"), "org/base", {"sql": "/adapters/sql"}, 4096
    )


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"data": null}', b'{"data": [{"id": 5}]}', b"[" * 100_000])
def test_what_is_no_model_list_is_none(body):
    assert served_models(body) is None


def test_vllm_sources_give_ports_and_ranks():
    sources = {rank: {"endpoint": f"tcp://*:{5557 + rank}", "replay_endpoint": "tcp://*:5600"} for rank in range(2)}
    assert with_vllm_sources(POD, encoded(sources)) == PodSpec.parse(
        "http://10.0.0.5:8000,events=tcp://10.0.0.5:5557,replay=tcp://10.0.0.5:5600,ranks=2"
    )


@pytest.mark.parametrize(
    "source",
    [
        {"endpoint": "tcp://10.9.9.9:5557"},
        {"endpoint": "ipc:///tmp/events"},
        {"endpoint": "tcp://*:5557", "publisher": "null"},
        {"endpoint": "tcp://*:5557", "enable_kv_cache_events": False},
    ],
)
def test_an_engine_cannot_name_another_host_or_a_dead_port(source):
    assert with_vllm_sources(POD, encoded({0: source})) is None


def test_sglang_sources():
    info = {"kv_events": {"endpoint_host": "*", "endpoint_port_base": 5557, "dp_size": 4}}
    expected = PodSpec.parse("http://10.0.0.5:8000,events=tcp://10.0.0.5:5557,ranks=4")
    assert with_sglang_sources(POD, encoded(info)) == expected
    assert with_sglang_sources(POD, encoded({"kv_events": None})) is None
