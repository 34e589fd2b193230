"""The record of recent prefixes, and what is decided from it."""

import random
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.router.scheduling.harness import REFERENCE, Harness, text
from warmpod_indexer.prompt import MediaSpan, Prompt
from warmpod_indexer.scores import PodState
from warmpod_router.scheduling.messages import KeyedPrompt
from warmpod_router.scheduling.scaling import deletion_cost
from warmpod_router.scheduling.scaling.planner import ScalingPlanner
from warmpod_router.scheduling.scaling.recent import HORIZON_SECONDS, RecentPrefixes, ReturnOdds, Turn
from warmpod_router.scheduling.scaling.survey import Survey
from warmpod_router.scheduling.scaling.warming import Warmer

POOL = "model", "both"


class Scaled(Harness):
    def __init__(self, pods="ab", max_token_bytes=2**24, **options):
        super().__init__(pods, **options)
        self._prompt = None
        self.planner = ScalingPlanner(self.ledger, self.scheduler.queue, lambda _: self._prompt, max_token_bytes)
        self.scheduler.scaling = self.planner
        self.warmer = Warmer(self.scheduler)
        self.survey()
        self.planner.update(self.now)

    def request(self, tokens, hits=None, to=None, **fields):
        self._prompt = (
            tokens
            if isinstance(tokens, Prompt)
            else Prompt("model", text(tokens) if isinstance(tokens, int) else tokens)
        )
        return super().request(self._prompt, hits, to, **fields)

    def survey(self):
        list(self.planner.take_survey(set(self.pods), self.now))
        self.warmer.plan(self.now)
        return self.planner.survey

    def converse(self, pod, tokens, turns=3, opening=None, salt=None):
        """Returns the last turn's prompt."""
        history = (opening or array("Q")) + text(tokens)
        for turn in range(turns):
            hits = {pod: len(history) // 16 * 16} if turn else {}
            history, self.now = history + text(256), self.now + 20 * bool(turn)
            self.serve(prompt := Prompt("model", history, salt), hits, [pod])
        return prompt

    def steps(self):
        started = []
        for job in list(self.warmer.due(self.now)):
            scored = Harness.request(self, job.prompt())
            started += filter(None, [self.warmer.start(job, scored, self.now)])
        return started

    def warm(self, served=True):
        """Runs the warmer until it rests. Gives each step's pod and prompt."""
        sent = []
        while steps := self.steps():
            self.now += 0.5
            for step in steps:
                prompt = step.job.prompt()
                sent.append((step.target.pod, prompt.tokens[: step.tokens], prompt.salt))
                self.warmer.finish(step, served, self.now)
        return sent

    def offer(self, seconds, per_second, tokens=4000):
        """Requests that end at once. Gives the pods wanted after each second."""
        wanted, dice = [], random.Random(0)
        for _ in range(seconds):
            self.now += 1
            for _ in range(int(per_second + dice.random())):
                self.choose(int(tokens * dice.uniform(0.5, 1.5)), retry=False).finish(self.now)
            self.planner.update(self.now)
            wanted.append(self.planner.wanted()[POOL])
        return wanted


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 40), st.integers(0, 12), st.integers(0, 400)), max_size=40)
)
def test_the_tree_gives_back_each_prompt_and_frees_all_of_it(steps):
    recent, prompts, now = RecentPrefixes(16, max_token_bytes=2**20), [array("Q")], 0.0
    for earlier, dropped, added, pause in steps:
        before, now = prompts[earlier % len(prompts)], now + pause
        prompt = Prompt("model", before[: max(0, len(before) - 64 * dropped)] + text(200 * added + 1))
        prompts.append(prompt.tokens)
        keys = array("Q", KeyedPrompt.of(prompt, "model", None, 16).keys)
        recent.add(recent.find(keys), Turn(0, now, ReturnOdds(), True, {}), prompt)
        found = recent.find(keys)
        assert found.tokens == len(keys) // 8 * 128
        for run, tokens in found.path[-1:]:
            assert run.has_ids
            assert run.prefix_ids()[:tokens] == prompt.tokens[:tokens]
        assert recent.token_bytes == sum(len(run.token_ids) for run in recent.newest_first())
    recent.expire(now + HORIZON_SECONDS)
    assert (len(recent), recent.token_bytes) == (0, 0)


