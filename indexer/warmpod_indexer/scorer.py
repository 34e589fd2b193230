"""What a router asks of an indexer, whether embedded or remote."""

from collections.abc import Collection
from typing import Protocol

import msgspec

from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodScore, PodState


class ScorerUnavailable(Exception):
    """A remote indexer did not answer in time. The caller goes on without scores."""


class PodStatus(msgspec.Struct, kw_only=True):
    """One data-parallel rank of one pod."""

    pod: str
    rank: int
    state: PodState
    seq: int | None = None
    """The last event batch applied."""
    healthy: bool | None = None
    """None for a pod known only from its events, which is never dialled."""
    models: list[str] = []
    """The base model's served names."""
    adapters: list[str] = []
    blocks: int = 0
    block_size: int | None = None
    engine: str = ""
    """`vllm`, `sglang`, `llama.cpp`, `warmpod`, or `openai` for any other. Empty until the pod has answered."""
    engine_version: str = ""
    role: str = "both"
    """`prefill`, `decode` or `both`."""
    cause: str = ""
    """Why the state is not `exact`, in a sentence for people. Empty if it is."""
    remedy: str = ""
    """What to do about that cause."""


class PodList(msgspec.Struct):
    pods: list[PodStatus]


class Scorer(Protocol):
    async def score(
        self, prompt: Prompt, pods: Collection[str] | None = None, limit: int | None = None, also: Collection[str] = ()
    ) -> list[PodScore]:
        """Best first, of all pods or of `pods`. May raise `ScorerUnavailable`.

        With `limit`, only so many of the best pods are listed, and those in `also`.
        """

    async def list_pods(self) -> list[PodStatus]:
        """May raise `ScorerUnavailable`."""

    def note_routed(self, pod: str, rank: int, prompt: Prompt) -> None:
        """Says that `prompt` was sent there. Never waits."""

    def note_outcome(self, pod: str, rank: int, predicted: int, reported: int) -> None:
        """Says how many cached tokens were predicted for a request, and how many the engine reported. Never waits.

        `predicted` is the index's score, or `reported` where requests in flight explain the larger hit.
        """

    def ready(self) -> bool:
        """Whether scores can be expected to be complete."""
