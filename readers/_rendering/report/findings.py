"""The findings, coloured by level, each with its fix and beside the figure that shows it."""

from collections.abc import Iterator
from typing import NamedTuple

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._diagnosis.wording import CODE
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
    text, fix = _with_code(finding.text), _with_code(finding.fix or "")
    if finding.level == "note":
        return f"<div><p>{text} {fix}</p></div>"
    parts = [f'<p class="code">{finding.level} · {markup.cell(finding.code)}</p><p>{text}</p>']
    if fix:
        parts.append(f"<p><b>Fix:</b> {fix}</p>")
    return f"<div>{''.join(parts)}</div>"


def _with_code(words: str) -> str:
    return CODE.sub(r"<code>\1</code>", markup.text(words, _LONGEST))
