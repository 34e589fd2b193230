"""What the scheduler is told, and what it answers. Messages hold values only, so they can cross a process boundary."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from warmpod_indexer.engines.handshake import TransferRules
from warmpod_indexer.engines.slots import SlotLayout
from warmpod_indexer.keys import prompt_keys
from warmpod_indexer.pods import EngineLoad, Role
from warmpod_indexer.prompt import Prompt
from warmpod_indexer.scores import PodScore, PodState

Count = Annotated[int, Meta(ge=0, le=2**40)]


class Usage(NamedTuple):
    """The token counts that an engine reported."""

    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None


class KeyedPrompt(Struct, gc=False):
    """A `Prompt` by its keys."""

    tokens: int
    keys: bytes
    """Packed keys of the blocks that can be hit. An engine always computes the last token."""
    estimated: bool
    reads_cache: bool
    token_ids: bytes = b""
    """Packed. Sent only if the model has a pod with slots, whose hits go to the token."""

    @classmethod
    def of(cls, prompt: Prompt, base_model: str, adapter: str | None, block_size: int) -> Self:
        tokens, keys = len(prompt.tokens), prompt_keys(prompt, base_model, adapter, block_size)
        return cls(tokens, keys[: max(0, tokens - 1) // block_size].tobytes(), prompt.estimated, prompt.reads_cache)


class SharedLoad(Struct, frozen=True, array_like=True, gc=False):
    """What one router has in flight on one target, as it tells the other routers."""

    pod: str
    rank: int
    in_flight: Count
    queued_tokens: Count
    backlog_seconds: Annotated[float, Meta(ge=0, le=2**40)]
    context_tokens: Count
    distinct_tokens: Count = 0


class TenantShare(Struct, frozen=True, gc=False):
    """Higher priorities go first, and equal ones share by weight."""

    name: str
    priority: int = 0
    weight: float = 1.0


class Submit(Struct, tag=True, kw_only=True):
    """Asks for a pod for one leg. The answer is an `Assignment` or a `Rejection`, at once or after a hold."""

    leg: int
    tenant: TenantShare | None = None
    """None on a router without tenants."""
    route: str = ""
    model: str | None = None
    adapter: str | None = None
    prompt: KeyedPrompt | None = None
    """None for a request that cannot be scored. It goes by load."""
    variants: tuple[tuple[KeyedPrompt, frozenset[str]], ...] = ()
    """The prompt as other pods see it, which tokenize otherwise."""
    size_hint: int = 0
    """A guess at the number of prompt tokens, for a request without a prompt."""
    scores: Sequence[PodScore] | None = None
    """Best first. None if the indexer did not answer, or was not asked."""
    shortlist: Sequence[str] = ()
    """In a large fleet, the pods that were scored besides those with the longest hits."""
    stream: bool = False
    max_tokens: int | None = None
    rank: int | None = None
    """The data-parallel rank, if the client chose one."""
    salted: bool = False
    """Whether the request has a cache salt. Not every engine honours one on every route."""
    must_isolate: bool = False
    """Whether the router itself has set the salt, and so needs an engine that is known to honour it."""
    subset: frozenset[str] | None = None
    """The only pods that may take the leg: those that a gateway names, or the one that stores its response."""
    is_pinned: bool = False
    """Whether it names a stored response. Only its pod can serve it, and does so even while it drains."""
    excluded: frozenset[str] = frozenset()
    avoided: frozenset[str] = frozenset()
    """Pods to use only if no other is eligible."""
    retry: bool = False
    """A retry is never held."""
    fallbacks: int = 0
    """How many next-best pods to name."""
    may_split: bool = False
    """Whether a prefill pod may compute its prompt. An engine that serves nothing whole splits it anyway."""
    is_prefill: bool = False
    """Set only in the question which pods may prefill it."""

    def as_prefill(self) -> "Submit":
        """A gateway's subset and a stored response bind only the pod that answers."""
        return replace(self, is_prefill=True, subset=None, is_pinned=False, max_tokens=1)

    @property
    def kept_bytes(self) -> int:
        """About the memory that the leg takes until it ends: four copies of its keys, its ids and its scores."""
        prompts = [self.prompt, *[variant for variant, _ in self.variants]]
        return sum([4 * len(each.keys) + len(each.token_ids) for each in prompts if each]) + 200 * len(
            self.scores or ()
        )


class FirstToken(Struct, tag=True):
    leg: int


class Rescored(Struct, tag=True):
    """The reply to a `Rescore`."""

    leg: int
    scores: Sequence[PodScore]


class Finished(Struct, tag=True):
    leg: int
    usage: Usage | None = None
    served: bool = True
    """False if the pod failed or refused the leg."""
    output_estimate: int | None = None
    """A count of the stream's events, for an answer without usage."""


class Cancelled(Struct, tag=True):
    """The leg was never sent, or ended through no fault of its pod: its client left, or its prefill leg failed."""

    leg: int


class TransferFailed(Struct, tag=True):
    """The decode leg did not get its KV cache. `Cancelled` follows."""

    leg: int


class Displace(Struct, tag=True):
    """The router is full. The tenant's last held leg, if it has one, is rejected to make room."""

    tenant: str


class PodChanged(Struct, tag=True):
    """A pod has joined, or its pool, ranks or eligibility may have changed."""

    pod: str
    pool: str
    """The base model. With `role`, it names the pool."""
    block_sizes: dict[int, int | None]
    """By data-parallel rank, with None where the size is not known. Empty for a pod that has left."""
    slots: SlotLayout | None = None
    role: Role = "both"
    transfer: TransferRules | None = None


class LoadMeasured(Struct, tag=True):
    pod: str
    rank: int
    load: EngineLoad


class PeersReported(Struct, tag=True):
    """Replaces what is known of all other routers' requests."""

    loads: Sequence[SharedLoad]
    age_seconds: float = 0.0


class Tick(Struct, tag=True):
    """The scheduler's `wake_at` has come."""


class Assignment(Struct, tag=True, kw_only=True):
    leg: int
    pod: str
    rank: int
    pins_rank: bool
    """Whether the pod has several ranks, and so must be told which one."""
    state: PodState
    prompt_tokens: int
    predicted_tokens: int
    """The `cached_tokens` that the pod should report."""
    indexed_tokens: int | None
    """The same, if it rests on the index alone, so that a miss is the index's fault."""
    held_seconds: float
    expected_seconds: float
    """How long its first token should take."""
    fallbacks: list[str]
    candidates: Sequence[tuple[str, int, int, int, tuple[float, ...]]] = ()
    """The cheapest few, each with its pod, rank, hit, running requests and the terms of its cost."""
    longest_prefix: tuple[str, int, int, int] | None = None
    """The pod, rank, tokens and block size of the best hit."""
    held_for: dict[str, float] | None = None
    """The seconds held, by cause."""
    prefill: "Assignment | None" = None
    """The prefill leg of a split request, whose id is `~leg`. The decode leg's first token or end also ends it."""


class Rejection(Struct, tag=True):
    leg: int
    retry_after: int | None = None
    """Set if the queue is full. Otherwise no pod is eligible."""
    displaced: bool = False
    """Whether it was held, and lost its place to another tenant's."""


class Rescore(Struct, tag=True):
    """Asks for the leg's score on its pod after a delay. Without a stream, only the index shows a prefill's end."""

    leg: int
    pod: str
    after_seconds: float


Message = (
    Submit
    | FirstToken
    | Rescored
    | Finished
    | Cancelled
    | TransferFailed
    | Displace
    | PodChanged
    | LoadMeasured
    | PeersReported
    | Tick
)
Decision = Assignment | Rejection | Rescore
