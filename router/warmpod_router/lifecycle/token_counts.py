"""The tokens that a request has used: as its engine reported them, or else as the router estimates them."""

from warmpod_router.lifecycle.context import Leg, RequestContext
from warmpod_router.protocol.routes import BodyKind
from warmpod_router.scheduling.messages import Usage
from warmpod_router.tenants.usage import TokenCount, UsedTokens

_NOTHING_REPORTED = Usage(None, None, None)
_BYTES_PER_TOKEN = 4


def meant_usage(leg: Leg, usage: Usage, has_choices: bool) -> Usage:
    """The usage with the hit that the engine meant, or with none if it tells nothing of this prompt."""
    prompt, output, cached = usage
    if cached is None:
        # Many vLLM versions leave the field out when it is 0, which is just when a prediction may be wrong.
        return Usage(prompt, output, 0) if prompt is not None and leg.reports_hits else usage
    # A later choice may have hit the blocks of the first.
    return Usage(prompt, output, None) if has_choices and cached > leg.assignment.predicted_tokens else usage


def used_tokens(context: RequestContext, leg: Leg, usage: Usage | None) -> UsedTokens:
    prompt, output, cached = usage or _NOTHING_REPORTED
    if context.route.body is not BodyKind.PROMPT and prompt is not None:
        output, cached = output or 0, cached or 0
    generated = leg.events.estimated_output_tokens() if leg.events else len(leg.document) // _BYTES_PER_TOKEN
    if (limit := leg.request.max_tokens) is not None and not (context.has_choices or context.is_batch):
        generated = min(generated, limit)  # Some events carry no token, such as the one with the finish reason.
    return UsedTokens(
        _count(prompt, leg.assignment.prompt_tokens if leg.request.prompt else context.guessed_tokens),
        _count(cached, leg.assignment.predicted_tokens),
        _count(output, generated if context.route.body is BodyKind.PROMPT else 0),
    )


def _count(reported: int | None, estimate: int) -> TokenCount:
    return TokenCount(estimate, True) if reported is None else TokenCount(reported, False)
