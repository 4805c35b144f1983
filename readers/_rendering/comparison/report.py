"""The page that `sidecar report A B` writes."""

from collections.abc import Iterable, Iterator
from itertools import islice

import plotly.graph_objects as go

from sidecar.readers._diagnosis.comparison import Compared
from sidecar.readers._diagnosis.wording import LEGEND
from sidecar.readers._rendering.comparison import figures, wording
from sidecar.readers._rendering.report import markup, page

_MAX_DRAWN = 12


def render(compared: Compared) -> str:
    """The whole page."""
    title = " and ".join(analysis.source.name for analysis in compared.analyses)
    sections = (_runs, _findings, _losses, _sites)
    return page.fill_page(title, "\n".join(line for part in sections for line in part(compared)))


def _runs(compared: Compared) -> Iterator[str]:
    yield f"<h1>{len(compared.analyses)} runs compared</h1>"
    rows = [
        [
            f"<b>{wording.letter(index)}</b>",
            markup.text(analysis.source.title),
            markup.text(wording.state(analysis)),
        ]
        for index, analysis in enumerate(compared.analyses)
    ]
    yield markup.table(["Run", "Folder", "State"], rows, wide=1)


def _findings(compared: Compared) -> Iterator[str]:
    findings = wording.shown_findings(compared)
    listed = findings[: markup.MAX_ROWS]
    yield markup.heading("Findings", len(listed), len(findings), "finding")
    yield '<ul class="findings">'
    for finding in listed:
        # Only what the last run still has is coloured as a problem.
        level = finding.level if finding.by_run[-1] else "note"
        label = f"{wording.change_text(finding)}: {finding.code or finding.level}"
        text = markup.text(wording.finding_text(compared, finding), 4000)
        yield f'<li class="{level}"><b>{markup.text(label)}.</b> {text}</li>'
    if not findings:
        yield f'<li class="note">{wording.NO_FINDINGS}</li>'
    yield "</ul>"
    yield from _notes(wording.caveats(compared))


def _losses(compared: Compared) -> Iterator[str]:
    if compared.losses:
        yield "<h2>Loss</h2>"
        models = islice(compared.losses, _MAX_DRAWN)
        yield from _figures(figures.draw_loss(compared, model) for model in models)
        yield from _notes(wording.loss_lines(compared))


def _sites(compared: Compared) -> Iterator[str]:
    """The table of sites, and the figures of those with a finding before any others."""
    if not compared.sites:
        return
    total, runs = len(compared.sites), len(compared.analyses)
    listed = min(total, markup.MAX_ROWS)
    yield markup.heading("Sites", listed, total, "site")
    rows = islice(wording.site_rows(compared), listed * runs)
    header = [title.capitalize() for title in wording.SITE_HEADER]
    yield markup.table(header, ([markup.text(cell) for cell in row] for row in rows), wide=0)
    yield from _notes([LEGEND])
    troubled = {(each.model, each.site) for each in wording.shown_findings(compared)}
    drawn = sorted(compared.sites, key=lambda site: (site.model, site.site) not in troubled)
    for site in drawn[:_MAX_DRAWN]:
        pair = [figures.draw_decay(compared, site), figures.draw_horizon(compared, site)]
        if any(figure is not None for figure in pair):
            yield f"<h2>{markup.text(compared.label(site.model, site.site))}</h2>"
            yield from _figures(pair)
    if total > _MAX_DRAWN:
        yield from _notes([f"Of {total:,} sites, {_MAX_DRAWN} are drawn."])


def _figures(drawn: Iterable[go.Figure | None]) -> Iterator[str]:
    yield '<div class="figures">'
    yield from (markup.figure(figure) for figure in drawn if figure is not None)
    yield "</div>"


def _notes(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield f'<p class="quiet">{markup.text(line, 2000)}</p>'
