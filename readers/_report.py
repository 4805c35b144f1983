"""The report: one HTML file that works offline. Every part has a limit, so the whole has one."""

import shlex
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from sidecar.readers import _figures
from sidecar.readers._analysis import Analysis, SiteTrace
from sidecar.readers._results import Site
from sidecar.readers._text import LEGEND, Naming, counted, decay_text, horizon_text, plain, rounded
from sidecar.readers._words import describe, overview
from sidecar.terms.errors import UsageError

_LIMIT = 9_500_000
_MARK = b'<meta name="generator" content="grad-sidecar report">'
_SITES_DRAWN = 12
_TABLE_ROWS = 200
_SPIKES = 10
_WORST_FIRST = ("exploding", "vanishing", "unknown", "stable")


def check_target(path: Path) -> None:
    """Refuses to replace anything but an earlier report."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give -o the name of a file, such as report.html")
    if path.exists():
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(200)
            if not start or _MARK in start:
                return
        raise UsageError(f"{path} exists and is not a report. Remove it, or choose another with -o")


def render(analysis: Analysis) -> str:
    template = Template(files("sidecar.readers").joinpath("report.html").read_text("utf-8"))
    fixed = {"title": _text(analysis.source.snapshot.path), "plotly": get_plotlyjs()}
    opening, closing = "\n".join(_opening(analysis)), "\n".join(_closing(analysis))
    # The table of sites is written last, as it links to the sections that found room.
    rest = template.substitute(fixed, body=opening + _sites(analysis, {}) + closing)
    sections = _sections(analysis, _LIMIT - len(rest.encode()))
    drawn = [sections[index] for index in sorted(sections)]
    body = [opening, _sites(analysis, sections), *drawn, closing]
    return template.substitute(fixed, body="\n".join(body))


def _opening(analysis: Analysis) -> Iterator[str]:
    snapshot = analysis.source.snapshot
    about = overview(analysis.diagnosis)
    if command := snapshot.manifest.get("command"):
        about += f" · {shlex.join(map(str, command))}"
    yield f"<h1>{_text(snapshot.path)}</h1>"
    yield f'<p class="quiet">{_text(about, 400)}</p>'
    yield '<ul class="findings">'
    for finding in analysis.diagnosis.findings:
        yield f'<li class="{finding.level}">{_text(finding.text, 2000)}</li>'
    yield "</ul>"


def _worst_first(analysis: Analysis) -> list[int]:
    origin = analysis.diagnosis.first_nonfinite

    def gravity(index: int) -> tuple[bool, int]:
        site = analysis.traces[index].site
        faulty = origin is not None and (origin.model, origin.site) == (site.model, site.site)
        return not faulty, _WORST_FIRST.index(site.verdict)

    return sorted(range(len(analysis.traces)), key=gravity)


def _sections(analysis: Analysis, room: int) -> dict[int, str]:
    sections = {}
    chosen = _worst_first(analysis)[:_SITES_DRAWN]
    for done, index in enumerate(chosen, 1):
        section = _section(analysis, analysis.traces[index], index)
        room -= len(section.encode())
        if room < 0:
            break
        sections[index] = section
        analysis.source.progress("Drawing", done / len(chosen))
    return sections


def _section(analysis: Analysis, found: SiteTrace, index: int) -> str:
    site = found.site
    kinds = [k for k in _figures.SITE_KINDS if k != "ranks" or analysis.diagnosis.world_size > 1]
    figures = {kind: _figures.site_figure(analysis, found, kind) for kind in kinds}
    label = Naming(analysis.diagnosis).site(site.model, site.site)
    parts = [
        f'<h2 id="site-{index}">{escape(label)} <span class="quiet">{site.verdict}</span></h2>',
        '<div class="figures">',
        *(_figure(figure) for figure in figures.values() if figure is not None),
        "</div>",
    ]
    if missing := [kind for kind in ("gates", "params") if figures[kind] is None]:
        parts.append(f'<p class="quiet">Add {",".join(missing)} to --signals for more figures.</p>')
    return "\n".join(parts)


def _sites(analysis: Analysis, sections: dict[int, str]) -> str:
    if not analysis.traces:
        return ""
    name = Naming(analysis.diagnosis)

    def row(index: int, site: Site) -> list[str]:
        label = escape(name.site(site.model, site.site))
        return [
            f'<a href="#site-{index}">{label}</a>' if index in sections else label,
            f'<span class="{site.verdict}">{site.verdict}</span>',
            decay_text(site),
            horizon_text(site),
            f"{site.truncation or '-'}",
            name.step(site.attempt, site.step),
        ]

    listed = sorted(_worst_first(analysis)[:_TABLE_ROWS])
    rows = [row(index, analysis.traces[index].site) for index in listed]
    note = LEGEND
    if len(sections) < len(analysis.traces):
        note += (
            f" Of {len(analysis.traces):,} sites, the worst {len(listed)} are listed and "
            f"{len(sections)} drawn; run.plot draws any."
        )
    table = _table(["Site", "Verdict", "Decay", "Horizon", "Truncate", "At"], rows, wide=0)
    return f'{table}\n<p class="quiet">{note}</p>'


def _closing(analysis: Analysis) -> Iterator[str]:
    name = Naming(analysis.diagnosis)
    if spikes := sorted(analysis.diagnosis.spikes, key=lambda spike: -spike.factor):
        yield _heading("Spikes", min(len(spikes), _SPIKES), len(spikes), "spike")
        yield _table(
            ["At", "Rank", "Site", "Sample", "Timestep", "Norm", "Times the usual"],
            (
                [
                    name.step(spike.attempt, spike.step),
                    *map(_cell, (spike.rank, name.site(spike.model, spike.site))),
                    *map(_cell, (spike.sample, spike.t, f"{spike.l2:.3g}", rounded(spike.factor))),
                ]
                for spike in spikes[:_SPIKES]
            ),
            wide=2,
        )
    if events := sorted(analysis.events.kept, key=lambda event: str(event.time))[:_TABLE_ROWS]:
        yield _heading("Events", len(events), analysis.events.counts.total(), "event")
        yield _figure(_figures.events(analysis))
        yield _table(
            ["Time (UTC)", "Attempt", "Rank", "Step", "Kind", "Detail"],
            (
                [
                    _cell(event.time and f"{event.time:%Y-%m-%d %H:%M:%S}"),
                    *map(_cell, (event.attempt, event.rank, event.step, event.kind)),
                    escape(describe(event.detail)),
                ]
                for event in events
            ),
            wide=5,
        )


def _heading(title: str, shown: int, total: int, noun: str) -> str:
    some = f' <span class="quiet">{shown} of {counted(total, noun)}</span>' if shown < total else ""
    return f"<h2>{title}{some}</h2>"


def _table(header: list[str], rows: Iterable[list[str]], wide: int) -> str:
    """Cells are HTML already. Only those in column `wide` may wrap."""
    lines = ["<table><tr>" + "".join(f"<th>{title}</th>" for title in header) + "</tr>"]
    opening = ['<td class="wide">' if i == wide else "<td>" for i in range(len(header))]
    for row in rows:
        cells = (f"{tag}{cell}</td>" for tag, cell in zip(opening, row, strict=True))
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return "\n".join([*lines, "</table>"])


def _figure(figure: go.Figure) -> str:
    data = figure.to_json().replace("<", "\\u003c")  # nothing in it may close the element
    return f'<div class="figure"><script type="application/json">{data}</script></div>'


def _cell(value: object) -> str:
    return "" if value is None else _text(value)


def _text(value: object, most: int = 200) -> str:
    return escape(plain(value, most))
