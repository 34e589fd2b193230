"""The torch back end without a server: its scheduler stepped by hand."""

from array import array

from warmpod_worker.engine.scheduler import Scheduler
from warmpod_worker.engine.sequence import Sequence
from warmpod_worker.settings import WorkerSettings

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = ("unified", "per-sequence")


def sequence(tokens, max_tokens=1, **fields):
    return Sequence(array("Q", tokens), max_tokens, **fields)


def load_backend(model, **options):
    from warmpod_worker.model.backend import TorchBackend
    from warmpod_worker.model.hub import fetch_model

    defaults = {"block_size": 4, "cache_tokens": 1024, "threads": 1}
    return TorchBackend(WorkerSettings(model=str(model), **defaults | options), fetch_model(str(model)))


def generate(backend, sequences, **limits):
    """Runs the sequences to their ends. Returns their outputs, and the scheduler."""
    scheduler = Scheduler(backend.cache, **limits)
    for each in sequences:
        scheduler.add(each)
    while batch := scheduler.schedule():
        scheduler.complete(batch, backend.step(batch))
    return [each.tokens[each.prompt_length :].tolist() for each in sequences], scheduler


def logits_along(backend, tokens, first, adapters=(None,), **limits):
    """Prefills `first` tokens and feeds the rest one by one, once for each adapter and all in one batch.

    Returns, for each adapter, the logits from position `first - 1` on.
    """
    import torch

    scheduler = Scheduler(backend.cache, **limits)
    rows = {sequence(tokens[:first], len(tokens) - first + 1, adapter=adapter): [] for adapter in adapters}
    for each in rows:
        scheduler.add(each)
    while batch := scheduler.schedule():
        for each, row in zip(batch.sampled(), backend.logits(batch), strict=True):
            rows[each].append(row)
        scheduler.complete(batch, [tokens[len(each.tokens) % len(tokens)] for each in batch.sampled()])
    return [torch.stack(each) for each in rows.values()]
