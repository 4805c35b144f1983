"""Wording that the messages of every package share."""

from collections.abc import Iterable


def shortlist(names: Iterable[object], limit: int = 30) -> str:
    """Names for a message: the first `limit` distinct ones, then a count of the rest, or "none"."""
    distinct = list(dict.fromkeys(str(name) for name in names))
    if not distinct:
        return "none"
    shown = ", ".join(distinct[:limit])
    if len(distinct) > limit:
        return f"{shown} and {len(distinct) - limit} more"
    return shown
