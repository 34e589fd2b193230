from tests.support.processes import free_address
from tests.support.scripted_pods import chat, eventually, rig
from warmpod_proto.runtime.addresses import Address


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
