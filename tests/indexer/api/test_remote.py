"""A router's view of indexers in other processes."""

import signal
from array import array
from contextlib import asynccontextmanager

import pytest
from prometheus_client import CollectorRegistry

from tests.support.central_indexer import CentralIndexer, stored
from tests.support.processes import free_address
from tests.support.scripted_pods import eventually
from warmpod_indexer.client.remote import RemoteScorer
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scorer import ScorerUnavailable
from warmpod_indexer.settings import RemoteSettings
from warmpod_proto.kv.events import BlockStored
from warmpod_proto.runtime.addresses import Address

TOKENS = array("Q", list(b"The quick brown fox!"))
PROMPT = Prompt("demo", TOKENS)


@asynccontextmanager
async def remote(*addresses, timeout=30.0):
    registry = CollectorRegistry()
    settings = RemoteSettings(indexer=tuple(map(Address.parse, addresses)), indexer_timeout=timeout)
    async with RemoteScorer(settings, registry) as scorer:

        async def has_replicas(count):
            await eventually(lambda: registry.get_sample_value("warmpod_remote_replicas") == count, "the replicas")

        yield scorer, has_replicas


async def hits(scorer, prompt=PROMPT, pods=None):
    return {score.pod: score.cached_tokens for score in await scorer.score(prompt, pods)}


async def test_scores_cross_the_wire(indexer):
    async with remote(indexer.grpc) as (scorer, _):
        await eventually(scorer.ready)
        assert await scorer.score(PROMPT) == indexer.client.score("demo", TOKENS).pods
        assert await hits(scorer, Prompt("demo", TOKENS, "pepper"), ["b:1"]) == {"b:1": 4}
        assert await hits(scorer, pods=[]) == {}
        for unmatchable in (Prompt("demo", TOKENS, estimated=True), Prompt("demo", TOKENS, reads_cache=False)):
            assert await hits(scorer, unmatchable) == {"a:1": 0, "b:1": 0, "c:1": 0}


async def test_a_late_a_frozen_and_a_woken_indexer():
    address = free_address()
    async with remote(address, timeout=0.5) as (scorer, has_replicas):
        with pytest.raises(ScorerUnavailable, match="no indexer answers"):
            await scorer.score(PROMPT)
        with CentralIndexer(grpc=address) as late:
            await has_replicas(1)
            late.process.send(signal.SIGSTOP)
            with pytest.raises(ScorerUnavailable, match="DEADLINE_EXCEEDED"):
                await scorer.score(PROMPT)
            await has_replicas(0)
            with pytest.raises(ScorerUnavailable, match="no indexer answers"):  # Without waiting, from now on.
                await scorer.score(PROMPT)
            late.process.send(signal.SIGCONT)
            await eventually(scorer.ready)


async def test_every_replica_heals_from_what_was_routed_and_one_may_die():
    with CentralIndexer() as one, CentralIndexer() as other:
        async with remote(one.grpc, other.grpc) as (scorer, has_replicas):
            await has_replicas(2)
            for replica in (one.wait(), other.wait()):
                replica.publish("a:1", "demo", stored(b"else"), BlockStored([901], 900, [9] * 4, 4, None, "GPU", None))
            scorer.note_routed("a:1", 0, PROMPT)
            # The store continues a prefix that neither replica has seen announced.
            orphan = BlockStored([903], 902, TOKENS[12:16].tolist(), 4, None, "GPU", None)
            for replica in (one, other):

                def healed(replica=replica):
                    replica.publish("a:1", "demo", orphan)
                    return replica.client.score("demo", TOKENS).pods[0].cached_tokens == 16

                await eventually(healed)

            one.process.kill()
            for _ in range(20):
                assert await hits(scorer) == {"a:1": 16}
