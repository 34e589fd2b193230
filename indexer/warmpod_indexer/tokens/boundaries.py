"""Where a text can be cut without changing its tokens.

A tokenizer first finds its added tokens in the raw text, leftmost and longest first, and then handles the stretches
between them apart. So a cut just before an added token changes nothing, provided that a match is sure to start there
and that no match looks across it. The token stays in front of what follows, which keeps SentencePiece from taking
that for the start of a text.
"""

from collections.abc import Collection

from tokenizers import AddedToken


def safe_marks(added: Collection[AddedToken], wanted: str) -> list[str]:
    """Those of the `added` tokens that occur in `wanted`, and before which a text can be cut."""
    matched_raw = [token for token in added if not token.normalized]
    return [token.content for token in matched_raw if token.content in wanted and _safe(token, matched_raw)]


def _safe(token: AddedToken, others: Collection[AddedToken]) -> bool:
    mark = token.content
    # An earlier token may strip the spaces after it or need a word boundary, so a mark starts with punctuation.
    if not mark or not mark[0].isascii() or mark[0].isspace() or mark[0].isalnum() or mark[0] == "_":
        return False
    for other in others:
        content = other.content
        if content.startswith(mark) and (other.lstrip or other.single_word):
            return False
        overlaps = (content[start:] for start in range(1, len(content)) if content[start] == mark[0])
        if any(tail.startswith(mark) or mark.startswith(tail) for tail in overlaps):
            return False
    return True
