"""Files that people write, as their editors save them."""

import json
import re

_COMMENT = re.compile(r"(?:^|\s)#.*")


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Windows PowerShell's `>` writes UTF-16."""
    return data.decode(json.detect_encoding(data), errors)


def lines_without_comments(text: str) -> list[str]:
    """The lines that hold a value. As in a shell, `#` starts a comment only at a line's start or after a space."""
    # Files that were joined with `cat` have a byte order mark at the start of each.
    lines = (_COMMENT.sub("", line.lstrip("\ufeff")).strip() for line in re.split(r"[\r\n]", text))
    return [line for line in lines if line]
