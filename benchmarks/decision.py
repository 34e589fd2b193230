"""The CPU time that the router's decision core takes per request, from choice to finish, by policy and fleet size.

Prompts have 12,000 tokens, of which every pod holds the first 2,000. Each pod has five requests in flight.
"""

import argparse
import random
import time
from array import array
from collections import deque
from typing import get_args

from benchmarks.measure import print_table
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.decision.dispatcher import Dispatcher
from warmpod_router.decision.request import Request, Usage
from warmpod_router.decision.settings import DecisionSettings, PolicyName

TOKENS, SHARED_TOKENS, IN_FLIGHT_PER_POD = 12_000, 2000, 5


def microseconds_per_request(policy, pod_count, requests):
    dice = random.Random(0)
    dispatcher = Dispatcher(DecisionSettings(policy=policy, max_held=0), wake=lambda at: None, seed=0)
    pods = dict.fromkeys(f"10.0.{number // 256}.{number % 256}:8000" for number in range(pod_count))
    scores = [PodScore(pod, 0, SHARED_TOKENS, {"gpu": SHARED_TOKENS}, PodState.EXACT, 1) for pod in pods]
    for pod in pods:
        dispatcher.set_pod(pod)
    in_flight, now, spent = deque(), 0.0, 0.0
    filling = [[score] for score in scores] * IN_FLIGHT_PER_POD
    for offered in filling + [scores] * requests:
        now += 1 / pod_count
        tokens = array("Q", bytes(8 * TOKENS))
        tokens[SHARED_TOKENS] = dice.getrandbits(60)
        candidates = pods if offered is scores else {offered[0].pod}
        request = Request(prompt=Prompt("model", tokens), scores=offered, candidates=candidates, stream=True)
        started = time.process_time()
        in_flight.append(dispatcher.choose(request, now))
        in_flight[-1].first_byte(now + 0.6)
        if offered is scores:
            in_flight.popleft().finish(now, Usage(TOKENS, 200, SHARED_TOKENS))
            spent += time.process_time() - started
    return round(spent / requests * 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, nargs="+", default=[8, 64, 2000])
    parser.add_argument("--requests", type=int, default=300)
    arguments = parser.parse_args()
    rows = [
        [policy, *(microseconds_per_request(policy, pods, arguments.requests) for pods in arguments.pods)]
        for policy in get_args(PolicyName)
    ]
    print_table("Microseconds of CPU per request", ["Policy", *(f"{pods} pods" for pods in arguments.pods)], rows)


if __name__ == "__main__":
    main()
