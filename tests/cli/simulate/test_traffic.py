import gzip
import json

import pytest

from warmpod.simulate.trace import read_trace
from warmpod.simulate.traffic import token_ids
from warmpod.simulate.workloads import WORKLOADS, generate
from warmpod_proto.runtime.errors import UsageError

LINES = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 20, "hash_ids": [7, 8, 9]},
    {"timestamp": 3500, "input_length": 1024, "output_length": 5, "hash_ids": [7, 10]},
]
TEXT = "".join(json.dumps(line) + "\n" for line in LINES)


def read(tmp_path, content, hash_tokens=512):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(path, hash_tokens).arrivals


def common_prefix(one, other):
    return next(
        n for n, (a, b) in enumerate(zip(token_ids(one.prompt), token_ids(other.prompt), strict=False)) if a != b
    )


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.rstrip(),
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
        ('{"timestamp": 0, "input_length": 5, "output_length": 1}', "hash_ids"),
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
