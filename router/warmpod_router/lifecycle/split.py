"""Sends the two legs of a split request, and says what to try next when one fails."""

import asyncio
import secrets
import time
from dataclasses import dataclass

from msgspec.structs import replace

from warmpod_indexer.engines.handshake import BodyChanges, Handshake, Split
from warmpod_proto.runtime.errors import ApiError
from warmpod_router.lifecycle.context import REQUEST_ID_HEADER, Exchange, Leg, RequestContext
from warmpod_router.lifecycle.leg_body import response_id, write_body
from warmpod_router.lifecycle.outcomes import Outcomes
from warmpod_router.lifecycle.verdict import Failure, TooLate, Verdict
from warmpod_router.lifecycle.watchdog import Watchdog
from warmpod_router.protocol.events import document_error_message
from warmpod_router.protocol.routes import RESPONSES
from warmpod_router.scheduling.messages import Finished, Submit
from warmpod_router.scheduling.scheduler import Eligible

# A prefill pod keeps its blocks for 30 s. After that, vLLM before 0.35 answers from whatever has replaced them.
_FRESH_SECONDS = 10.0


@dataclass
class SplitSender:
    outcomes: Outcomes
    watchdog: Watchdog

    async def send(self, context: RequestContext, leg: Leg, prefill: Leg, exchange: Exchange) -> None:
        """Returns when the decode leg has failed, or its answer has begun."""
        if not exchange.sends_prefills:
            await self._leave_to_sidecar(context, leg, prefill, exchange)
        elif (handshake := prefill.pod.engine.handshake(prefill.pod.spec)) is None:
            _fail_transfer(leg, "the prefill pod can no longer hand its cache over")
        else:
            ranks = [each.assignment.rank if each.assignment.pins_rank else None for each in (prefill, leg)]
            split = Split(context.route.name, secrets.token_hex(16), prefill.pod.spec.address.host, *ranks)
            # An engine may pair the legs by their request id, and clients may use one id for many requests.
            leg.headers = prefill.headers = {REQUEST_ID_HEADER: f"{context.id}-{split.id[:12]}"}
            await (self._at_once if handshake.at_once else self._in_turn)(
                context, leg, prefill, exchange, handshake, split
            )
        leg.judge()
        # The decode pod's error does not say whose fault it is. It shows when that pod gets the whole request.
        if leg.verdict is Verdict.FAULT and leg.status is not None and not _is_required(leg):
            _fail_transfer(leg, "the decode pod answered with an error")

    async def _leave_to_sidecar(self, context: RequestContext, leg: Leg, prefill: Leg, exchange: Exchange) -> None:
        if not leg.request.stream:  # No first token will show that the prefill has ended.
            ended, loop = Finished(prefill.request.leg), asyncio.get_running_loop()
            loop.call_later(prefill.assignment.expected_seconds, self.outcomes.scheduler.send, ended)
        await write_body(context, leg, self.outcomes.fleet)
        await exchange.send(context, leg)

    async def _in_turn(
        self, context: RequestContext, leg: Leg, prefill: Leg, exchange: Exchange, handshake: Handshake, split: Split
    ) -> None:
        shared: BodyChanges = {}
        if split.route == RESPONSES:  # This route takes its id from the body.
            shared = {"request_id": response_id(context, leg) or f"resp_{split.id}"}
        await write_body(context, prefill, self.outcomes.fleet, {**handshake.prefill_changes(split), **shared})
        leg.is_sent, lag = False, self.watchdog.lag_seconds()
        answer = await self._prefill(context, prefill, exchange)
        if prefill.failure:
            _fail_with(leg, prefill.failure, answer)
        elif (changes := handshake.decode_changes(split, answer)) is None:
            _fail_transfer(leg, "the prefill pod offered no KV cache; `warmpod doctor` says why")
        else:
            # The answer may have lain unread for as long as this process was behind.
            leg.send_by = time.monotonic() + _FRESH_SECONDS - (self.watchdog.lag_seconds() - lag)
            await write_body(context, leg, self.outcomes.fleet, {**changes, **shared})
            leg.is_sent = True
            try:
                await exchange.send(context, leg)
            except TooLate:
                _fail_transfer(leg, "the router was too late to use the prefill pod's lease")

    async def _at_once(
        self, context: RequestContext, leg: Leg, prefill: Leg, exchange: Exchange, handshake: Handshake, split: Split
    ) -> None:
        """Either pod would wait minutes for the other, so the failure of one leg cancels the other."""
        if (changes := handshake.decode_changes(split, b"")) is None:
            _fail_transfer(leg, "the prefill pod's bootstrap server lacks the rank")
            return
        await write_body(context, prefill, self.outcomes.fleet, handshake.prefill_changes(split))
        await write_body(context, leg, self.outcomes.fleet, changes)
        # The prefill leg may outlast this call. It is cancelled when the decode leg ends.
        prefilling = prefill.task = asyncio.create_task(self._prefill(context, prefill, exchange))
        decoding = asyncio.create_task(exchange.send(context, leg))
        try:
            await asyncio.wait([prefilling, decoding], return_when=asyncio.FIRST_COMPLETED)
            if prefill.failure and not (decoding.done() and _has_begun_well(leg)):
                leg.status = None
                _fail_with(leg, prefill.failure, prefilling.result())
            else:
                await decoding
        finally:
            decoding.cancel()
        if not _has_begun_well(leg):
            prefilling.cancel()

    async def _prefill(self, context: RequestContext, prefill: Leg, exchange: Exchange) -> bytes:
        await exchange.send_prefill(context, prefill)
        prefill.judge()
        self.outcomes.end_prefill(context, prefill)
        answer, prefill.document, prefill.body = prefill.document, b"", b""
        return answer


