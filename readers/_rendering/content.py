"""Builds the text and tables that the terminal, the HTML report and the notebook share."""

import math
import re
from collections.abc import Iterator
from string import ascii_uppercase
from typing import NamedTuple

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.comparison import Compared, MatchedFinding
from sidecar.readers._diagnosis.measures.losses import LossCurve
from sidecar.readers._diagnosis.measures.sites import Site, SiteAnalysis
from sidecar.readers._diagnosis.wording import decay_text, plain
from sidecar.terms.words import counted

LEGEND = (
    "Most healthy gradients fade. Decay: the factor per timestep back. Horizon: where 1% is left "
    "(+: beyond the end). Check that the timesteps and samples are those you meant."
)
NO_FINDINGS = "No run has a warning or a fault."
INLINE_CODE = re.compile(r"`([^`]+)`")
_CODE_TO_PASTE = re.compile(r"(?<=:) `([^`]+)`\.(?: |$)")
_WITHOUT_FINDING = {"vanishing": "fades", "exploding": "grows"}


class TextTable(NamedTuple):
    """Plain text in cells. Only the first column is ever long."""

    header: list[str]
    rows: list[list[str]]


def headline(analysis: Analysis) -> tuple[str, str]:
    """Returns the run's headline, and what sets its colour: "healthy" or a finding level."""
    diagnosis = analysis.diagnosis
    if diagnosis.status == "problems":
        return diagnosis.headline, diagnosis.findings[0].level
    return diagnosis.headline, "healthy" if diagnosis.status == "healthy" else "note"


def overview(analysis: Analysis) -> str:
    """A run's state and size, as in "finished, 6 steps stored, 2 ranks"."""
    diagnosis = analysis.diagnosis
    parts = [diagnosis.state, f"{counted(diagnosis.steps, 'step')} stored"]
    if dropped := sum(drop.count for drop in diagnosis.drops):
        parts.append(f"{dropped:,} dropped")
    if diagnosis.world_size:
        parts.append(counted(diagnosis.world_size, "rank"))
    return ", ".join(parts)


def paragraphs(words: str) -> Iterator[tuple[str, bool]]:
    """Splits a finding's text around its code snippets. Yields (text, whether it is code)."""
    for index, part in enumerate(_CODE_TO_PASTE.split(words)):
        if part.strip():
            yield part.strip(), bool(index % 2)


def loss_lines(analysis: Analysis) -> Iterator[tuple[str, LossCurve]]:
    """A sentence on the loss of each model that has one."""
    for model, curve in analysis.losses.items():
        if curve.points["loss"].notna().any():
            whose = f" of {plain(model)}" if len(analysis.losses) > 1 else ""
            yield f"Loss{whose}: {_loss_text(curve)}", curve


def _loss_text(curve: LossCurve) -> str:
    start, end = (f"{each:.3g}" if math.isfinite(each) else "not finite" for each in curve.ends)
    text = f"{start} at the start, {end} at the end" if len(curve.points) > 1 else end
    if curve.passes != 1:
        text += f", summed over the {curve.passes:.3g} passes of an update"
    if curve.baseline is not None:
        text += f"; a constant prediction gives {curve.baseline:.3g}"
    return text


def verdict_word(analysis: Analysis, site: SiteAnalysis) -> str:
    """A site's verdict. With no matching finding, vanishing is "fades" and exploding "grows"."""
    verdict = site.result.verdict
    for finding in analysis.diagnosis.findings:
        if (finding.code, finding.model) == (verdict, site.model) and (
            site.name in finding.evidence["sites"]
        ):
            return verdict
    return _WITHOUT_FINDING.get(verdict, verdict)


def _site_cells(analysis: Analysis, site: SiteAnalysis) -> dict[str, str]:
    """A site's row, by column. Every table of sites takes its cells from here."""
    result = site.result
    horizon = f"{result.horizon}{'' if result.horizon_reached else '+'}"
    return {
        "site": analysis.label(site),
        "gradient": verdict_word(analysis, site),
        "decay": decay_text(result),
        "horizon": "-" if result.horizon is None else horizon,
        "timesteps": f"{result.timesteps:,}",
        "samples": f"{result.samples:,}",
        "sequences": f"{result.sequences:,}",
        "step": f"{result.attempt}:" * analysis.naming.shows_attempt + str(result.step),
    }


