"""The memory of routed prefixes, the estimates for pods without events, and the token account."""

import msgspec
import pytest

from tests.router.scheduling.harness import Harness, text
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodState
from warmpod_router.scheduling.messages import Usage
from warmpod_router.scheduling.state.account import TokenAccount
from warmpod_router.scheduling.state.memory import EVENT_GRACE_SECONDS


def hit(fleet, tokens, pod="a", **fields):
    return next(each.cached_tokens for each in fleet.explain(tokens, **fields).pods if each.pod == pod)


@pytest.mark.parametrize("policy", ["longest-prefix", "threshold", "fastest"])
def test_a_burst_stays_together_before_any_event(policy):
    fleet, prefix = Harness("abcd", policy), text(4000)
    legs = [fleet.choose(prefix + text(50)) for _ in range(4)]
    assert len({leg.pod for leg in legs}) == 1
    assert [leg.predicted_tokens for leg in legs] == [0, 4000, 4000, 4000]
    assert [leg.indexed_tokens for leg in legs] == [0, None, None, None]


def test_a_routed_prefix_gives_way_to_events():
    fleet, prompt = Harness(), text(1001)
    fleet.serve(prompt, to="a", output=1)
    assert hit(fleet, prompt) == 992
    fleet.now += EVENT_GRACE_SECONDS
    assert hit(fleet, prompt) == 0


def test_the_prediction_is_the_index_alone_once_events_have_come():
    fleet, prompt = Harness(), text(1001)
    fleet.serve(prompt, to="a", output=1)
    assert fleet.serve(prompt, to="a", output=1).predicted_tokens == 992
    fleet.seq += 1
    assert fleet.choose(prompt, {"a": 160}, to="a").predicted_tokens == 160


def test_a_prefix_that_was_announced_and_evicted_is_not_predicted():
    fleet, evicted, kept = Harness("a"), text(1001), text(1001)
    fleet.serve(evicted, output=1)
    fleet.seq += 1
    fleet.serve(kept, {"a": 992}, output=1)  # A whole hit stores nothing, so no batch follows it.
    assert fleet.choose(evicted).predicted_tokens == 0


@pytest.mark.parametrize(
    ("block_size", "length", "expected"), [(16, 64, 48), (16, 65, 64), (64, 127, 64), (48, 97, 96)]
)
def test_a_routed_hit_is_whole_blocks_and_leaves_the_last_token(block_size, length, expected):
    fleet, prompt = Harness("a"), text(length)
    fleet.set_pod("a", block_size=block_size)
    fleet.choose(prompt)
    assert fleet.choose(prompt).predicted_tokens == expected


def test_adapters_salts_and_base_models_never_share_a_routed_prefix():
    fleet, tokens = Harness("a"), text(100)
    fleet.choose(tokens, base_model="base")
    assert hit(fleet, Prompt("alias", tokens), base_model="base") == 96
    assert hit(fleet, tokens, base_model="other") == 0
    assert hit(fleet, tokens, base_model="base", adapter="x") == 0
    assert hit(fleet, Prompt("model", tokens, salt="s"), base_model="base") == 0
    assert hit(fleet, Prompt("model", tokens, reads_cache=False), base_model="base") == 0


@pytest.mark.parametrize("state", [PodState.EXACT, PodState.ESTIMATED])
def test_a_request_that_its_pod_never_served_is_forgotten(state):
    fleet, prompt = Harness(state=state), text(100)
    fleet.choose(prompt, to="a").finish(fleet.now, failed=True)
    assert hit(fleet, prompt) == 0


def test_a_pod_without_events_is_taken_to_keep_what_fits_its_cache():
    fleet, prompts = Harness(state=PodState.ESTIMATED), [text(1025) for _ in range(4)]
    fleet.measure("a", cache_tokens=3 * 1024)
    for prompt in [*prompts[:3], prompts[0], prompts[3]]:
        fleet.serve(prompt, to="a")
    fleet.now += 3600
    assert [hit(fleet, prompt) for prompt in prompts] == [1024, 0, 1024, 1024]
    again = fleet.choose(prompts[2] + text(40))
    assert (again.pod, again.predicted_tokens, again.state) == ("a", 1024, PodState.ESTIMATED)