def retry_after_split(leg: Leg, prefill: Leg) -> Submit | None:
    """None if the decode pod is at fault, as any pod can be. Transfer parameters are never used again."""
    if not leg.is_excused:
        return None
    retry = replace(leg.request, retry=True, may_split=False)
    if (failure := prefill.failure) and failure.verdict is not Verdict.REFUSAL:
        retry.may_split = not leg.request.retry
        if failure.reason == "broken" and not leg.request.retry:
            retry.avoided |= {prefill.pod.id}
        else:
            retry.excluded |= {prefill.pod.id}
    return retry


def can_do_without(leg: Leg, prefill: Leg, eligible: Eligible) -> bool:
    """Whether the request could still be served if its prefill leg were given up."""
    others = replace(leg.request.as_prefill(), excluded=leg.request.excluded | {prefill.pod.id})
    return not _is_required(leg) or bool(eligible(others))


def _is_required(leg: Leg) -> bool:
    rules = leg.pod.engine.transfer_rules(leg.pod.spec)
    return rules is not None and rules.is_required


def _has_begun_well(leg: Leg) -> bool:
    leg.judge()
    return leg.failure is None


def _fail_with(leg: Leg, cause: Failure, answer: bytes) -> None:
    """The prefill leg has failed. Unless the decode pod could serve the request whole, a refusal is final."""
    is_final = cause.verdict is Verdict.ABORTED or (cause.verdict is Verdict.REFUSAL and _is_required(leg))
    error = cause.error
    said = document_error_message(answer) if cause.verdict is Verdict.REFUSAL else None
    message = said or f"The prefill leg failed. {error.message}"
    error = ApiError(error.status, message, code=error.code, headers=error.headers)
    leg.failure, leg.is_excused = Failure(Verdict.ABORTED if is_final else Verdict.BUSY, "prefill", error), True


def _fail_transfer(leg: Leg, cause: str) -> None:
    error = ApiError(502, f"The KV cache was not transferred: {cause}.", code="transfer_failed")
    leg.failure, leg.is_excused = Failure(Verdict.BUSY, "transfer", error), True
