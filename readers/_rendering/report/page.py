"""The page around a report's sections, and writing it to a file."""

from collections.abc import Callable, Iterable
from importlib.resources import files
from pathlib import Path
from string import Template

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from sidecar.readers._data.staging import staged
from sidecar.readers._rendering import markup
from sidecar.terms.errors import UsageError

MAX_DRAWN = 12
"""The most sites that a page draws."""
_MARK = b'<meta name="generator" content="grad-sidecar report">'


def write(target: Path, render: Callable[[], str]) -> Path:
    """Writes the page that `render` makes. It replaces an earlier report, and no other file."""
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Give -o the name of a file, such as report.html")
    if target.exists() and not (target.is_file() and _is_report(target)):
        raise UsageError(
            f"{target} exists and is not a report. Remove it, or choose another with -o"
        )
    with staged(target) as draft:
        draft.write_text(render(), encoding="utf-8")
    return target


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(200)
    return not start or _MARK in start


def fill(title: str, body: Iterable[str]) -> str:
    """A page around lines of HTML, with the styles and the script that draws its figures."""
    template = files("sidecar.readers._rendering.report").joinpath("report.html").read_text("utf-8")
    parts = {"title": markup.text(title), "plotly": get_plotlyjs(), "body": "\n".join(body)}
    return Template(template).substitute(parts)


def figure(drawn: go.Figure) -> str:
    """A figure as JSON, which the page's script draws."""
    data = drawn.to_json().replace("<", "\\u003c")  # nothing in it may close the element
    return f'<div class="figure"><script type="application/json">{data}</script></div>'


def figures(drawn: Iterable[go.Figure | None]) -> str:
    """Figures side by side, as far as the window allows."""
    return f'<div class="figures">{"".join(figure(f) for f in drawn if f is not None)}</div>'


def folded(title: str, html: str, anchor: str, is_open: bool = False) -> str:
    """A section that opens at a click. Its figures are drawn only then."""
    start = f'<details id="{anchor}"{" open" * is_open}>'
    return f"{start}<summary>{markup.text(title)}</summary>{html}</details>"