def site_table(analysis: Analysis, sites: list[SiteAnalysis]) -> TextTable:
    """Builds a table with one row per site. `sites` must not be empty."""
    rows = [_site_cells(analysis, site) for site in sites]
    header = list(rows[0])
    if analysis.naming.shows_attempt:
        header[-1] = "attempt:step"
    return TextTable(header, [list(row.values()) for row in rows])


def worst_first(analysis: Analysis) -> list[SiteAnalysis]:
    """The sites, in the order of the faults and warnings that name them, and then the others."""
    problems = [each for each in analysis.diagnosis.findings if each.level != "note"]
    order = {(each.model, each.site): index for index, each in reversed([*enumerate(problems)])}
    return sorted(
        analysis.sites, key=lambda site: order.get((site.model, site.name), len(problems))
    )


# Comparisons.


def letter(index: int) -> str:
    """A run's short name: A, B and so on, and past Z its number."""
    return ascii_uppercase[index] if index < len(ascii_uppercase) else str(index + 1)


def compared_losses(compared: Compared) -> Iterator[str]:
    """As in "Loss of A: 2.3 at the start, 0.41 at the end"."""
    for model, by_run in compared.losses.items():
        for index, loss in enumerate(by_run):
            whose = " ".join(filter(None, [letter(index), compared.label(model, None)]))
            yield f"Loss of {whose}: {_loss_text(loss) if loss else 'not recorded'}"


def settings_table(compared: Compared) -> TextTable:
    """A row for each setting in which the runs differ."""
    rows = [
        [name, *("-" if value is None else plain(value) for value in by_run)]
        for name, by_run in compared.settings.items()
    ]
    return TextTable(["differs in", *map(letter, range(len(compared.analyses)))], rows)


def problems(compared: Compared) -> list[MatchedFinding]:
    """The warnings and faults. Notes are left out: the table of sites has their numbers."""
    return [each for each in compared.findings if each.level != "note"]


def change_text(finding: MatchedFinding) -> str:
    """Says how a finding changed between two runs ("gone"), or which runs have it ("in A, C")."""
    if len(finding.by_run) == 2:
        return finding.change
    return "in " + ", ".join(letter(i) for i, found in enumerate(finding.by_run) if found)


def finding_text(compared: Compared, finding: MatchedFinding) -> str:
    """A finding's text from the last run that has it, plus the fix if that is the final run."""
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


def caveats(compared: Compared) -> Iterator[str]:
    """Yields a warning for each run with no recorded step, and one if the runs share no site."""
    for index, analysis in enumerate(compared.analyses):
        if not analysis.sites:
            yield f"{letter(index)} has no recorded step."
    if compared.sites and not any(all(site.by_run) for site in compared.sites):
        yield "The runs have no site in common, so each site is shown alone."


def compared_site_table(compared: Compared) -> TextTable:
    """A row for each site in each run."""
    header, rows = ["site", "run", "gradient", "decay", "horizon", "change", "step"], []
    for matched in compared.sites:
        first = matched.by_run[0]
        for index, (analysis, site) in enumerate(
            zip(compared.analyses, matched.by_run, strict=True)
        ):
            cells = _site_cells(analysis, site) if site else {"gradient": "absent"}
            cells["site"] = "" if index else compared.label(matched.model, matched.site)
            cells["run"] = letter(index)
            if index and first and site:
                cells["change"] = _horizon_change(first.result, site.result)
            rows.append([cells.get(column, "") for column in header])
    return TextTable(header, rows)


def _horizon_change(before: Site, after: Site) -> str:
    """As in "up 12", or "up 12+" if one horizon lies beyond its sequence. Empty if unknown."""
    if before.horizon is None or after.horizon is None:
        return ""
    change = after.horizon - before.horizon
    moved = f"{'up' if change > 0 else 'down'} {abs(change)}"
    if before.horizon_reached and after.horizon_reached:
        return moved if change else "same"
    if (before.horizon_reached and change > 0) or (after.horizon_reached and change < 0):
        return f"{moved}+"
    return ""
