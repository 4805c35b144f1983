"""Puts the report's sections into one page.

A section is a module here with one function, `render(analysis)`, which yields lines of HTML, or
none if it has nothing to show. It must bound its own size. To add one, write the module and list
it in `BEFORE_SITES` or `AFTER_SITES`. The sites' figures get the room that the others leave.
"""

from collections.abc import Callable, Iterable
from importlib.resources import files
from pathlib import Path
from string import Template

from plotly.offline import get_plotlyjs

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._rendering.report import events, findings, losses, markup, sites, spikes, title
from sidecar.terms.errors import UsageError

Section = Callable[[Analysis], Iterable[str]]

BEFORE_SITES: tuple[Section, ...] = (
    title.render,
    findings.render,
    losses.render,
)
AFTER_SITES: tuple[Section, ...] = (
    spikes.render,
    events.render,
)

_LIMIT = 9_500_000
_MARK = b'<meta name="generator" content="grad-sidecar report">'


def render(analysis: Analysis) -> str:
    """The whole report, in about `_LIMIT` bytes at most."""
    path = analysis.source.title
    before, after = _join(BEFORE_SITES, analysis), _join(AFTER_SITES, analysis)
    room = _LIMIT - len(fill_page(path, before + after).encode())
    middle = "\n".join(sites.render(analysis, room))
    return fill_page(path, "\n".join([before, middle, after]))


def fill_page(title: str, body: str) -> str:
    """A page around the HTML of `body`, with the styles and the script that draws its figures."""
    template = files("sidecar.readers._rendering.report").joinpath("report.html").read_text("utf-8")
    return Template(template).substitute(title=markup.text(title), plotly=get_plotlyjs(), body=body)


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


def _join(sections: Iterable[Section], analysis: Analysis) -> str:
    return "\n".join(line for section in sections for line in section(analysis))
