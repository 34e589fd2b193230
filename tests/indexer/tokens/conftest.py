import json
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.fleet.settings import FleetSettings
from warmpod_indexer.pods import PodSpec
from warmpod_indexer.tokens.settings import TokenizerChoice, TokenSettings
from warmpod_indexer.tokens.tokenizers import Tokenizers


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:
        yield stack.enter_async_context


@pytest.fixture
def tokens(start):
    """Makes `Tokenizers` for the pods at some URLs. `source` is the tokenizer of the model `demo`."""

    async def make(*urls, source=None, **options):
        registry = CollectorRegistry()
        fleet = await start(Fleet(FleetSettings(health_interval=0.5, pod=tuple(map(PodSpec.parse, urls))), registry))
        await fleet.settled()
        choices = (TokenizerChoice("demo", str(source)),) if source else ()
        tokenizers = await start(Tokenizers(TokenSettings(tokenizer=choices, **options), fleet, registry))

        async def parse(path, fields):
            return await tokenizers.parse(path, json.dumps({"model": "demo"} | fields).encode())

        async def prompt(path="/v1/chat/completions", **fields):
            return await tokenizers.prompt(await parse(path, fields))

        async def groups(path="/v1/chat/completions", **fields):
            """The tokens for each group, by its pods' URLs."""
            prompts = await tokenizers.prompts(await parse(path, fields))
            return {ids and frozenset(f"http://{id}" for id in ids): each.tokens.tolist() for each, ids in prompts}

        def count(name, **labels):
            return registry.get_sample_value(f"warmpod_{name}", labels)

        def way(way):
            return count("prompts_tokenized_total", way=way)

        return SimpleNamespace(prompt=prompt, groups=groups, count=count, way=way)

    return make
