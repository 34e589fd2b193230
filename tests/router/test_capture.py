"""What `--capture` writes, and what `warmpod simulate` makes of it."""

import asyncio
import json
import random
import re

import pytest

from tests.support.fleet import workers
from tests.support.processes import warmpod
from tests.support.scripted_pods import chat, rig, router


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def simulated(*arguments):
    with warmpod("simulate", *arguments, "--policy", "fastest", "--json") as process:
        assert process.wait() == 0
        return json.loads(process.output().splitlines()[-1]), process.output()


async def test_it_holds_shapes_whose_ids_mean_nothing_to_another_run(tmp_path):
    path, secret = tmp_path / "trace.jsonl", "A private matter. " * 20
    follow_up = chat(secret)
    follow_up["messages"] += [{"role": "assistant", "content": "So?"}, {"role": "user", "content": "Go on. " * 9}]
    for _ in range(2):
        async with rig(capture=path) as it:
            for body in (chat(secret), follow_up, chat("Another. " * 20), chat(model="unknown")):
                await it.post(body)
    first, second, other, again, *_ = lines = lines_of(path)
    assert len(lines) == 6
    assert "private" not in path.read_text()
    assert first["conversation"] == second["conversation"] not in (other["conversation"], again["conversation"])
    shared = first["hash_ids"][:-1]
    assert (len(shared), second["hash_ids"][: len(shared)]) == ((first["input_length"] - 1) // 16, shared)
    assert set(shared).isdisjoint(again["hash_ids"])
    assert (first["output_length"], first["model"], first["fleet"]["pods"]) == (1, "demo", 2)


@pytest.mark.parametrize("repeats_answers", [True, False])
async def test_a_captured_run_gives_its_live_hit_rate_when_simulated(tmp_path, repeats_answers):
    path, dice, usages = tmp_path / "trace.jsonl", random.Random(0), []

    def words(count):
        return " ".join(f"w{dice.randrange(1000)}" for _ in range(count))

    async def converse(it, system, delay):
        await asyncio.sleep(delay)
        messages = [{"role": "system", "content": system}]
        for _ in range(4):
            messages.append({"role": "user", "content": words(25)})
            answer = await (await it.post({"model": "demo", "messages": messages, "max_tokens": 100})).json()
            usages.append(answer["usage"])
            said = answer["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": said if repeats_answers else words(20)})
            await asyncio.sleep(0.1)

    with workers(2, "--step-ms", 2, "--block-size", 16, "--cache-tokens", 16384) as fleet:
        async with router([worker.pod for worker in fleet], capture=path) as it:
            systems = [words(60) for _ in range(3)]
            await asyncio.gather(*(converse(it, systems[number % 3], number / 10) for number in range(24)))
    live = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    live /= sum(usage["prompt_tokens"] for usage in usages)
    result, log = simulated(path)
    assert (result["requests"], result["pods"]) == (96, 2)
    assert result["hit_rate"] == pytest.approx(live, abs=0.03)
    assert "--cache-tokens 16384" in log
    assert 1 < float(re.search(r"--step-ms ([0-9.]+)", log)[1]) < 12
    assert simulated(path, "--pods", 8)[0]["pods"] == 8
