"""Words for a run's counts of steps, incidents and lost ranks, which several commands print."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from sidecar.terms.words import counted, printable, shortlist

if TYPE_CHECKING:
    from sidecar.store.counts import RunCounts

LISTED = 12
_MOST_LINES = 8  # of one kind


def describe(counts: "RunCounts", path: Path) -> list[str]:
    """Lines such as "30 steps stored from 2 ranks in runs/a, 0 dropped"."""
    reasons = [f"{count} {printable(reason)}" for reason, count in counts.dropped.most_common()]
    dropped = f"{counts.dropped.total()} dropped"
    if reasons:
        dropped += f"{' on some rank' if counts.ranks > 1 else ''} ({shortlist(reasons, LISTED)})"
    ranks = f" from {counted(counts.ranks, 'rank')}" if counts.ranks > 1 else ""
    lines = [f"{steps_text(counts.stored)} stored{ranks} in {path}, {dropped}"]
    if counts.incidents:
        kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.incidents.items()))
        incidents = counted(counts.incidents.total(), "incident")
        lines.append(f"{incidents} ({kinds}), the first at step {counts.first_incident}")
    if counts.lost:
        noun = "rank" if len(counts.lost) == 1 else "ranks"
        lines.append(f"{noun} {shortlist(counts.lost, LISTED)} ended without closing")
    if counts.is_stopped:
        lines.append("the job was stopped by SIGTERM")
    return lines


def first_lines(lines: Iterable[str], noun: str) -> list[str]:
    """The first few distinct lines, and then one such as "and 12 more models"."""
    distinct = list(dict.fromkeys(lines))
    if len(distinct) <= _MOST_LINES + 1:
        return distinct
    return [*distinct[:_MOST_LINES], f"and {len(distinct) - _MOST_LINES} more {noun}"]


def steps_text(count: int) -> str:
    """As in "1 step" or "1200 steps". It has no separator, since scripts read the summary."""
    return f"{count} step{'' if count == 1 else 's'}"
