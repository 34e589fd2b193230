"""`truncate_prompt_tokens` and `truncation_side`, as vLLM reads them."""

from typing import NamedTuple

from warmpod_indexer.prompt import TokenIds
from warmpod_indexer.tokens.request import CannotRender, InferenceRequest


class Truncation(NamedTuple):
    length: int | None = None
    side: str | None = None
    """The side that loses tokens: the left, unless the request says otherwise."""

    def apply(self, tokens: TokenIds, reserve: int = 0) -> TokenIds:
        if self.length is None or len(tokens) <= (length := max(self.length - reserve, 0)):
            return tokens
        return tokens[:length] if self.side == "right" else tokens[len(tokens) - length :]


_NONE = Truncation()


def truncation(request: InferenceRequest, max_model_len: int | None) -> Truncation:
    length = request.fields.get("truncate_prompt_tokens")
    if length is None:
        return _NONE
    side = request.fields.get("truncation_side")
    if type(length) is not int or length < -1:
        raise CannotRender("`truncate_prompt_tokens` must be a whole number, or -1.", "truncate_prompt_tokens")
    if side not in (None, "left", "right"):
        raise CannotRender("`truncation_side` must be left or right.", "truncation_side")
    if length == -1:
        if max_model_len is None:
            raise CannotRender("The model's context length is not known.", "truncate_prompt_tokens")
        wants_output = request.max_tokens or (request.prompts and "max_tokens" not in request.fields)
        length = max_model_len - bool(wants_output)
    return Truncation(length, side)
