"""The table of sites, and the figures of the worst ones, as many as there is room for."""

from collections.abc import Iterator
from html import escape
from itertools import chain

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.wording import (
    LEGEND,
    decay_text,
    horizon_text,
)
from sidecar.readers._rendering.figures import units
from sidecar.readers._rendering.figures.registry import SITE_FIGURES
from sidecar.readers._rendering.report import markup
from sidecar.readers._rendering.report.findings import figures_shown
from sidecar.terms.signals import Group

_MAX_DRAWN = 12
_FEW_STUCK = 0.1  # a smaller share of the units is not worth a figure
_WORST_FIRST = ("exploding", "vanishing", "unknown", "stable")
_HEADER = ["Site", "Verdict", "Decay", "Horizon", "Timesteps", "Samples", "Sequences", "At"]


def render(analysis: Analysis, room: int) -> Iterator[str]:
    """The table, then each drawn site in the model's order. Figures stop at `room` bytes."""
    if not analysis.sites:
        return
    drawn = _draw_sites(analysis, room - len(_table(analysis, {}).encode()))
    yield _table(analysis, drawn)
    for index in sorted(drawn):
        yield drawn[index]


def _worst_first(analysis: Analysis) -> list[int]:
    """The indices of the sites: that of the first NaN, those with a warning, then by verdict."""
    origin, findings = analysis.diagnosis.first_nonfinite, analysis.diagnosis.findings
    warned = {(finding.model, finding.site) for finding in findings if finding.level != "note"}

    def order(index: int) -> tuple[bool, bool, int]:
        site = analysis.sites[index].result
        faulty = origin is not None and (origin.model, origin.site) == (site.model, site.site)
        is_warned = (site.model, site.site) in warned
        return not faulty, not is_warned, _WORST_FIRST.index(site.verdict)

    return sorted(range(len(analysis.sites)), key=order)


def _draw_sites(analysis: Analysis, room: int) -> dict[int, str]:
    """The HTML of each site that fits, by its index."""
    drawn = {}
    chosen = analysis.once(_worst_first)[:_MAX_DRAWN]
    for done, index in enumerate(chosen, 1):
        html = _draw_site(analysis, index)
        room -= len(html.encode())
        if room < 0:
            break
        drawn[index] = html
        analysis.source.progress("Drawing", done / len(chosen))
    return drawn


def _draw_site(analysis: Analysis, index: int) -> str:
    trace = analysis.sites[index]
    site = trace.result
    kinds = list(SITE_FIGURES)
    if analysis.diagnosis.world_size <= 1:
        kinds.remove("ranks")
    stuck = (trace.health.values(name) for name in units.MEASURES)
    if max(chain(*stuck), default=0) < _FEW_STUCK:
        kinds.remove("units")
    shown = analysis.once(figures_shown)
    kinds = [kind for kind in kinds if (site.model, site.site, kind) not in shown]
    figures = {kind: SITE_FIGURES[kind].draw(analysis, trace) for kind in kinds}
    label = analysis.naming.site(site.model, site.site)
    parts = [
        f'<h2 id="site-{index}">{escape(label)} <span class="quiet">{site.verdict}</span></h2>',
        '<div class="figures">',
        *(markup.figure(figure) for figure in figures.values() if figure is not None),
        "</div>",
    ]
    if missing := [group for group in (Group.GATES, Group.PARAMS) if figures[group] is None]:
        parts.append(f'<p class="quiet">Add {",".join(missing)} to --signals for more figures.</p>')
    return "\n".join(parts)


def _table(analysis: Analysis, drawn: dict[int, str]) -> str:
    """The table of sites, which links to those that are drawn."""
    listed = sorted(analysis.once(_worst_first)[: markup.MAX_ROWS])
    rows = [_row(analysis, index, linked=index in drawn) for index in listed]
    note = LEGEND
    if len(drawn) < len(analysis.sites):
        note += (
            f" Of {len(analysis.sites):,} sites, the worst {len(listed)} are listed and "
            f"{len(drawn)} drawn; run.plot draws any."
        )
    table = markup.table(_HEADER, rows, wide=0)
    return f'<h2>Sites</h2>\n{table}\n<p class="quiet">{note}</p>'


def _row(analysis: Analysis, index: int, linked: bool) -> list[str]:
    site = analysis.sites[index].result
    label = escape(analysis.naming.site(site.model, site.site))
    if linked:
        label = f'<a href="#site-{index}">{label}</a>'
    return [
        label,
        f'<span class="{site.verdict}">{site.verdict}</span>',
        decay_text(site),
        horizon_text(site),
        *(f"{count:,}" for count in (site.timesteps, site.samples, site.sequences)),
        analysis.naming.step(site.attempt, site.step),
    ]
