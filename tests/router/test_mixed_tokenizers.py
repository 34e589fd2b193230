"""Pods of one name that tokenize differently, as in a canary."""

from tests.support.chats import said, smol_folder
from tests.support.engines import worker
from tests.support.processes import free_endpoint
from tests.support.scripted_pods import eventually, router
from warmpod_proto.runtime.addresses import Endpoint


async def test_every_turn_finds_its_pod_and_is_predicted_with_that_pods_tokens():
    events = [free_endpoint(), free_endpoint()]
    canary = {"model": str(smol_folder()), "served_model_name": ("demo",)}
    async with (
        worker(events=Endpoint.parse(events[0])) as usual,
        worker(events=Endpoint.parse(events[1]), **canary) as other,
        router([f"{usual},events={events[0]}", f"{other},events={events[1]}"], policy="threshold") as it,
    ):
        await eventually(it.is_ready)
        chats, pods = [[said("system", f"{n} " + f"topic {n} is long. " * 30)] for n in range(4)], []
        for turn in range(3):
            for messages in chats:
                messages.append(said("user", f"Question {turn}"))
                response = await it.post({"model": "demo", "messages": messages, "max_tokens": 1})
                reported = (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]
                assert int(response.headers["x-warmpod-cached-tokens"]) == reported
                assert reported > 100 or not turn
                pods.append(response.headers["x-warmpod-pod"])
        assert len(set(pods)) == 2
        assert pods == pods[:4] * 3
