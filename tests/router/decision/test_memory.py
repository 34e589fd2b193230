"""The memory of routed prefixes, the estimates for pods without events, and the token account."""

import dataclasses

import pytest

from tests.router.decision.desk import Desk, text
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodState
from warmpod_router.decision.account import TokenAccount
from warmpod_router.decision.memory import EVENT_GRACE_SECONDS
from warmpod_router.decision.request import Usage


def hit(desk, tokens, pod="a", **fields):
    return next(each.cached_tokens for each in desk.explain(tokens, **fields).pods if each.pod == pod)


@pytest.mark.parametrize("policy", ["longest-prefix", "threshold", "fastest"])
def test_a_burst_stays_together_before_any_event(policy):
    desk, prefix = Desk("abcd", policy), text(4000)
    tickets = [desk.choose(prefix + text(50)) for _ in range(4)]
    assert len({ticket.pod for ticket in tickets}) == 1
    assert [ticket.predicted_tokens for ticket in tickets] == [0, 4000, 4000, 4000]
    assert [ticket.indexed_tokens for ticket in tickets] == [0, None, None, None]


def test_a_routed_prefix_gives_way_to_events():
    desk, prompt = Desk(), text(1001)
    desk.serve(prompt, to="a", output=1)
    assert hit(desk, prompt) == 992
    desk.now += EVENT_GRACE_SECONDS
    assert hit(desk, prompt) == 0


def test_the_prediction_is_the_index_alone_once_events_have_come():
    desk, prompt = Desk(), text(1001)
    desk.serve(prompt, to="a", output=1)
    assert desk.serve(prompt, to="a", output=1).predicted_tokens == 992
    desk.seq += 1
    assert desk.choose(prompt, {"a": 160}, to="a").predicted_tokens == 160


def test_a_prefix_that_was_announced_and_evicted_is_not_predicted():
    desk, evicted, kept = Desk("a"), text(1001), text(1001)
    desk.serve(evicted, output=1)
    desk.seq += 1
    desk.serve(kept, {"a": 992}, output=1)  # A whole hit stores nothing, so no batch follows it.
    assert desk.choose(evicted).predicted_tokens == 0


@pytest.mark.parametrize(
    ("block_size", "length", "expected"), [(16, 64, 48), (16, 65, 64), (64, 127, 64), (48, 97, 96)]
)
def test_a_routed_hit_is_whole_blocks_and_leaves_the_last_token(block_size, length, expected):
    desk, prompt = Desk("a"), text(length)
    desk.dispatcher.set_block_size("a", 0, block_size)
    desk.choose(prompt)
    assert desk.choose(prompt).predicted_tokens == expected


def test_adapters_salts_and_base_models_never_share_a_routed_prefix():
    desk, tokens = Desk("a"), text(100)
    desk.choose(tokens, base_model="base")
    assert hit(desk, Prompt("alias", tokens), base_model="base") == 96
    assert hit(desk, tokens, base_model="other") == 0
    assert hit(desk, tokens, base_model="base", adapter="x") == 0
    assert hit(desk, Prompt("model", tokens, salt="s"), base_model="base") == 0
    assert hit(desk, Prompt("model", tokens, reads_cache=False), base_model="base") == 0


@pytest.mark.parametrize("state", [PodState.EXACT, PodState.ESTIMATED])
def test_a_request_that_its_pod_never_served_is_forgotten(state):
    desk, prompt = Desk(state=state), text(100)
    desk.choose(prompt, to="a").finish(desk.now, failed=True)
    assert hit(desk, prompt) == 0


def test_a_pod_without_events_is_taken_to_keep_what_fits_its_cache():
    desk, prompts = Desk(state=PodState.ESTIMATED), [text(1025) for _ in range(4)]
    desk.measure("a", cache_tokens=3 * 1024)
    for prompt in [*prompts[:3], prompts[0], prompts[3]]:
        desk.serve(prompt, to="a")
    desk.now += 3600
    assert [hit(desk, prompt) for prompt in prompts] == [1024, 0, 1024, 1024]
    again = desk.choose(prompts[2] + text(40))
    assert (again.pod, again.predicted_tokens, again.state) == ("a", 1024, PodState.ESTIMATED)


