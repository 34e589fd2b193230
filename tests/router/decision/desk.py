"""A dispatcher with a clock and a scripted index."""

import itertools
from array import array

from warmpod_indexer.pods import EngineLoad
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.decision.dispatcher import Dispatcher
from warmpod_router.decision.request import Request, Usage
from warmpod_router.decision.settings import DecisionSettings
from warmpod_router.decision.speeds import prefill_work, step_work

_ids = itertools.count(1)


def text(length):
    """Tokens that no other text starts with."""
    return array("Q", [next(_ids)]) * length


class Desk:
    def __init__(self, pods="ab", policy="fastest", state=PodState.EXACT, **settings):
        self.now, self.wake_at, self.seq, self.state = 100.0, None, 1, state
        self.pods = dict.fromkeys(pods)
        self.dispatcher = Dispatcher(DecisionSettings(policy=policy, **settings), self._wake, seed=0)
        for pod in pods:
            self.dispatcher.set_pod(pod)

    def _wake(self, at):
        self.wake_at = at

    def target(self, pod):
        return next(target for target in self.dispatcher.targets() if target.pod == pod)

    def request(self, tokens, hits=None, to=None, **fields):
        """`hits` gives pods' cached tokens, each as a number or by tier. `to` narrows the candidates."""
        prompt = (
            tokens
            if isinstance(tokens, Prompt)
            else Prompt("model", text(tokens) if isinstance(tokens, int) else tokens)
        )
        seq = None if self.state is PodState.ESTIMATED else self.seq
        tiers = {pod: hit if isinstance(hit, dict) else {"gpu": hit} for pod, hit in (hits or {}).items()}
        scores = [
            PodScore(pod, 0, sum(tiers.get(pod, {}).values()), tiers.get(pod, {}), self.state, seq) for pod in self.pods
        ]
        scores.sort(key=lambda score: -score.cached_tokens)
        candidates = self.pods if to is None else dict.fromkeys(to)
        return Request(**{"prompt": prompt, "scores": scores, "candidates": candidates, "stream": True} | fields)

    def choose(self, tokens, hits=None, to=None, **fields):
        return self.dispatcher.choose(self.request(tokens, hits, to, **fields), self.now)

    def explain(self, tokens, hits=None, **fields):
        return self.dispatcher.explain(self.request(tokens, hits, **fields), self.now)

    def terms(self, tokens, hits=None, **fields):
        return {pod.pod: pod.terms for pod in self.explain(tokens, hits, **fields).pods}

    def serve(self, tokens, hits=None, to=None, pace=1.0, output=50, **fields):
        """Sends a request and lets it run alone to its end, on a pod `pace` times as slow as the reference."""
        ticket = self.choose(tokens, hits, to, **fields)
        step = pace * step_work(ticket.prompt_tokens)
        self.now += pace * prefill_work(ticket.predicted_tokens, ticket.prompt_tokens) + 1.5 * step
        ticket.first_byte(self.now)
        self.now += step * (output - 1)
        ticket.finish(self.now, Usage(ticket.prompt_tokens, output, None))
        return ticket

    def decoding(self, pod, count, tokens=100, **fields):
        """Puts requests on a pod that are past their prefill."""
        tickets = [self.choose(tokens, to=[pod], retry=True, **fields) for _ in range(count)]
        for ticket in tickets:
            ticket.first_byte(self.now)
        return tickets

    def measure(self, pod, **metrics):
        self.now += 1e-6
        self.dispatcher.set_engine_load(pod, 0, EngineLoad(self.now, **metrics))

    def wake(self):
        """Waits until the dispatcher wants to be woken, and returns what it releases."""
        self.now, self.wake_at = max(self.now, self.wake_at), None
        return self.dispatcher.release(self.now)
