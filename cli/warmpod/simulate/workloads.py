"""Built-in workloads. Sessions start at random, at a rate that suits about eight pods of the default cost model."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from warmpod.simulate.traffic import Arrival, Piece, Traffic
from warmpod_router.scheduling.messages import TenantShare

_BLOCK_SIZE = 128
_SECONDS_PER_ANSWER_TOKEN = 0.03

Session = list[Arrival]
"""One client's requests, with times from its start."""


class _Dice(random.Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._ids = itertools.count(1)

    def piece(self, length: int) -> Piece:
        return Piece(next(self._ids), length)

    def text(self, median: int, spread: float = 0.8) -> Piece:
        """New text of log-normal length, cut off at three standard deviations."""
        return self.piece(max(1, round(median * math.exp(min(self.gauss(0, spread), 3 * spread)))))

    def turns(self, mean: float) -> int:
        return 1 + int(self.expovariate(-math.log(1 - 1 / mean)))

    def conversation(self, opening: list[Piece], turns: int, message: int, answer: int, pause: float) -> Session:
        history, session, time = list(opening), [], 0.0
        for _ in range(turns):
            history.append(self.text(message))
            session.append(Arrival(time, tuple(history), output := self.text(answer)))
            history.append(output)
            time += output.length * _SECONDS_PER_ANSWER_TOKEN + self.expovariate(1 / pause)
        return session


def _shared_prefix(dice: _Dice) -> Iterator[Session]:
    """llm-d's published test: 150 groups of 5 users, 6,000 tokens per group and 1,200 per user, 1,000 of output."""
    prompts = [(group, dice.piece(1200)) for group in [dice.piece(6000) for _ in range(150)] for _ in range(5)]
    while True:
        dice.shuffle(prompts)
        for prompt in prompts:
            yield [Arrival(0.0, prompt, dice.piece(1000))]


def _chat(dice: _Dice) -> Iterator[Session]:
    """Conversations of five turns on average, under four system prompts. One in five starts with a document."""
    system_prompts = [dice.piece(length) for length in (300, 700, 1200, 2000)]
    while True:
        opening = [dice.choice(system_prompts), *([dice.text(5000)] if dice.random() < 0.2 else [])]
        yield dice.conversation(opening, dice.turns(5), message=150, answer=250, pause=10)


def _agents(dice: _Dice) -> Iterator[Session]:
    """Long tool definitions, then quick steps that each add a tool's result to a growing context."""
    toolsets = [dice.piece(length) for length in (4000, 8000, 12000)]
    while True:
        opening = [dice.choice(toolsets), dice.text(1500)]
        yield dice.conversation(opening, dice.randint(4, 20), message=800, answer=120, pause=2)


def _adapters(dice: _Dice, count: int = 64) -> Iterator[Session]:
    """Short conversations with adapters, whose popularity follows Zipf's law, each with its own system prompt."""
    adapters = [(f"adapter-{number}", dice.text(2000, 0.5)) for number in range(count)]
    popularity = [1 / rank for rank in range(1, len(adapters) + 1)]
    while True:
        name, system_prompt = dice.choices(adapters, popularity)[0]
        turns = dice.conversation([system_prompt], dice.turns(2), message=300, answer=150, pause=10)
        yield [turn._replace(adapter=name) for turn in turns]


def _hot_prefix(dice: _Dice) -> Iterator[Session]:
    """Four in five requests ask about one 16,000-token document. The others share nothing."""
    document = dice.piece(16000)
    while True:
        prompt = (document, dice.text(200)) if dice.random() < 0.8 else (dice.text(2000),)
        yield [Arrival(0.0, prompt, dice.text(150))]


def _unshared(dice: _Dice) -> Iterator[Session]:
    while True:
        yield [Arrival(0.0, (dice.text(3000, 1.0),), dice.text(200))]


def _two_teams(dice: _Dice) -> Iterator[Session]:
    """Chats, and a batch team that alone offers more than the fleet can take."""
    chats = _chat(dice)
    while True:
        if dice.random() < 0.03:
            yield [turn._replace(tenant="chat") for turn in next(chats)]
        else:
            yield [Arrival(0.0, (dice.text(2000),), dice.text(100), tenant="batch")]


class _Workload(NamedTuple):
    sessions: Callable[[_Dice], Iterator[Session]]
    sessions_per_second: float
    tenants: tuple[TenantShare, ...] = ()


WORKLOADS = {
    "shared-prefix": _Workload(_shared_prefix, 10.0),
    "chat": _Workload(_chat, 6.0),
    "agents": _Workload(_agents, 1.0),
    "adapters": _Workload(_adapters, 10.0),
    "hot-prefix": _Workload(_hot_prefix, 25.0),
    "unshared": _Workload(_unshared, 10.0),
    "two-teams": _Workload(_two_teams, 70.0, (TenantShare("chat", priority=10),)),
}


def generate(name: str, requests: int, seed: int) -> Traffic:
    """The first `requests` of the workload. More requests with the same seed extend the same traffic."""
    workload, dice = WORKLOADS[name], _Dice(seed)
    sessions, start = workload.sessions(dice), 0.0
    arrivals: list[Arrival] = []
    future: list[Arrival] = []
    while len(arrivals) < requests:
        for turn in next(sessions):
            heapq.heappush(future, turn._replace(time=start + turn.time))
        start += dice.expovariate(workload.sessions_per_second)
        while future and future[0].time < start:
            arrivals.append(heapq.heappop(future))
    return Traffic(name, arrivals[:requests], _BLOCK_SIZE, {tenant.name: tenant for tenant in workload.tenants})
