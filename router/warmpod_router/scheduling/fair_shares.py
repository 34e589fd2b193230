"""Start-time fair queueing among the tenants of one pool and one priority.

Each leg gets a start tag, and held legs go in the order of their tags. A tenant's next tag lies behind its last by that
leg's cost over the tenant's weight, so more connections only lengthen its own line. An idle tenant starts at the
virtual time, the lowest tag that waits, so it earns no credit.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from warmpod_router.scheduling.candidates import Candidate, PrefixMatch
from warmpod_router.scheduling.messages import TenantShare
from warmpod_router.scheduling.state.speeds import Mean, Pool

_MOST_FLOWS = 16_384
# An output token costs as much as two prompt tokens, as in VTC (arXiv 2401.00588), plus the reading of its context.
_PREFILL_TOKENS_PER_OUTPUT_TOKEN = 2


@dataclass(slots=True)
class _Flow:
    """One tenant's requests to one pool."""

    next_tag: float = 0.0
    output_tokens: Mean = field(default_factory=lambda: Mean(0))


@dataclass(slots=True)
class _Band:
    """The flows of one priority."""

    virtual_time: float = 0.0
    waiting_tags: list[float] = field(default_factory=list)
    flows: OrderedDict[str, _Flow] = field(default_factory=OrderedDict)


@dataclass(slots=True)
class Charge:
    """What one leg has been charged in advance."""

    tenant: TenantShare
    pool: Pool
    tag: float
    tokens: int
    output_tokens: float
    """As expected."""
    work: float
    band: _Band
    flow: _Flow
    is_waiting: bool = True


class FairShares:
    def __init__(self) -> None:
        self.charges: dict[int, Charge] = {}
        self._bands: WeakKeyDictionary[Pool, dict[int, _Band]] = WeakKeyDictionary()

    def open(self, match: PrefixMatch, tenant: TenantShare, cheapest: Candidate, pool: Pool) -> Charge:
        limit = match.request.max_tokens
        bands = self._bands.setdefault(pool, {})
        band = bands.get(tenant.priority) or bands.setdefault(tenant.priority, _Band())
        flow = band.flows.get(tenant.name) or band.flows.setdefault(tenant.name, _Flow())
        band.flows.move_to_end(tenant.name)
        if len(band.flows) > _MOST_FLOWS:
            band.flows.popitem(last=False)
        output = flow.output_tokens.value if flow.output_tokens.count else limit or pool.output_tokens.value
        output = min(output, limit or output)
        work = cheapest.work + _decode_work(pool, match.tokens, output)
        tag = max(band.virtual_time, flow.next_tag)
        flow.next_tag = tag + work / tenant.weight
        insort(band.waiting_tags, tag)
        charge = self.charges[match.request.leg] = Charge(tenant, pool, tag, match.tokens, output, work, band, flow)
        return charge

    def start(self, leg: int) -> None:
        if charge := self.charges.get(leg):
            _stop_waiting(charge)
            band = charge.band
            band.virtual_time = max(band.virtual_time, band.waiting_tags[0] if band.waiting_tags else charge.tag)

    def settle(self, leg: int, cached_tokens: int, output_tokens: int | None) -> None:
        """Replaces the leg's charge with what it really cost."""
        if charge := self.charges.pop(leg, None):
            if output_tokens is not None:
                charge.flow.output_tokens.add(output_tokens)
            decode = _decode_work(
                charge.pool, charge.tokens, charge.output_tokens if output_tokens is None else output_tokens
            )
            work = charge.pool.prefill_work(min(cached_tokens, charge.tokens), charge.tokens) + decode
            charge.flow.next_tag += (work - charge.work) / charge.tenant.weight

    def refund(self, leg: int) -> None:
        if charge := self.charges.pop(leg, None):
            _stop_waiting(charge)
            charge.flow.next_tag -= charge.work / charge.tenant.weight


def _stop_waiting(charge: Charge) -> None:
    if charge.is_waiting:
        charge.is_waiting = False
        del charge.band.waiting_tags[bisect_left(charge.band.waiting_tags, charge.tag)]


def _decode_work(pool: Pool, prompt_tokens: int, output_tokens: float) -> float:
    fixed = pool.prefill_work(0, _PREFILL_TOKENS_PER_OUTPUT_TOKEN)
    return output_tokens * (fixed + pool.context_work(prompt_tokens + output_tokens / 2))
