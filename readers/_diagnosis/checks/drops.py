"""Counts the chosen steps that were dropped, by reason."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.wording import MAX_LISTED, plain, ranks_text
from sidecar.terms.reasons import DropReason
from sidecar.terms.words import counted


def check(analysis: Analysis) -> Iterator[Finding]:
    drops = analysis.diagnosis.drops
    for drop in drops[:MAX_LISTED]:
        steps = counted(drop.count, "chosen step")
        if analysis.naming.shows_model:
            steps += f" of {plain(drop.model)}"
        text = f"Dropped {steps} on {ranks_text(drop.ranks)} ({plain(drop.reason)})."
        fix = None
        if drop.reason == DropReason.RING_FULL:
            fix = "Raise --every, or let training wait with --on-full block."
        evidence = {"reason": drop.reason, "count": drop.count, "ranks": list(drop.ranks)}
        yield Finding("warning", text, "dropped", fix, drop.model, evidence=evidence)
    if rest := sum(drop.count for drop in drops[MAX_LISTED:]):
        text = f"Dropped {counted(rest, 'more step')} for other reasons."
        yield Finding("warning", text, "dropped", evidence={"count": rest})
