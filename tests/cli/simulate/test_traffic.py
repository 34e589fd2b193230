import gzip
import json

import pytest

from warmpod.simulate.blocks import BlockedRequest
from warmpod.simulate.trace import read_trace
from warmpod.simulate.workloads import WORKLOADS, generate
from warmpod_proto.runtime.errors import UsageError

LINES = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 20, "hash_ids": [7, 8, 9]},
    {"timestamp": 3500, "input_length": 1024, "output_length": 5, "hash_ids": [7, 10]},
]
TEXT = "".join(json.dumps(line) + "\n" for line in LINES)


def read(tmp_path, content, **options):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(path, **options).arrivals


def common_prefix(one, other):
    keys = (BlockedRequest(each, 1).keys for each in (one, other))
    return next(n for n, (a, b) in enumerate(zip(*keys, strict=False)) if a != b)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        "# Monday, 9 to 10\n" + TEXT.rstrip(),
        "\n" + TEXT.replace("\n", "\r\n\r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode(), mtime=0),
        "".join(reversed(TEXT.splitlines(keepends=True))),
        TEXT.replace("1100", "1100.0").replace("1024", '"1024"').replace("[7, 10]", '["7", "x"]'),
        TEXT.replace("{", '{"note": "caf\xe9", ').encode("latin-1"),
    ],
    ids=["plain", "no last newline", "blank lines", "BOM", "UTF-16", "gzip", "unsorted", "other types", "more keys"],
)
def test_a_trace_is_read_however_it_was_saved(tmp_path, content):
    first, second = read(tmp_path, content)
    assert [(each.time, each.prompt_tokens, each.output.length) for each in (first, second)] == [
        (0, 1100, 20),
        (2.5, 1024, 5),
    ]
    assert common_prefix(first, second) == 512


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("not json", "JSON is malformed"),
        ("[1]", "Expected `object`"),
        ('{"timestamp": 0, "input_length": 5}', "output_length"),
        ('{"input_length": 5, "output_length": 1}', "needs a `timestamp`"),
        (json.dumps(LINES[0] | {"input_length": -4}), "input_length"),
        (json.dumps(LINES[0] | {"output_length": 1.5}), "output_length"),
        (json.dumps(LINES[0] | {"timestamp": "noon"}), "timestamp"),
        (json.dumps(LINES[0] | {"hash_ids": [None]}), "hash_ids"),
        (json.dumps(LINES[0] | {"hash_ids": list(range(69))}), "--hash-tokens"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    with pytest.raises(UsageError, match=f"line 4: .*{cause}"):
        read(tmp_path, TEXT + "\n" + line)


def test_an_empty_trace_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no requests"):
        read(tmp_path, "\n")


def test_tokens_without_an_id_are_shared_with_nothing(tmp_path):
    line = json.dumps({"timestamp": 0, "input_length": 40, "output_length": 0, "hash_ids": [1, 2]}) + "\n"
    first, second = read(tmp_path, line * 2, hash_tokens=16)
    assert (first.prompt_tokens, first.output.length, common_prefix(first, second)) == (40, 1, 32)


def lines_of(*rows):
    return "".join(json.dumps({"input_length": 32, "output_length": 8} | row) + "\n" for row in rows)


def test_alibabas_trace_has_seconds_and_ids_of_16_tokens(tmp_path):
    rows = [{"chat_id": n, "parent_chat_id": -1, "timestamp": n / 2, "hash_ids": [1, 2 + n]} for n in range(2)]
    first, second = read(tmp_path, lines_of(*rows))
    assert (second.time, common_prefix(first, second)) == (0.5, 16)


@pytest.mark.parametrize("origin", [0.25, 1_700_000_000])
def test_a_doubtful_time_unit_is_asked_for(tmp_path, origin):
    content = lines_of(*({"timestamp": origin + n} for n in range(3)))
    with pytest.raises(UsageError, match=r"may be seconds.*--time-unit"):
        read(tmp_path, content)
    assert [read(tmp_path, content, time_unit=unit)[2].time for unit in ("s", "ms")] == pytest.approx([2, 0.002], 1e-3)


@pytest.mark.parametrize(("gap", "warned"), [(1, True), (100.5, True), (100, False), (0, False)])
def test_a_time_unit_that_is_only_likely_is_taken_with_a_warning(tmp_path, caplog, gap, warned):
    assert read(tmp_path, lines_of({"timestamp": 0}, {"timestamp": gap}))[1].time == gap / 1000
    assert ("--time-unit" in caplog.text) == warned


def test_turns_follow_the_one_before_in_their_session_and_agent(tmp_path):
    rows = [{"session_id": "a"}, {"session_id": "b"}, {"session_id": "a", "agent": "x"}, {}]
    rows += [{"session_id": "a", "think_ms": 500}, {"session_id": "b"}]
    arrivals = read(tmp_path, lines_of(*(row | {"timestamp": n * 1000, "hash_ids": []} for n, row in enumerate(rows))))
    assert [(each.follows, each.think_seconds) for each in arrivals] == [(None, 0)] * 4 + [(0, 0.5), (1, 4)]
    assert {each.prompt_tokens for each in arrivals} == {32}


def test_aiperfs_turns_add_to_their_history(tmp_path, caplog):
    second_turn = {"session_id": 1, "delay": 2000, "input_length": None, "text_input": "word" * 10}
    first, second = read(tmp_path, lines_of({"session_id": 1}, second_turn))
    assert (second.time, second.think_seconds, second.prompt_tokens) == (2, 2, 32 + 8 + 10)
    assert common_prefix(first, second) == 40
    assert "4 characters a token" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03.9799600,40,5\n2023-11-16 18:17:06.4799600,30,0\n",
        '\ufefftimestamp, contexttokens, generatedtokens\r\n"2024-05-10 00:00:00+00:00",40,5\r\n,,\r\n'
        "2024-05-10 01:00:02.5+01:00,30,1",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,ChatGPT,40,5,45,API log\n6,GPT-4,0,0,0,API log\n7.5,GPT-4,30,1,31,API log\n",
    ],
    ids=["Azure", "Azure, saved again", "BurstGPT"],
)
def test_csv_traces_are_read(tmp_path, content):
    first, second = read(tmp_path, content)
    assert [(each.time, each.prompt_tokens, each.output.length) for each in (first, second)] == [
        (0, 40, 5),
        (2.5, 30, 1),
    ]
    assert common_prefix(first, second) == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [("time,in,out\n1,2,3", "Azure's columns"), ("Timestamp,Request tokens,Response tokens\n1,2", "line 2: .*columns")],
)
def test_a_bad_csv_is_refused(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_follows_from_its_seed(name):
    arrivals = generate(name, 200, seed=1).arrivals
    assert len(arrivals) == 200
    assert [each.time for each in arrivals] == sorted(each.time for each in arrivals)
    assert arrivals == generate(name, 300, seed=1).arrivals[:200]
    assert arrivals != generate(name, 200, seed=2).arrivals


def test_the_shared_prefix_workload_has_its_published_shape():
    arrivals = generate("shared-prefix", 1500, seed=0).arrivals
    assert len({each.prompt[0] for each in arrivals}) == 150
    assert len({each.prompt for each in arrivals}) == 750
    assert {(each.prompt[0].length, each.prompt_tokens, each.output.length) for each in arrivals} == {
        (6000, 7200, 1000)
    }


@pytest.mark.parametrize("tokens", [1, 128, 7000, 7500, 8198])
def test_requests_are_cut_to_fit_a_cache(tokens):
    traffic = generate("shared-prefix", 3, seed=0)
    assert traffic.cut_to(8199) == (traffic, 0)
    cut, count = traffic.cut_to(tokens)
    assert count == 3
    for arrival in cut.arrivals:
        assert arrival.prompt_tokens + arrival.output.length == tokens + 1
        assert arrival.prompt_tokens > 0 < arrival.output.length