def test_a_long_conversation_is_one_run():
    fleet = Scaled()
    fleet.converse("a", 2000, turns=30)
    assert len(fleet.planner.recent) == 1


def test_the_chance_of_another_turn_follows_the_pauses_that_were_seen():
    odds = ReturnOdds()
    for number in range(1000):
        odds.left()
        if number % 5:
            odds.returned(10 if number % 5 < 4 else 100)
    assert [odds.chance(idle) for idle in (1, 30, 300)] == pytest.approx([0.8, 0.5, 0], abs=0.01)


def test_pods_wanted_rises_within_seconds_and_falls_slowly_without_flapping():
    fleet = Scaled()
    fleet.serve(8000)
    steady = fleet.offer(420, per_second=2, tokens=8000)[-120:]
    busy = 2 * (REFERENCE.prefill_work(0, 8000) + 50 * REFERENCE.context_work(8000))
    assert set(steady) == {steady[0]}
    assert busy < steady[0] < 2 * busy + 1
    surge = fleet.offer(30, per_second=10, tokens=8000)
    assert surge[9] >= 2 * steady[0]
    calm = fleet.offer(700, per_second=0.3, tokens=8000)
    assert calm[60] >= surge[-1]
    assert (calm, calm[-1]) == (sorted(calm, reverse=True), 1)
    assert fleet.offer(500, per_second=0)[-1] == 0
    assert fleet.planner.asked_for("model", fleet.now)
    assert fleet.planner.wanted() == {POOL: 1}


def test_a_pod_that_went_down_with_a_queue_asks_for_no_pods():
    fleet = Scaled()
    fleet.serve(8000)
    fleet.measure("b", running=40, waiting=200)
    assert fleet.offer(420, per_second=0)[-1] > 0
    assert fleet.offer(20, per_second=0)[-1] == 0


def test_a_router_survives_days_on_standby():
    fleet = Scaled()
    fleet.serve(80_000)
    for _ in range(3 * 24 * 12):
        fleet.now += 300
        fleet.measure("a", running=8, waiting=4)
        fleet.planner.update(fleet.now)
    assert fleet.planner.wanted()[POOL] == 1


def test_a_new_router_gives_no_pod_away():
    fleet = Scaled("abcdef")
    fleet.serve(8000)
    fleet.set_pod("added-as-a-margin")
    wanted = fleet.offer(500, per_second=0.5)
    assert (set(wanted[:290]), wanted[-1]) == ({6}, 1)


@pytest.mark.parametrize("max_held", [1, 4096])
def test_held_and_refused_requests_count(max_held):
    fleet = Scaled("a", max_held=max_held)
    fleet.serve(8000)
    fleet.offer(300, per_second=0.2)
    legs = []
    for _ in range(10):
        fleet.now += 1
        legs += [fleet.choose(20_000) for _ in range(10)]
        fleet.planner.update(fleet.now)
    assert sum(leg.placed for leg in legs) < 10
    assert fleet.planner.wanted()[POOL] >= 12


