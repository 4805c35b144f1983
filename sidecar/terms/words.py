"""Wording that the messages of every package share."""

from collections.abc import Iterable

LOOKED_FOR = (
    "nn.LSTM, GRU and RNN, their cells, modules called in a loop of three or more, "
    "hand-written loops that carry a tensor, and taps"
)
"""The default sites, for the message that none was found."""
LISTED = 12
"""How many ranks, sites or reasons a line of a summary names."""
_MOST_LINES = 8  # of one kind


def shortlist(names: Iterable[object], limit: int = 30) -> str:
    """Names for a message: the first `limit` distinct ones, then a count of the rest, or "none"."""
    distinct = list(dict.fromkeys(printable(str(name)) for name in names))
    if not distinct:
        return "none"
    shown = ", ".join(distinct[:limit])
    if len(distinct) > limit:
        return f"{shown} and {len(distinct) - limit} more"
    return shown


def counted(number: int, noun: str) -> str:
    """As in "1 step" or "1,200 steps"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def printable(text: str) -> str:
    """The text with its control characters escaped, so that a terminal shows and never obeys them.

    Newlines are kept.
    """
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def first_lines(lines: Iterable[str], noun: str) -> list[str]:
    """The first few distinct lines, and then one such as "and 12 more models"."""
    distinct = list(dict.fromkeys(lines))
    if len(distinct) <= _MOST_LINES + 1:
        return distinct
    return [*distinct[:_MOST_LINES], f"and {len(distinct) - _MOST_LINES} more {noun}"]


def steps_text(count: int) -> str:
    """As in "1 step" or "1200 steps". It has no separator, since scripts read the summary."""
    return f"{count} step{'' if count == 1 else 's'}"
