"""A channel never loses a message quietly, since a request would then wait for ever or keep its load."""

import asyncio
from contextlib import closing

import pytest
import zmq

from warmpod_router.processes.channel import Channel


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (object(), "cannot be sent (TypeError)"),
        ("text", "cannot be taken (ValidationError)"),
        (0, "(ZeroDivisionError)"),
    ],
)
async def test_a_lost_batch_is_reported(tmp_path_factory, message, cause):
    folder, heard = tmp_path_factory.mktemp("c"), asyncio.Queue()

    def channel(own, peer):
        def receive(batch):
            heard.put_nowait([1 / number for number in batch])

        return closing(Channel(context, f"{folder}/{own}", f"{folder}/{peer}", int, receive, heard.put_nowait))

    with zmq.Context() as context, channel("a", "b") as sender, channel("b", "a"):
        async with asyncio.timeout(20):
            sender.send(2)
            assert await heard.get() == [0.5]
            sender.send(message)
            assert cause in await heard.get()