def test_estimates_steer_a_partial_pod_but_predict_nothing_and_end_when_it_is_exact():
    fleet, prompt = Harness(state=PodState.PARTIAL), text(1025)
    fleet.serve(prompt, to="b")
    fleet.now, fleet.seq = fleet.now + 60, 2
    again = fleet.serve(prompt)
    assert (again.pod, again.predicted_tokens) == ("b", 0)
    fleet.now, fleet.state = fleet.now + 60, PodState.EXACT
    assert hit(fleet, prompt, "b") == 0


@pytest.mark.parametrize(("listed", "expected"), [(0, 1024), (512, 0)])
def test_a_conversation_that_a_partial_pod_holds_unknown_to_the_index_is_predicted(listed, expected):
    fleet, prompt = Harness(state=PodState.PARTIAL), text(1025)
    fleet.choose(prompt, {"b": listed}, to="b").finish(fleet.now, Usage(1025, 1, 512))
    fleet.now, fleet.seq = fleet.now + 60, 2
    again = fleet.choose(prompt + text(40), to="b")
    assert again.predicted_tokens == expected
    again.finish(fleet.now, failed=True)
    fleet.choose(prompt + text(40), {"b": 1024}, to="b").finish(fleet.now, Usage(1065, 1, 1024))
    fleet.now, fleet.seq = fleet.now + 60, 3
    assert fleet.choose(prompt + text(40), to="b").predicted_tokens == 0, "once it was listed, events can refute it"


def test_a_chain_over_text_keeps_a_conversation_on_an_exact_pod():
    fleet, opening = Harness("abcd"), text(400)
    first = fleet.serve(Prompt("model", opening, estimated=True))
    fleet.now += 60
    second = fleet.choose(Prompt("model", opening + text(50), estimated=True))
    assert (second.pod, second.indexed_tokens) == (first.pod, None)


def test_a_pod_that_comes_back_is_empty():
    fleet, prompt = Harness(state=PodState.ESTIMATED), text(100)
    fleet.serve(prompt, to="a")
    running = fleet.choose(prompt, to="a")
    fleet.remove_pod("a")
    fleet.set_pod("a")
    running.finish(fleet.now)
    assert (hit(fleet, prompt), fleet.target("a").in_flight) == (0, 0)


def test_every_prompt_token_is_accounted_for_once():
    fleet, prompt = Harness(), text(2049)

    def account_of(*arguments, **fields):
        before = msgspec.structs.asdict(fleet.ledger.account)
        fleet.serve(*arguments, **fields)
        fleet.now += 60
        after = msgspec.structs.asdict(fleet.ledger.account)
        return {name: after[name] - before[name] for name in after if after[name] != before[name]}

    assert account_of(prompt) == {"never_seen": 2049}
    assert account_of(prompt, {"a": 2048}) == {"cached": 2048, "block_tail": 1}
    assert account_of(prompt + text(99), {"a": 512}) == {"cached": 512, "evicted": 1536, "never_seen": 100}
    fleet.measure("a", running=200, waiting=2000)
    assert account_of(prompt, {"a": 1024, "b": 256}) == {
        "cached": 256,
        "passed_over": 768,
        "evicted": 1024,
        "block_tail": 1,
    }
    assert account_of(prompt, {"a": 2048}, to="b") == {"evicted": 2048, "block_tail": 1}
    assert account_of(prompt, {"a": 2048}, to="a", reported=0) == {"mispredicted": 2048, "block_tail": 1}
    assert account_of(2049, reported=2048) == {"cached": 2048, "block_tail": 1}
    assert account_of(prompt, scores=None, reported=2000) == {"cached": 2000, "not_scorable": 49}
    assert account_of(prompt, scores=None) == {"not_scorable": 2049}
    assert account_of(1, prompt=None, size_hint=70) == {"not_scorable": 70}


def test_a_prompt_that_its_pod_refuses_is_neither_counted_nor_later_called_evicted():
    fleet, prompt = Harness(), text(2049)
    for _ in range(2):
        fleet.choose(prompt).finish(fleet.now, failed=True)
    fleet.serve(prompt, retry=True)
    assert fleet.ledger.account == TokenAccount(never_seen=2049)
