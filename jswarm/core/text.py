"""Users' text, as messages and pictures show it."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out so that they cannot steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def listing(names: Sequence[object], most: int = 8) -> str:
    """Names for a message, cut short if there are many."""
    shown = ", ".join(repr(str(name)[:40]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
