import time
from types import SimpleNamespace

from tests.support.processes import free_address
from tests.support.scripted_pods import chat, eventually, rig
from warmpod_proto.runtime.addresses import Address
from warmpod_router.status import board


async def test_with_its_indexer_away_a_router_still_shows_pods_and_decisions_but_no_prompt():
    async with rig(1, indexer=(Address.parse(free_address()),)) as router:
        assert (await router.post(chat("a private matter", cache_salt="a private salt"))).status == 200
        await eventually(lambda: router.server.pipeline.in_flight == 0)
        answer = await router.session.get(f"{router.admin}/v1/status")
        status = await answer.json()
        assert status["indexer_problem"] == "no indexer answers"
        assert [(pod["state"], pod["healthy"], pod["requests"]) for pod in status["pods"]] == [(None, True, 1)]
        assert [decision["pod"] for decision in status["decisions"]] == [router.pods[0].id]
        assert "private" not in await answer.text()
        assert (await router.session.get(f"{router.admin}/v1/status?window=5")).status == 400


async def test_the_account_and_the_pods_counts_follow_the_window(monkeypatch):
    async def counts(window):
        status = await (await router.session.get(f"{router.admin}/v1/status?window={window}")).json()
        return status["pods"][0]["requests"], sum(status["token_account"].values()) > 0, len(status["refusals"])

    async with rig(1) as router:
        await router.post(chat())
        await router.post(chat(model="unknown"))
        assert await counts(120) == (1, True, 1)
        monkeypatch.setattr(board, "time", SimpleNamespace(time=time.time, monotonic=lambda: time.monotonic() + 200))
        assert [await counts(120), await counts(900)] == [(0, False, 0), (1, True, 1)]
