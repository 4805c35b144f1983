"""Counts the chosen steps that were dropped, by reason."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.wording import (
    MAX_LISTED,
    counted,
    plain,
    ranks_text,
)
from sidecar.terms.reasons import DropReason


def check(analysis: Analysis) -> Iterator[Finding]:
    drops = analysis.diagnosis.drops
    for drop in drops[:MAX_LISTED]:
        steps = counted(drop.count, "chosen step")
        if analysis.naming.shows_model:
            steps += f" of {plain(drop.model)}"
        text = f"Dropped {steps} on {ranks_text(drop.ranks)} ({plain(drop.reason)})."
        if drop.reason == DropReason.RING_FULL:
            text += " Raise --every, or let training wait with --on-full block."
        yield Finding("warning", text)
    if rest := sum(drop.count for drop in drops[MAX_LISTED:]):
        yield Finding("warning", f"Dropped {counted(rest, 'more step')} for other reasons.")
