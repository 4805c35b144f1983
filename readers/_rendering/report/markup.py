"""The pieces of HTML that sections share. Any text from a run must go through `text` or `cell`."""

from collections.abc import Iterable
from html import escape

import plotly.graph_objects as go

from sidecar.readers._diagnosis.wording import plain
from sidecar.terms.words import counted

MAX_ROWS = 200
"""The most rows that a table may have."""


def text(value: object, most: int = 200) -> str:
    """A value as escaped text of at most `most` characters."""
    return escape(plain(value, most))


def cell(value: object) -> str:
    """A value as the contents of a table's cell, which is empty for None."""
    return "" if value is None else text(value)


def heading(title: str, shown: int, total: int, noun: str) -> str:
    """A section's heading, which says so if only some of its items are shown."""
    if shown < total:
        return f'<h2>{title} <span class="quiet">{shown} of {counted(total, noun)}</span></h2>'
    return f"<h2>{title}</h2>"


def table(header: list[str], rows: Iterable[list[str]], wide: int) -> str:
    """A table of cells that are HTML already. Only those in column `wide` may wrap."""
    lines = ["<table><tr>" + "".join(f"<th>{title}</th>" for title in header) + "</tr>"]
    opening = ['<td class="wide">' if i == wide else "<td>" for i in range(len(header))]
    for row in rows:
        cells = (f"{tag}{cell}</td>" for tag, cell in zip(opening, row, strict=True))
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return "\n".join([*lines, "</table>"])


def figure(drawn: go.Figure) -> str:
    """A figure as JSON, which the page's script draws."""
    data = drawn.to_json().replace("<", "\\u003c")  # nothing in it may close the element
    return f'<div class="figure"><script type="application/json">{data}</script></div>'
