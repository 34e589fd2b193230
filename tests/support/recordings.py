"""Recordings of real vLLM and SGLang: what each published, between requests whose `cached_tokens` it reported."""

import base64
import json
import lzma
from array import array
from functools import cache
from pathlib import Path
from typing import NamedTuple

from warmpod_indexer.prompt import MediaSpan, Prompt

FOLDER = Path(__file__).parents[1] / "recordings"
NAMES = sorted(path.name.removesuffix(".jsonl.xz") for path in FOLDER.glob("*.jsonl.xz"))
PREDICTABLE = [name for name in NAMES if "_x_" not in name]


class Batch(NamedTuple):
    seq: int
    payload: bytes


class Probe(NamedTuple):
    prompt: Prompt
    cached_tokens: int
    line: dict


@cache
def read(name):
    """The recording's first line, which describes it, and its batches and probes in order."""
    meta, *lines = map(json.loads, lzma.decompress((FOLDER / f"{name}.jsonl.xz").read_bytes()).splitlines())
    return meta, [_step(line) for line in lines]


def sglang_server_info(name):
    """What `/server_info` said of `two_ranks`, `swa` or `mamba`."""
    pages = json.loads(lzma.decompress((FOLDER / "sglang_1.0.1_server_info.json.xz").read_bytes()))
    return json.dumps(pages[name]).encode()


def _step(line):
    if line["kind"] == "frames":
        _, seq, payload = map(base64.b64decode, line["frames"])
        return Batch(int.from_bytes(seq), payload)
    media = tuple(MediaSpan(*span) for span in line.get("media", ()))
    prompt = Prompt(line["model"], array("Q", line["token_ids"]), line.get("cache_salt"), media)
    return Probe(prompt, line["cached_tokens"], line)
