"""The findings, coloured by level, each with its fix and beside the figure that shows it."""

from collections.abc import Iterator
from typing import NamedTuple

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._rendering.figures.evidence import figure_of
from sidecar.readers._rendering.report import markup

_MOST_FIGURES = 6
_LONGEST = 2000


class FigureKey(NamedTuple):
    """Names a site's figure."""

    model: str | None
    site: str | None
    kind: str


def render(analysis: Analysis) -> Iterator[str]:
    figures = dict(analysis.once(figures_shown).values())
    yield '<ul class="findings">'
    for index, finding in enumerate(analysis.diagnosis.findings):
        yield f'<li class="{finding.level}">{_words(finding)}{figures.get(index, "")}</li>'
    yield "</ul>"


def figures_shown(analysis: Analysis) -> dict[FigureKey, tuple[int, str]]:
    """The figures that stand beside findings, each with the finding's index and its own HTML."""
    shown: dict[FigureKey, tuple[int, str]] = {}
    for index, finding in enumerate(analysis.diagnosis.findings):
        if finding.level == "note" or len(shown) == _MOST_FIGURES:
            break
        if (found := figure_of(analysis, finding)) is not None:
            key = FigureKey(finding.model, finding.site, found[0])
            shown.setdefault(key, (index, markup.figure(found[1])))
    return shown


def _words(finding: Finding) -> str:
    parts = []
    if finding.level != "note" and finding.code:
        parts.append(f'<p class="code">{finding.level} · {markup.text(finding.code)}</p>')
    parts.append(f"<p>{markup.text(finding.text, _LONGEST)}</p>")
    if finding.fix:
        parts.append(f"<p><b>Fix:</b> {markup.text(finding.fix, _LONGEST)}</p>")
    return f"<div>{''.join(parts)}</div>"
