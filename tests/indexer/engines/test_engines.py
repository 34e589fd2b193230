"""What engines say about themselves, read without a socket."""

import contextlib
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import recordings
from warmpod_indexer import engines
from warmpod_indexer.engines import Engine
from warmpod_indexer.engines.gauges import GaugeReader, read_gauges
from warmpod_indexer.engines.llama_cpp import LlamaCpp
from warmpod_indexer.engines.pages import served_models
from warmpod_indexer.engines.sglang import Sglang
from warmpod_indexer.engines.vllm import Vllm
from warmpod_indexer.engines.worker import WarmpodWorker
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
    assert read_gauges(VLLM, Vllm.metrics, 7.0) == (
        {
            0: EngineLoad(7.0, running=3, waiting=2, kv_usage=0.25, cache_tokens=1536, **adapters),
            1: EngineLoad(7.0, running=5, **adapters),
        },
        1798167934.51,
        0,
        False,
    )


def test_sglang_tensor_ranks_are_not_added_up():
    page = b"".join(b'sglang:num_running_reqs{tp_rank="%d",dp_rank="1"} 4\n' % rank for rank in range(8))
    assert read_gauges(page + b'sglang:max_total_num_tokens{dp_rank="1"} 900\n', Sglang.metrics, 0.0).load == {
        1: EngineLoad(0.0, running=4, cache_tokens=900)
    }


@given(st.integers(0, len(VLLM)), st.binary(max_size=12))
def test_a_damaged_metrics_page_gives_sane_numbers(at, junk):
    for load in read_gauges(VLLM[:at] + junk + VLLM[at:], Vllm.metrics, 0.0).load.values():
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


def test_a_listing_that_would_take_long_to_decode_is_none():
    def listing(adapters):
        return encoded({"data": [{"id": "m"}, *({"id": f"a{n}", "parent": "m"} for n in range(adapters))]})

    assert len(served_models(listing(16_384)).adapters) == 16_384
    assert served_models(listing(50_000)) is None


def test_llama_cpp_s_context_length_is_read():
    models = served_models(encoded({"data": [{"id": "m", "owned_by": "llamacpp", "meta": {"n_ctx": 2048}}]}))
    assert (models.max_model_len, engines.by_owner(models.owner)) == (2048, LlamaCpp)


def test_a_large_metrics_page_is_read_in_slices_and_loses_no_line():
    lines = (b'vllm:num_requests_running{engine="%d",pad="%b"} %d\n' % (n, b"x" * 9000, n) for n in range(200))
    page = b"".join(lines) + b"# " + b"y" * 10**6 + b'\nvllm:num_requests_waiting{engine="0"} 7'
    reader = GaugeReader(Vllm.metrics)
    assert len(list(reader.read(page))) > 10
    load = reader.gauges(0.0).load
    assert [each.running for each in load.values()] == list(range(200)) and load[0].waiting == 7


@pytest.mark.parametrize("first", [1, 300])
def test_vllm_s_ranks_are_numbered_within_their_pod(first):
    page = b"".join(b'vllm:num_requests_running{engine="%d"} %d\n' % (first + rank, rank + 5) for rank in (1, 0))
    gauges = read_gauges(page, Vllm.metrics, 0.0)
    assert ({rank: load.running for rank, load in gauges.load.items()}, gauges.first_rank) == ({0: 5, 1: 6}, first)


def vllm_spec(sources):
    return Vllm().read("/kv_event_sources", encoded(sources)).with_event_sources(POD)


def test_vllm_sources_give_ports_and_ranks():
    sources = {rank: {"endpoint": f"tcp://*:{5557 + rank}", "replay_endpoint": "tcp://*:5600"} for rank in range(2)}
    assert vllm_spec(sources) == PodSpec.parse(
        f"{POD.url},events=tcp://10.0.0.5:5557,replay=tcp://10.0.0.5:5600,ranks=2"
    )


@pytest.mark.parametrize(("events", "replay"), [(5557, 5657), (5559, 5659)])
def test_a_later_rank_is_dialled_where_it_binds_whichever_port_was_given(events, replay):
    given = PodSpec.parse(f"{POD.url},events=tcp://10.0.0.5:{events},replay=tcp://10.0.0.5:{replay}")
    sources = {2: {"endpoint": "tcp://*:5559", "replay_endpoint": "tcp://*:5659"}}
    spec = Vllm().read("/kv_event_sources", encoded(sources)).with_rank_ports(replace(given, first_rank=2))
    assert (spec.events.address.port, spec.replay.address.port) == (5559, 5659)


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
    assert vllm_spec({0: source}) == POD