def test_conversations_that_overflow_the_caches_need_more_pods():
    def wanted(cache_tokens):
        fleet, histories = Scaled("a"), [text(40_000) for _ in range(20)]
        fleet.serve(8000)
        for second in range(700):
            fleet.now += 1
            if second % 2:
                fleet.choose(histories[second // 2 % 20], {"a": 39_984 * (second > 40)}, retry=False).finish(fleet.now)
            fleet.measure("a", cache_tokens=cache_tokens)
            if second % 5 == 0:
                fleet.survey()
            fleet.planner.update(fleet.now)
        return fleet.planner.wanted()[POOL]

    assert wanted(2_000_000) == 1
    assert wanted(300_000) in (2, 3, 4)


def test_a_loss_costs_what_only_that_pod_holds_and_will_be_used():
    fleet, system = Scaled("abcd"), text(8192)
    for _ in range(5):
        fleet.converse("d", 300, turns=8)
    fleet.converse("b", 3000, opening=system)
    fleet.converse("a", 30_000, turns=2)
    fleet.serve(system + text(3000), {"b": 8192}, ["b"])
    fleet.serve(system + text(200), {"b": 8192}, ["c"])
    loss = fleet.survey().loss_seconds
    assert 0.5 < loss["a"] / REFERENCE.prefill_work(0, 30_500) <= 1.05
    assert loss["a"] > 5 * loss["b"] > 25 * loss["c"]
    fleet.remove_pod("c")
    assert fleet.survey().loss_seconds["b"] > 2 * loss["b"]
    fleet.now += HORIZON_SECONDS
    assert not any(fleet.survey().loss_seconds.values())


def test_only_changes_that_matter_are_written():
    survey = Survey(0.0, {"a", "b", "c"})
    survey.loss_seconds.update(a=1.0, b=2.0, c=9.0, draining=50.0)
    assert deletion_cost.writes_due(survey, dict.fromkeys(["a", "b", "c"], 0)) == {"b": 2000, "c": 9000}
    assert deletion_cost.writes_due(survey, {"a": 1400, "b": 1800, "c": 10_000, "draining": 7000}) == {"draining": 0}
    assert deletion_cost.writes_due(Survey(0.0), {"a": 0}) == {}


@pytest.mark.parametrize("state", [PodState.EXACT, PodState.ESTIMATED])
def test_a_conversation_is_handed_over_in_steps_with_its_salt(state):
    fleet = Scaled(state=state)
    prompt = fleet.converse("a", 40_000, salt="pepper")
    account, means = fleet.ledger.account.cached, fleet.target("b").pool.prompt_tokens.count
    fleet.survey()
    assert fleet.warm() == []
    fleet.remove_pod("a")
    fleet.survey()
    sent = fleet.warm()
    assert len(sent) > 4
    assert all((pod, tokens, salt) == ("b", prompt.tokens[: len(tokens)], "pepper") for pod, tokens, salt in sent)
    assert len(prompt.tokens) - len(sent[-1][1]) <= 128
    assert (fleet.ledger.account.cached, fleet.target("b").pool.prompt_tokens.count) == (account, means)
    assert (fleet.target("b").in_flight, fleet.target("b").context_tokens) == (0, 0)
    fleet.survey()
    assert fleet.warm() == []
    if state is PodState.ESTIMATED:
        assert fleet.choose(prompt).predicted_tokens > 40_000


def test_warming_waits_for_a_prefill_and_ends_when_the_next_turn_comes():
    fleet = Scaled()
    prompt = fleet.converse("a", 40_000)
    fleet.remove_pod("a")
    fleet.survey()
    other = fleet.choose(30_000)
    assert fleet.steps() == []
    other.finish(fleet.now)
    fleet.now += 5
    (step,) = fleet.steps()
    fleet.warmer.finish(step, True, fleet.now)
    fleet.serve(prompt.tokens + text(500))
    assert (fleet.warm(), fleet.warmer.jobs) == ([], {})


def test_warming_evicts_nothing_that_is_worth_more():
    def warmed(resident_tokens):
        fleet = Scaled()
        resident = fleet.converse("b", resident_tokens, turns=6)
        fleet.converse("a", 10_000, turns=6)
        fleet.serve(resident, {"b": resident_tokens}, ["b"])
        fleet.measure("b", cache_tokens=50_000)
        fleet.remove_pod("a")
        fleet.survey()
        return bool(fleet.warm())

    assert (warmed(20_000), warmed(40_000)) == (True, False)


def test_what_will_not_come_again_or_cannot_be_sent_is_not_warmed():
    fleet = Scaled()
    for _ in range(30):
        fleet.serve(3000, to=["a"])
    history = text(5000)
    for _ in range(3):
        history = history + text(300)
        fleet.serve(Prompt("model", history, media=(MediaSpan("picture", 10, 500),)), to=["a"])
    fleet.remove_pod("a")
    fleet.survey()
    assert fleet.warm() == []


def test_the_token_ids_are_bounded():
    fleet = Scaled(max_token_bytes=100_000)
    prompts = [fleet.converse("a", 10_000) for _ in range(5)]
    for prompt in prompts[-3:]:
        fleet.serve(prompt, {"a": 10_000}, ["a"])
    assert 40_000 < fleet.planner.recent.token_bytes <= 100_000
    fleet.remove_pod("a")
    fleet.survey()
    assert {tokens[0] for _, tokens, _ in fleet.warm()} == {prompt.tokens[0] for prompt in prompts[-2:]}


def test_a_prompt_with_a_huge_salt_is_not_kept():
    fleet = Scaled()
    fleet.converse("a", 10_000, salt="s" * 100_000)
    assert [run.turn.prompt for run in fleet.planner.recent.newest_first()] == [None]


def test_a_job_is_dropped_if_its_turn_has_no_prompt():
    fleet = Scaled()
    prompt = fleet.converse("a", 10_000)
    fleet.remove_pod("a")
    fleet.survey()
    (job,) = fleet.warmer.jobs.values()
    # Between the survey and the plan comes a turn that is not kept, and after the plan one that is held.
    job.turn = Turn(0, fleet.now, job.turn.odds, False, {}, served_by=job.turn.served_by)
    job.run.turn = Turn(1, fleet.now, job.turn.odds, False, {}, prompt=prompt)
    assert fleet.warm() == []


def joined_by_c():
    """The fleet, and its two shared prefixes."""
    fleet, hot, mild = Scaled(), text(2048), text(2048)
    for system in [hot] * 9 + [mild] * 3:
        fleet.serve(system + text(1500), to=["a"])
    fleet.set_pod("c")
    fleet.survey()
    return fleet, hot, mild


def test_a_prefix_that_a_joining_pod_cannot_take_does_not_delay_the_next():
    fleet, _, mild = joined_by_c()
    (job,) = fleet.warmer.due(fleet.now)
    assert fleet.warmer.start(job, Harness.request(fleet, job.prompt(), to=["a"]), fleet.now) is None
    assert [(pod, tokens) for pod, tokens, _ in fleet.warm()] == [("c", mild)]


def test_a_pod_that_fails_is_not_asked_for_ever():
    fleet = Scaled()
    fleet.converse("a", 10_000)
    fleet.remove_pod("a")
    tries = 0
    for _ in range(8):
        fleet.survey()
        tries += len(fleet.warm(served=False))
        fleet.now += 2
    assert 1 <= tries <= 2
    assert fleet.target("b").in_flight == 0


def test_a_joining_pod_gets_the_shared_prefixes_hottest_first():
    fleet, hot, mild = joined_by_c()
    assert [(pod, tokens) for pod, tokens, _ in fleet.warm()] == [("c", hot), ("c", mild)]


def test_a_rolling_update_is_recognised_and_long_conversations_are_copied_ahead():
    fleet = Scaled("abc")
    long, _ = fleet.converse("b", 90_000), fleet.converse("b", 5000)
    fleet.set_pod("grown")
    fleet.survey()
    fleet.now += 100
    long = Prompt("model", long.tokens + text(256))
    fleet.serve(long, {"b": 90_000}, ["b"])
    fleet.remove_pod("c")
    assert not fleet.survey().outdated_pods
    fleet.now += 40
    fleet.serve(long, {"b": 90_000}, ["b"])
    fleet.set_pod("new")
    fleet.remove_pod("a")
    assert fleet.survey().outdated_pods == {"b", "grown"}
    sent = fleet.warm()
    assert {(pod, tokens[0]) for pod, tokens, _ in sent} == {("new", long.tokens[0])}
    assert len(sent[-1][1]) > 90_000
