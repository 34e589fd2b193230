"""The router's own count of an answer's tokens, where the engine reports none."""

import pytest

from tests.support.scripted_pods import DONE, EVENT, chat, rig, stream

FINISH = b'data: {"choices": [{"delta": {}, "finish_reason": "length"}]}\n\n'


@pytest.mark.parametrize(("fields", "expected"), [({"max_tokens": 4}, 4), ({"max_tokens": 2, "n": 2}, 5)])
async def test_the_estimate_for_one_answer_is_at_most_max_tokens(fields, expected):
    async with rig(1) as it:
        it.script.append(stream(EVENT * 4, FINISH, DONE))
        answer = await it.post(chat(stream=True, **fields))
        await it.comes_to_rest()
        report = await (await it.session.get(f"{it.admin}/v1/requests/{answer.headers['x-request-id']}")).json()
        assert (report["output_tokens"], report["is_estimate"]) == (expected, True)