def sglang(**info):
    return Sglang().read("/server_info", encoded(info))


def test_sglang_sources():
    engine = sglang(kv_events={"endpoint_host": "*", "endpoint_port_base": 5557, "dp_size": 4})
    assert engine.with_event_sources(POD) == PodSpec.parse(f"{POD.url},events=tcp://10.0.0.5:5557,ranks=4")
    assert sglang(kv_events=None).with_event_sources(POD) == POD
    assert [each.publishes for each in (engine, sglang(kv_events=None), sglang())] == [True, False, None]


@pytest.mark.parametrize(
    ("host", "device"), [("max_host_loras", "max_device_loras"), ("max_loaded_loras", "max_loras_per_batch")]
)
def test_sglang_s_adapter_seats_are_read_under_their_old_and_new_names(host, device):
    assert [sglang(**{host: kept, device: 2}).adapter_seats for kept in (None, 5)] == [2, 5]


def test_sglang_s_hybrid_models_are_recognised():
    plain, window, mamba = (
        Sglang().read("/server_info", recordings.sglang_server_info(name)) for name in ("two_ranks", "swa", "mamba")
    )
    assert "window" in window.unannounced_state and "Mamba" in mamba.unannounced_state
    assert (str(plain), plain.unannounced_state, plain.ranks, plain.block_size) == ("sglang 1.0.1", None, 2, 16)


@pytest.mark.parametrize(
    ("model", "fields", "adapter"),
    [
        ("s3://m", {}, None),
        ("other:a", {}, None),
        ("s3://m:a", {"lora_path": "b"}, "a"),
        ("s3://m", {"lora_path": "b"}, "b"),
        (Sglang().adapter_model("s3://m", "team:a"), {}, "team:a"),
    ],
)
def test_sglang_selects_adapters_in_its_own_ways(model, fields, adapter):
    served = ServedModels(("s3://m",), adapters=dict.fromkeys(("a", "b", "team:a")))
    catalog = dict.fromkeys((*served.names, *served.adapters), served)
    assert Sglang.selected_adapter(model, fields, catalog) == adapter
    assert Vllm.selected_adapter(model, fields, catalog) is None


@pytest.mark.parametrize(
    ("engine", "chat", "messages", "embeddings"),
    [
        (Vllm(version="0.26.0"), True, False, True),
        (Vllm(version="0.27.1"), True, True, True),
        (Vllm(version="0.100.0rc1.dev5+g1234"), True, True, True),
        (Vllm(version="0.1.dev1+g1234"), True, None, None),
        (Vllm(), True, None, None),
        (Sglang(version="0.5.23"), True, False, False),
        (Sglang(version="1.0.1"), True, True, False),
        (Sglang(version="0.5.23", prefix_caching=False), True, True, True),
        (LlamaCpp(version="b9222-3c585b3"), False, False, False),
        (WarmpodWorker(), True, True, True),
        (Engine(), None, None, None),
    ],
)
def test_which_routes_honour_a_salt(engine, chat, messages, embeddings):
    routes = ("/v1/chat/completions", "/v1/messages", "/v1/embeddings", "/v1/messages/count_tokens")
    assert tuple(map(engine.isolates, routes)) == (chat, messages, embeddings, True)


@pytest.mark.parametrize(
    ("message", "by_client"),
    [
        ("[json.exception.parse_error.101] parse error at line 1, column 4", True),
        ("Failed to parse messages: Missing 'role' in message", True),
        ("image input is not supported - hint: if this is unexpected", True),
        ("Compute error.", False),
        ("Context size has been exceeded.", False),
    ],
)
def test_llama_cpp_s_500_for_a_client_s_mistake(message, by_client):
    body = encoded({"error": {"code": 500, "message": message, "type": "server_error"}})
    assert (LlamaCpp().is_client_error(500, body), Vllm().is_client_error(500, body)) == (by_client, False)


@pytest.mark.parametrize("engine", engines.ENGINES)
@given(page=st.binary(max_size=20) | st.sampled_from([b"[]", b"{}", b"null", b'{"version": 5}', b"[" * 100_000]))
def test_a_page_of_another_kind_is_read_or_raises_value_error(engine, page):
    for path in engine.pages:
        with contextlib.suppress(ValueError):
            assert engine().read(path, page).with_event_sources(POD) == POD
