"""Checks a publisher's scores against the `cached_tokens` that its engine reports."""

from warmpod_indexer.streams.state.diagnosis import Diagnosis

_MISSES = 3
_UNFORESEEN_HITS = 8
"""Higher than `_MISSES`, since another router's request can cause a few such hits in a row."""


class PredictionCheck:
    def __init__(self) -> None:
        self._misses = self._unforeseen_hits = 0
        self._keeps_missing = False

    @property
    def diagnosis(self) -> Diagnosis | None:
        if self._keeps_missing:
            return Diagnosis.HITS_BELOW_SCORES
        return Diagnosis.HITS_ABOVE_SCORES if self._unforeseen_hits >= _UNFORESEEN_HITS else None

    def add(self, predicted: int, reported: int) -> None:
        if reported > predicted:
            self._unforeseen_hits += 1
        elif reported == predicted > 0:
            self._unforeseen_hits = 0
        if predicted:
            # Misses count up and hits count down, so that a stray eviction changes nothing.
            self._misses = min(self._misses + 1, _MISSES) if reported < predicted else max(self._misses - 1, 0)
            self._keeps_missing = self._misses > 0 if self._keeps_missing else self._misses == _MISSES