def test_estimates_steer_a_partial_pod_but_predict_nothing_and_end_when_it_is_exact():
    desk, prompt = Desk(state=PodState.PARTIAL), text(1025)
    desk.serve(prompt, to="b")
    desk.now, desk.seq = desk.now + 60, 2
    again = desk.serve(prompt)
    assert (again.pod, again.predicted_tokens) == ("b", 0)
    desk.now, desk.state = desk.now + 60, PodState.EXACT
    assert hit(desk, prompt, "b") == 0


@pytest.mark.parametrize(("listed", "expected"), [(0, 1024), (512, 0)])
def test_a_conversation_that_a_partial_pod_holds_unknown_to_the_index_is_predicted(listed, expected):
    desk, prompt = Desk(state=PodState.PARTIAL), text(1025)
    desk.choose(prompt, {"b": listed}, to="b").finish(desk.now, Usage(1025, 1, 512))
    desk.now, desk.seq = desk.now + 60, 2
    again = desk.choose(prompt + text(40), to="b")
    assert again.predicted_tokens == expected
    again.finish(desk.now, failed=True)
    desk.choose(prompt + text(40), {"b": 1024}, to="b").finish(desk.now, Usage(1065, 1, 1024))
    desk.now, desk.seq = desk.now + 60, 3
    assert desk.choose(prompt + text(40), to="b").predicted_tokens == 0, "once it was listed, events can refute it"


def test_a_chain_over_text_keeps_a_conversation_on_an_exact_pod():
    desk, opening = Desk("abcd"), text(400)
    first = desk.serve(Prompt("model", opening, estimated=True))
    desk.now += 60
    second = desk.choose(Prompt("model", opening + text(50), estimated=True))
    assert (second.pod, second.indexed_tokens) == (first.pod, None)


def test_a_pod_that_comes_back_is_empty():
    desk, prompt = Desk(state=PodState.ESTIMATED), text(100)
    desk.serve(prompt, to="a")
    running = desk.choose(prompt, to="a")
    desk.dispatcher.remove_pod("a")
    desk.dispatcher.set_pod("a")
    running.finish(desk.now)
    assert (hit(desk, prompt), desk.target("a").in_flight) == (0, 0)


def test_every_prompt_token_is_accounted_for_once():
    desk, prompt = Desk(), text(2049)

    def account_of(*arguments, **fields):
        before = dataclasses.asdict(desk.dispatcher.account)
        desk.serve(*arguments, **fields)
        desk.now += 60
        after = dataclasses.asdict(desk.dispatcher.account)
        return {name: after[name] - before[name] for name in after if after[name] != before[name]}

    assert account_of(prompt) == {"never_seen": 2049}
    assert account_of(prompt, {"a": 2048}) == {"cached": 2048, "never_seen": 1}
    assert account_of(prompt + text(99), {"a": 512}) == {"cached": 512, "evicted": 1536, "never_seen": 100}
    desk.measure("a", running=200, waiting=2000)
    assert account_of(prompt, {"a": 1024, "b": 256}) == {
        "cached": 256,
        "passed_over": 768,
        "evicted": 1024,
        "never_seen": 1,
    }
    assert account_of(prompt, {"a": 2048}, to="b") == {"evicted": 2048, "never_seen": 1}
    assert account_of(prompt, scores=None) == {"not_scorable": 2049}
    assert account_of(1, prompt=None, size_hint=70) == {"not_scorable": 70}


def test_a_prompt_that_its_pod_refuses_is_neither_counted_nor_later_called_evicted():
    desk, prompt = Desk(), text(2049)
    for _ in range(2):
        desk.choose(prompt).finish(desk.now, failed=True)
    desk.serve(prompt, retry=True)
    assert desk.dispatcher.account == TokenAccount(never_seen=2049)
