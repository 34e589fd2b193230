"""Chooses each sequence's next token from its logits."""

import random

import torch
from torch import Tensor

from warmpod_worker.engine.sequence import Sequence

_COLDEST = 1e-5


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    greedy = logits.argmax(-1).tolist()
    return [
        greedy[row] if sequence.sampling.temperature < _COLDEST else _draw(logits[row], sequence)
        for row, sequence in enumerate(sequences)
    ]


def _draw(logits: Tensor, sequence: Sequence) -> int:
    sampling, tokens = sequence.sampling, None
    logits = logits / sampling.temperature
    if sampling.top_k or sampling.top_p < 1:
        logits, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    cumulative = logits.softmax(-1).double().cumsum(-1)
    if sampling.top_p < 1:
        cumulative = cumulative[: int(torch.searchsorted(cumulative, sampling.top_p)) + 1]
    # A function of seed and position alone, so that batching and preemption cannot change a seeded answer.
    generator = random.Random(None if sampling.seed is None else f"{sampling.seed}:{sequence.output_length}")
    drawn = torch.searchsorted(cumulative, cumulative[-1] * generator.random(), right=True)
    index = min(int(drawn), len(cumulative) - 1)
    return index if tokens is None else int(tokens[index])
