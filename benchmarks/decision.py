"""The CPU time that the router's scheduler takes per request, from choice to finish, by policy and fleet size.

Prompts have 12,000 tokens, of which every pod holds the first 2,000. Each pod has five requests in flight.
"""

import argparse
import random
import time
from array import array

from benchmarks.measure import print_table
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodScore, PodState
from warmpod_router.scheduling.messages import Finished, FirstToken, KeyedPrompt, PodChanged, Submit, Usage
from warmpod_router.scheduling.policies import POLICIES
from warmpod_router.scheduling.scheduler import FleetScheduler

TOKENS, SHARED_TOKENS, IN_FLIGHT_PER_POD = 12_000, 2000, 5


def microseconds_per_request(policy, pod_count, requests):
    dice = random.Random(0)
    pods = dict.fromkeys(f"10.0.{number // 256}.{number % 256}:8000" for number in range(pod_count))
    scheduler = FleetScheduler(policy, 0, lambda leg: leg.subset or pods, 16, seed=0)
    scores = [PodScore(pod, 0, SHARED_TOKENS, {"gpu": SHARED_TOKENS}, PodState.EXACT, 1) for pod in pods]
    by_pod = {score.pod: score for score in scores}
    for pod in pods:
        scheduler.handle(PodChanged(pod, "model", {0: None}), 0.0)
    now, spent = 0.0, 0.0
    filling = [[score] for score in scores] * IN_FLIGHT_PER_POD
    for leg, offered in enumerate(filling + [scores] * requests):
        now += 1 / pod_count
        tokens = array("Q", bytes(8 * TOKENS))
        tokens[SHARED_TOKENS] = dice.getrandbits(60)
        subset = None if offered is scores else frozenset([offered[0].pod])
        started = time.process_time()
        prompt = KeyedPrompt.of(Prompt("model", tokens), "model", None, 16)
        request = Submit(leg=leg, prompt=prompt, scores=offered, subset=subset, stream=True)
        if (wanted := scheduler.pods_to_score(request)).limit:
            request.scores = dice.sample(scores, wanted.limit) + [by_pod[pod] for pod in wanted.also]
        scheduler.handle(request, now)
        scheduler.handle(FirstToken(leg), now + 0.6)
        if offered is scores:
            scheduler.handle(Finished(leg - len(filling), Usage(TOKENS, 200, SHARED_TOKENS)), now)
            spent += time.process_time() - started
    return round(spent / requests * 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, nargs="+", default=[8, 64, 2000])
    parser.add_argument("--requests", type=int, default=300)
    arguments = parser.parse_args()
    rows = [
        [policy, *(microseconds_per_request(policy, pods, arguments.requests) for pods in arguments.pods)]
        for policy in POLICIES
    ]
    print_table("Microseconds of CPU per request", ["Policy", *(f"{pods} pods" for pods in arguments.pods)], rows)


if __name__ == "__main__":
    main()
