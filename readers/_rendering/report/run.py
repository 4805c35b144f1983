"""The sections of one run's report. Each bounds its own size, and the sites get what is left."""

import shlex
from collections.abc import Iterator
from itertools import chain, islice

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._diagnosis.wording import detail_text, rounded
from sidecar.readers._rendering import content, markup
from sidecar.readers._rendering.figures import lines, losses
from sidecar.readers._rendering.figures.registry import SITE_FIGURES, figure_of
from sidecar.readers._rendering.report import page
from sidecar.terms.signals import Group

_LIMIT = 9_500_000
_MOST_BESIDE_FINDINGS = 6
_MOST_SPIKES = 10
_FEW_STUCK = 0.1  # a smaller share of the units is not worth a figure


def render(analysis: Analysis) -> str:
    """The whole report, in about `_LIMIT` bytes at most."""
    title = analysis.source.title
    before = [*_title(analysis), *_losses(analysis), *_findings(analysis)]
    after = [*_spikes(analysis), *_events(analysis)]
    room = _LIMIT - len(page.fill(title, before + after).encode())
    return page.fill(title, [*before, *_sites(analysis, room), *after])


def _title(analysis: Analysis) -> Iterator[str]:
    words, level = content.headline(analysis)
    yield f'<h1>{markup.text(analysis.source.title)}: <span class="{level}">{words}</span></h1>'
    command = shlex.join(map(str, analysis.source.snapshot.manifest.get("command") or ()))
    yield markup.small_print(" · ".join(filter(None, [content.overview(analysis), command[:400]])))


def _losses(analysis: Analysis) -> Iterator[str]:
    yield from (f"<p>{markup.text(line)}</p>" for line, _ in content.loss_lines(analysis))
    draws = losses.draw_loss, losses.draw_norm
    yield page.figures(draw(analysis, model) for model in analysis.losses for draw in draws)


def _findings(analysis: Analysis) -> Iterator[str]:
    """Each problem stands beside the figure that shows it."""
    shown: set[object] = set()
    yield '<ul class="findings">'
    for finding in analysis.diagnosis.findings:
        beside = ""
        has_room = finding.level != "note" and len(shown) < _MOST_BESIDE_FINDINGS
        if has_room and (figure := figure_of(analysis, finding)) is not None:
            key = finding.model, finding.site, figure.layout.title.text
            beside = "" if key in shown else page.figure(figure)
            shown.add(key)
        yield f'<li class="{finding.level}"><div>{markup.finding(finding)}</div>{beside}</li>'
    yield "</ul>"


def _sites(analysis: Analysis, room: int) -> Iterator[str]:
    """The table, and the figures of the worst sites, as many as fit in `room` bytes."""
    if not analysis.sites:
        return
    worst = content.worst_first(analysis)
    numbers = {site: number for number, site in enumerate(analysis.sites)}
    listed = sorted(worst[: markup.MAX_ROWS], key=lambda site: numbers[site])
    table = content.site_table(analysis, listed)
    room -= len(markup.table(table).encode()) + 2000
    drawn: dict[SiteAnalysis, str] = {}
    for done, site in enumerate(worst[: page.MAX_DRAWN], 1):
        html = page.folded(analysis.label(site), _draw_site(analysis, site), f"s{numbers[site]}")
        if (room := room - len(html.encode())) < 0:
            break
        drawn[site] = html
        analysis.source.progress("Drawing", done / min(len(worst), page.MAX_DRAWN))
    note = content.LEGEND
    if len(drawn) < len(worst):
        note += f" Of {len(worst):,} sites, the worst {len(listed)} are listed and {len(drawn)} "
        note += "drawn; run.plot draws any."
    links = [f"s{numbers[site]}" if site in drawn else None for site in listed]
    yield f"<h2>Sites</h2>{markup.table(table, links)}{markup.small_print(note)}"
    yield from (drawn[site] for site in listed if site in drawn)


def _draw_site(analysis: Analysis, site: SiteAnalysis) -> str:
    kinds = list(SITE_FIGURES)
    if analysis.diagnosis.world_size <= 1:
        kinds.remove("ranks")
    if max(chain(*map(site.health.values, lines.STUCK)), default=0) < _FEW_STUCK:
        kinds.remove("units")
    figures = {kind: SITE_FIGURES[kind].draw(analysis, site) for kind in kinds}
    html = page.figures(figures.values())
    more = [Group.PARAMS] if site.is_custom else [Group.GATES, Group.PARAMS]
    if missing := [each for each in more if figures[each] is None and not analysis.asked_for(each)]:
        html += markup.small_print(f"Add {','.join(missing)} to --signals for more figures.")
    return html


def _spikes(analysis: Analysis) -> Iterator[str]:
    spikes, naming = sorted(analysis.diagnosis.spikes, key=lambda s: -s.factor), analysis.naming
    rows = [
        _cells(
            naming.step(spike.attempt, spike.step),
            spike.rank,
            spike.site and naming.site(spike.model, spike.site),
            None if spike.sample is None else naming.sample(spike.model, spike.site, spike.sample),
            spike.t,
            None if spike.l2 is None else f"{spike.l2:.3g}",
            rounded(spike.factor),
        )
        for spike in spikes[:_MOST_SPIKES]
    ]
    if rows:
        header = ["at", "rank", "site", "sample", "timestep", "norm", "times the usual"]
        title = f"Spikes ({_some_of(len(rows), len(spikes))})"
        yield page.folded(title, markup.table(content.TextTable(header, rows)), "spikes")


def _events(analysis: Analysis) -> Iterator[str]:
    events = sorted(analysis.events.kept, key=lambda event: str(event.time))
    rows = [
        _cells(
            event.time and f"{event.time:%Y-%m-%d %H:%M:%S}",
            *(event.attempt, event.rank, event.step, event.kind),
            detail_text(event.detail),
        )
        for event in islice(events, markup.MAX_ROWS)
    ]
    if rows:
        header = ["time (UTC)", "attempt", "rank", "step", "kind", "detail"]
        html = page.figure(lines.draw_events(analysis)) + markup.table(
            content.TextTable(header, rows)
        )
        title = f"Events ({_some_of(len(rows), analysis.events.counts.total())})"
        yield page.folded(title, html, "events")


def _cells(*values: object) -> list[str]:
    return ["" if value is None else str(value) for value in values]


def _some_of(shown: int, total: int) -> str:
    return f"{shown} of {total:,}" if shown < total else f"{total}"
