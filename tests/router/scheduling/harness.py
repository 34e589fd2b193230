"""A scheduler with a clock and a scripted index. Every message passes through bytes, as between two processes."""

import itertools
import math
import random
from array import array

import msgspec

from warmpod_indexer.pods import EngineLoad
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodScore, PodState, best_pods
from warmpod_router.scheduling import messages
from warmpod_router.scheduling.messages import Assignment, KeyedPrompt, Rescore, Submit, Usage
from warmpod_router.scheduling.scheduler import FleetScheduler
from warmpod_router.scheduling.state.speeds import Pool

REFERENCE = Pool()
_ids = itertools.count(1)
_decode_message = msgspec.msgpack.Decoder(messages.Message).decode
_decode_decisions = msgspec.msgpack.Decoder(list[messages.Decision]).decode


def text(length):
    """Tokens that no other text starts with."""
    return array("Q", [next(_ids)]) * length


class Leg:
    """Sends one leg's messages. Once it is placed, it has the fields of its assignment."""

    def __init__(self, harness, number):
        self._harness, self.number = harness, number
        self.held, self.placed, self.rejection, self.check_after = True, False, None, None

    def take(self, decision):
        if isinstance(decision, Rescore):
            self.check_after = decision.after_seconds
        elif isinstance(decision, Assignment):
            vars(self).update(msgspec.structs.asdict(decision), held=False, placed=True)
        else:
            self.held, self.rejection = False, decision

    def first_token(self, now):
        if self.placed:
            self._harness.send(messages.FirstToken(self.number), now)

    def rescored(self, scores, now):
        self.check_after = None
        self._harness.send(messages.Rescored(self.number, scores), now)

    def finish(self, now, usage=None, failed=False):
        ended = messages.Finished(self.number, usage, not failed) if self.placed else messages.Cancelled(self.number)
        self._harness.send(ended, now)


class Harness:
    def __init__(self, pods="ab", policy="fastest", state=PodState.EXACT, max_held=4096):
        self.now, self.seq, self.state = 100.0, 1, state
        self.pods, self._legs, self._dice = {}, {}, random.Random(0)
        self.scheduler = FleetScheduler(policy, max_held, self._eligible, 16, seed=0)
        self.ledger = self.scheduler.ledger
        for pod in pods:
            self.set_pod(pod)

    def _eligible(self, request):
        return self.pods if request.subset is None else {pod: None for pod in self.pods if pod in request.subset}

    @property
    def held_count(self):
        return len(self.scheduler.queue.legs)

    def send(self, message, now=None):
        """Returns the legs that were decided."""
        decisions = self.scheduler.handle(_decode_message(msgspec.msgpack.encode(message)), now or self.now)
        for decision in _decode_decisions(msgspec.msgpack.encode(decisions)):
            self._legs[decision.leg].take(decision)
        return [self._legs[decision.leg] for decision in decisions if not isinstance(decision, Rescore)]

    def set_pod(self, pod, ranks=1, block_size=None, pool="model", eligible=True):
        self.pods[pod] = None
        if not eligible:
            del self.pods[pod]
        self.send(messages.PodChanged(pod, pool, dict.fromkeys(range(ranks), block_size)))

    def remove_pod(self, pod):
        self.set_pod(pod, ranks=0, eligible=False)

    def target(self, pod):
        return self.ledger.target(pod, 0)

    def request(self, tokens, hits=None, to=None, base_model="model", **fields):
        """`hits` gives pods' cached tokens, each as a number or by tier. `to` narrows the eligible pods."""
        if not isinstance(prompt := tokens, Prompt):
            prompt = Prompt("model", text(tokens) if isinstance(tokens, int) else tokens)
        seq = None if self.state is PodState.ESTIMATED else self.seq
        tiers = {pod: hit if isinstance(hit, dict) else {"gpu": hit} for pod, hit in (hits or {}).items()}
        scores = [
            PodScore(pod, 0, sum(tiers.get(pod, {}).values()), tiers.get(pod, {}), self.state, seq) for pod in self.pods
        ]
        scores.sort(key=lambda score: -score.cached_tokens)
        keyed = KeyedPrompt.of(prompt, base_model, fields.get("adapter"), 16)
        given = {"prompt": keyed, "scores": scores, "subset": None if to is None else frozenset(to), "stream": True}
        return Submit(leg=next(_ids), **given | fields)

    def choose(self, tokens, hits=None, to=None, **fields):
        request = self.request(tokens, hits, to, **fields)
        if (wanted := self.scheduler.pods_to_score(request)).limit and request.scores:
            request.scores = best_pods(request.scores, wanted.limit, wanted.also, self._dice)
        leg = self._legs[request.leg] = Leg(self, request.leg)
        self.send(request)
        return leg

    def explain(self, tokens, hits=None, **fields):
        return self.scheduler.explain(self.request(tokens, hits, **fields), self.now)

    def terms(self, tokens, hits=None, **fields):
        return {pod.pod: pod.terms for pod in self.explain(tokens, hits, **fields).pods}

    def serve(self, tokens, hits=None, to=None, pace=1.0, output=50, reported=None, model=REFERENCE, **fields):
        """Sends a request and lets it run alone to its end, on a pod `pace` times as slow as the model."""
        leg = self.choose(tokens, hits, to, **fields)
        step = pace * model.step_work(leg.prompt_tokens)
        self.now += pace * model.prefill_work(leg.predicted_tokens, leg.prompt_tokens) + 1.5 * step
        leg.first_token(self.now)
        self.now += step * (output - 1)
        leg.finish(self.now, Usage(leg.prompt_tokens, output, reported))
        return leg

    def decoding(self, pod, count, tokens=100, **fields):
        """Puts requests on a pod that are past their prefill."""
        legs = [self.choose(tokens, to=[pod], retry=True, **fields) for _ in range(count)]
        for leg in legs:
            leg.first_token(self.now)
        return legs

    def measure(self, pod, **metrics):
        self.now += 1e-6
        self.send(messages.LoadMeasured(pod, 0, EngineLoad(self.now, **metrics)))

    def wake(self):
        """Waits until the scheduler wants to be woken, and returns what it releases."""
        assert self.scheduler.wake_at < math.inf
        self.now = max(self.now, self.scheduler.wake_at)
        return self.send(messages.Tick())
