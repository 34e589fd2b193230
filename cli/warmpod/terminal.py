"""What commands that print reports have in common."""


def printable(text: str) -> str:
    """Names come from pods, and must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
