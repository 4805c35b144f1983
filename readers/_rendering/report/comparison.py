"""The page that `sidecar report A B` writes."""

from collections.abc import Iterator
from itertools import islice

from sidecar.readers._diagnosis.comparison import Compared
from sidecar.readers._rendering import content, markup
from sidecar.readers._rendering.figures import compared as figures
from sidecar.readers._rendering.report import page


def render(compared: Compared) -> str:
    """The whole page."""
    title = " and ".join(analysis.source.name for analysis in compared.analyses)
    return page.fill(title, [*_runs(compared), *_findings(compared), *_sites(compared)])


def _runs(compared: Compared) -> Iterator[str]:
    yield f"<h1>{len(compared.analyses)} runs compared</h1>"
    for index, analysis in enumerate(compared.analyses):
        words, level = content.headline(analysis)
        name = f"<b>{content.letter(index)}</b> {markup.text(analysis.source.title)}"
        yield f'<p>{name}: <span class="{level}">{words}</span> ({content.overview(analysis)})</p>'
    models = islice(compared.losses, page.MAX_DRAWN)
    yield page.figures(figures.draw_loss(compared, model) for model in models)
    yield from map(markup.small_print, content.compared_losses(compared))
    if compared.settings:
        yield markup.table(content.settings_table(compared))


def _findings(compared: Compared) -> Iterator[str]:
    problems = content.problems(compared)
    yield '<h2>Findings</h2><ul class="findings">'
    for finding in problems[: markup.MAX_ROWS]:
        # Only what the last run still has is coloured as a problem.
        level = finding.level if finding.by_run[-1] else "note"
        label = markup.text(f"{content.change_text(finding)}: {finding.code or finding.level}")
        words = markup.prose(content.finding_text(compared, finding))
        yield f'<li class="{level}"><div><p class="code"><b>{label}</b></p>{words}</div></li>'
    if not problems:
        yield f'<li class="note">{content.NO_FINDINGS}</li>'
    yield "</ul>"
    if len(problems) > markup.MAX_ROWS:
        yield markup.small_print(f"Of {len(problems):,} findings, {markup.MAX_ROWS} are listed.")
    yield from map(markup.small_print, content.caveats(compared))


def _sites(compared: Compared) -> Iterator[str]:
    """The table of sites, and the figures of those with a finding before any others."""
    if not compared.sites:
        return
    table, note = content.compared_site_table(compared), content.LEGEND
    if len(compared.sites) > page.MAX_DRAWN:
        listed = min(len(table.rows), markup.MAX_ROWS) // len(compared.analyses)
        note += (
            f" Of {len(compared.sites):,} sites, {listed} are listed and {page.MAX_DRAWN} drawn."
        )
    yield f"<h2>Sites</h2>{markup.table(table)}{markup.small_print(note)}"
    troubled = {(each.model, each.site) for each in content.problems(compared)}
    worst = sorted(compared.sites, key=lambda site: (site.model, site.site) not in troubled)
    for number, site in enumerate(worst[: page.MAX_DRAWN]):
        pair = figures.draw_decay(compared, site), figures.draw_horizon(compared, site)
        if any(figure is not None for figure in pair):
            label = compared.label(site.model, site.site)
            yield page.folded(label, page.figures(pair), f"s{number}", is_open=not number)
