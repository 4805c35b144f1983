"""A run's accounts in words. The commands that read a run use it too, so it needs no client."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from sidecar.terms.words import counted, printable, shortlist

if TYPE_CHECKING:
    from sidecar.store.tally import Tally

LISTED = 12
_MOST_LINES = 8  # of one kind


def describe(tally: "Tally", path: Path) -> list[str]:
    """A run's accounts in words."""
    reasons = [f"{count} {printable(reason)}" for reason, count in tally.dropped.most_common()]
    dropped = f"{tally.dropped.total()} dropped"
    if reasons:
        dropped += f"{' on some rank' if tally.ranks > 1 else ''} ({shortlist(reasons, LISTED)})"
    ranks = f" from {counted(tally.ranks, 'rank')}" if tally.ranks > 1 else ""
    lines = [f"{steps_text(tally.stored)} stored{ranks} in {path}, {dropped}"]
    if tally.incidents:
        kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(tally.incidents.items()))
        incidents = counted(tally.incidents.total(), "incident")
        lines.append(f"{incidents} ({kinds}), the first at step {tally.first_incident}")
    if tally.lost:
        noun = "rank" if len(tally.lost) == 1 else "ranks"
        lines.append(f"{noun} {shortlist(tally.lost, LISTED)} ended without closing")
    if tally.is_stopped:
        lines.append("the job was stopped by SIGTERM")
    return lines


def first_lines(lines: Iterable[str], noun: str) -> list[str]:
    """The first distinct lines, and a count of the rest, which are about so many of `noun`."""
    distinct = list(dict.fromkeys(lines))
    if len(distinct) <= _MOST_LINES + 1:
        return distinct
    return [*distinct[:_MOST_LINES], f"and {len(distinct) - _MOST_LINES} more {noun}"]


def steps_text(count: int) -> str:
    """As in "1 step" or "1200 steps". It has no separator, since scripts read the summary."""
    return f"{count} step{'' if count == 1 else 's'}"
