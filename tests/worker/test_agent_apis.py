"""Messages and Responses on the worker, through Anthropic's and OpenAI's own SDKs."""

import anthropic
import openai
import pytest

from tests.support.chats import said
from tests.worker.serving import serving, until
from warmpod_worker.api import response_routes

STORY = "Once upon a time, the tide came in. " * 4
SLOW = {"step_ms": 20}


def claude(pod, key="none"):
    return anthropic.AsyncAnthropic(base_url=f"http://{pod.settings.listen}", api_key=key, max_retries=0)


def gpt(pod):
    return openai.AsyncOpenAI(base_url=f"http://{pod.settings.listen}/v1", api_key="none", max_retries=0)


async def test_a_message_is_the_same_whole_and_streamed_and_its_usage_adds_up():
    async with serving() as pod, claude(pod) as client:
        question = {"model": "demo", "system": "Be brief.", "messages": [said("user", STORY)]}
        length = (await client.messages.count_tokens(**question)).input_tokens
        first = await client.messages.create(**question, max_tokens=12)
        async with client.messages.stream(**question, max_tokens=12) as stream:
            second = await stream.get_final_message()
        _, chat = await pod.post("/tokenize", messages=[said("system", "Be brief."), said("user", STORY)])
        stop = first.content[0].text[4:7]
        stopped = await client.messages.create(**question, max_tokens=12, stop_sequences=[stop])

    assert (length, len(first.content[0].text)) == (chat["count"], 12)
    assert (second.content[0].text, second.stop_reason) == (first.content[0].text, "max_tokens")
    blocks = length // 16 * 16
    for usage, read in ((first.usage, 0), (second.usage, blocks)):
        assert (usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (read, blocks - read)
        assert (usage.input_tokens, usage.output_tokens) == (length - blocks, 12)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)


async def test_anthropic_s_clients_get_their_own_key_header_and_error_shape(tmp_path):
    (keys := tmp_path / "keys").write_text("secret\n")
    async with serving(api_key_file=keys) as pod, claude(pod, "secret") as client, claude(pod, "wrong") as stranger:
        with pytest.raises(anthropic.AuthenticationError):
            await stranger.messages.create(model="demo", max_tokens=1, messages=[said("user", "Hi")])
        with pytest.raises(anthropic.BadRequestError) as refusal:
            await client.messages.create(model="demo", max_tokens=1, messages=[said("user", [{"type": "image"}])])
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert "'image'" in refusal.value.body["error"]["message"]


async def test_a_follow_up_continues_the_stored_conversation():
    async with serving() as pod, gpt(pod) as client:
        first = await client.responses.create(model="demo", input=STORY, extra_body={"request_id": "resp_mine"})
        async with client.responses.stream(model="demo", input="And?", previous_response_id=first.id) as stream:
            second = await stream.get_final_response()
        turns = [said("user", STORY), said("assistant", first.output_text), said("user", "And?")]
        _, whole = await pod.post("/tokenize", messages=turns)
        assert await client.responses.retrieve(first.id) == first

    assert (first.id, first.status, second.output_text) == ("resp_mine", "completed", first.output_text)
    assert second.usage.input_tokens == whole["count"]
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens // 16 * 16 > 0


async def test_a_background_response_can_be_followed_from_any_event():
    async with serving(**SLOW) as pod, gpt(pod) as client:
        queued = await client.responses.create(model="demo", input="Hi", background=True, max_output_tokens=5)
        events = [event async for event in await client.responses.retrieve(queued.id, stream=True)]
        later = [event async for event in await client.responses.retrieve(queued.id, stream=True, starting_after=3)]
    assert (queued.status, events[-1].response.status) == ("queued", "incomplete")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert later == events[4:]
    assert "".join(getattr(event, "delta", "") for event in events) == events[-1].response.output_text


async def test_a_response_ends_when_it_is_cancelled_or_its_client_leaves():
    async with serving(**SLOW) as pod, gpt(pod) as client:
        long = {"model": "demo", "input": "Hi", "max_output_tokens": 5000}
        queued = await client.responses.create(**long, background=True)
        follower = await client.responses.retrieve(queued.id, stream=True)
        assert (await client.responses.cancel(queued.id)).status == "cancelled"
        assert "response.completed" not in [event.type async for event in follower]
        with pytest.raises(openai.BadRequestError, match="already ended"):
            await client.responses.cancel(queued.id)
        async with await client.responses.create(**long, stream=True) as stream:
            left = (await anext(stream)).response.id
        await until(lambda: pod.worker.scheduler.idle)
        assert (await client.responses.retrieve(left)).status == "cancelled"


async def test_a_response_that_was_not_stored_or_has_been_dropped_is_not_found(monkeypatch):
    monkeypatch.setattr(response_routes, "_STORE_BYTES", 30_000)
    async with serving() as pod, gpt(pod) as client:
        made = [await client.responses.create(model="demo", input="Hi", max_output_tokens=4) for _ in range(12)]
        unstored = await client.responses.create(model="demo", input="Hi", store=False)
        assert await client.responses.retrieve(made[-1].id) == made[-1]
        for gone in (made[0], unstored):
            with pytest.raises(openai.NotFoundError):
                await client.responses.create(model="demo", input="And?", previous_response_id=gone.id)
