"""The words and the table that the terminal's comparison and the page share."""

from collections.abc import Iterator
from string import ascii_uppercase

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.comparison import Compared, MatchedFinding
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._diagnosis.wording import decay_text, horizon_text, judgement, overview
from sidecar.terms.words import counted

SITE_HEADER = ("site", "run", "verdict", "decay", "horizon", "change", "step")
NO_FINDINGS = "No run has a warning or a fault."


def letter(index: int) -> str:
    """A run's short name: A, B and so on, and past Z its number."""
    return ascii_uppercase[index] if index < len(ascii_uppercase) else str(index + 1)


def state(analysis: Analysis) -> str:
    """As in "1 fault (finished, 20 steps stored, 1 rank)"."""
    diagnosis = analysis.diagnosis
    return f"{judgement(diagnosis, analysis.is_checked)} ({overview(diagnosis)})"


def shown_findings(compared: Compared) -> list[MatchedFinding]:
    """Warnings and faults. Notes describe one run, and the table of sites has their numbers."""
    return [each for each in compared.findings if each.level != "note"]


def caveats(compared: Compared) -> Iterator[str]:
    """Says which runs have too little in them for a missing finding to mean much."""
    for index, analysis in enumerate(compared.analyses):
        if not analysis.sites:
            yield f"{letter(index)} has no recorded step."
    if compared.sites and not any(all(site.by_run) for site in compared.sites):
        yield "The runs have no site in common, so each site is shown alone."


def change_text(finding: MatchedFinding) -> str:
    """As in "gone", or with more than two runs "in A, C"."""
    if len(finding.by_run) == 2:
        return finding.change
    return "in " + ", ".join(letter(i) for i, found in enumerate(finding.by_run) if found)


def finding_text(compared: Compared, finding: MatchedFinding) -> str:
    """The finding in the words of the last run that has it, and its fix if it is still there."""
    first, *others = finding.latest
    parts = [first.text]
    if others:
        parts.append(f"({counted(len(others), 'other')} like it.)")
    if finding.by_run[-1] and first.fix:
        parts.append(f"Fix: {first.fix}")
    last = compared.analyses[-1].diagnosis
    if finding.site and not finding.by_run[-1] and all(s.site != finding.site for s in last.sites):
        parts.append(f"({letter(len(finding.by_run) - 1)} has no such site.)")
    return " ".join(parts)


def site_rows(compared: Compared) -> Iterator[list[str]]:
    """The cells under `SITE_HEADER`: a row for each site in each run."""
    for matched in compared.sites:
        for index, trace in enumerate(matched.by_run):
            label = "" if index else compared.label(matched.model, matched.site)
            if trace is None:
                yield [label, letter(index), "absent", "", "", "", ""]
                continue
            site = trace.result
            moved = _horizon_change(matched.by_run[0], trace) if index else ""
            numbers = [decay_text(site), horizon_text(site), moved, str(site.step)]
            yield [label, letter(index), site.verdict, *numbers]


def loss_lines(compared: Compared) -> Iterator[str]:
    """As in "Loss of A: 2.3 at the start, 0.41 at the end"."""
    for model, by_run in compared.losses.items():
        for index, loss in enumerate(by_run):
            whose = " ".join(filter(None, [letter(index), compared.label(model, None)]))
            if loss is None:
                yield f"Loss of {whose}: not recorded"
            else:
                yield f"Loss of {whose}: {loss.start:.3g} at the start, {loss.end:.3g} at the end"


def _horizon_change(first: SiteAnalysis | None, trace: SiteAnalysis) -> str:
    """How far a horizon moved from the first run's, where the two can say.

    A horizon that the sequence cut short is only a lower bound.
    """
    if first is None or first.result.horizon is None or trace.result.horizon is None:
        return ""
    before, after = first.result, trace.result
    change = trace.result.horizon - first.result.horizon
    moved = f"{'up' if change > 0 else 'down'} {abs(change)}"
    if before.horizon_reached and after.horizon_reached:
        return moved if change else "same"
    if (before.horizon_reached and change > 0) or (after.horizon_reached and change < 0):
        return f"{moved}+"
    return ""
