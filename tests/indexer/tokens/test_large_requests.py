"""No request takes the event loop, or the threads of smaller requests, or unbounded memory."""

import asyncio
import threading

import pytest

from tests.support.chats import QUESTION, model_folder, said, smol_folder
from tests.support.engines import front, worker
from warmpod_indexer.tokens import local
from warmpod_indexer.tokens.model import ModelTokenizer
from warmpod_indexer.tokens.template import ChatTemplate
from warmpod_proto.runtime.errors import ApiError


async def loaded(reader):
    while not reader.way("local"):
        await reader.prompt(messages=[QUESTION])
    return reader


@pytest.mark.parametrize("size", [5_000_000, 31_000_000])
async def test_a_huge_word_is_refused_and_never_reaches_the_tokenizer_whole(tokens, monkeypatch, size):
    reader, sizes, count = (
        await loaded(await tokens(source=smol_folder(), max_prompt_tokens=50_000)),
        [],
        ModelTokenizer.count,
    )
    monkeypatch.setattr(ModelTokenizer, "count", lambda self, text: sizes.append(len(text)) or count(self, text))
    with pytest.raises(ApiError, match="over the limit"):
        await reader.prompt(messages=[said("user", "ACGT" * (size // 4))])
    assert max(sizes) <= 2**16
    assert sum(sizes) < 2**19


async def test_a_usual_chat_passes_oversized_ones(tokens, monkeypatch):
    reader, release, count = await loaded(await tokens()), threading.Event(), ModelTokenizer.count
    counting = threading.Event()
    monkeypatch.setattr(ModelTokenizer, "count", lambda *given: counting.set() or (release.wait(60) and count(*given)))
    oversized = [asyncio.create_task(reader.prompt(messages=[said("user", "tide " * 2_000_000)])) for _ in range(3)]
    await asyncio.to_thread(counting.wait, 60)
    assert len((await reader.prompt(messages=[said("user", "tide " * 20_000)])).tokens) > 100_000
    assert not any(task.done() for task in oversized)
    release.set()
    for refusal in await asyncio.gather(*oversized, return_exceptions=True):
        assert refusal.code == "context_length_exceeded"


async def test_a_slow_template_leaves_the_event_loop_and_is_then_given_up(tokens, tmp_path, monkeypatch):
    cubic = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% endfor %}{% endfor %}{% endfor %}!"
    monkeypatch.setattr(local, "_LONGEST_RENDER_SECONDS", 0.1)
    reader = await loaded(await tokens(source=model_folder(tmp_path, cubic)))
    threads, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: threads.append(threading.get_ident()) or render(*given))
    assert (await reader.prompt(messages=[QUESTION] * 600)).estimated
    assert [thread == threading.get_ident() for thread in threads] == [True, False, False]


async def test_a_template_that_multiplies_its_input_is_given_up(tokens, tmp_path):
    reader = await loaded(await tokens(source=model_folder(tmp_path, "{% for m in messages %}{{ tools }}{% endfor %}")))
    tool = {"function": {"name": "tide", "description": "tide " * 80_000}}
    assert (await reader.prompt(messages=[QUESTION] * 500, tools=[tool])).estimated


async def test_an_engine_s_answer_with_too_many_tokens_is_not_read(tokens, start):
    answers = {"/tokenize": '{"tokens": [' + "1," * 2_000_000 + "1]}"}
    reader = await tokens(
        await start(front(await start(worker()), hidden=("/render",), answers=answers)), source="engine"
    )
    assert (await reader.prompt(messages=[QUESTION])).estimated
