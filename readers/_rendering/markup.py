"""The HTML that the report and the notebook share. Any text from a run goes through `text`."""

from collections.abc import Sequence
from html import escape

from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._diagnosis.wording import plain
from sidecar.readers._rendering import content

MAX_ROWS = 200
"""The most rows that a table may have."""


def text(value: object, most: int = 200) -> str:
    """A value as escaped text of at most `most` characters."""
    return escape(plain(value, most))


def prose(words: str) -> str:
    """A finding's words as paragraphs, with any code to paste in a block of its own."""
    parts = []
    for part, is_code in content.paragraphs(words):
        shown = text(part, 4000)
        marked = content.INLINE_CODE.sub(r"<code>\1</code>", shown)
        parts.append(f"<pre>{shown}</pre>" if is_code else f"<p>{marked}</p>")
    return "".join(parts)


def finding(found: Finding) -> str:
    """A finding with its fix. A problem is headed by its level and its code."""
    if found.level == "note":
        return prose(f"{found.text} {found.fix or ''}")
    fix = prose(found.fix).replace("<p>", "<p><b>Fix:</b> ", 1) if found.fix else ""
    label = f"{found.level} · {text(found.code or '')}"
    return f'<p class="code"><b>{label}</b></p>{prose(found.text)}{fix}'


def small_print(words: str) -> str:
    """A paragraph in small print."""
    return f'<p style="opacity:.75;font-size:90%">{text(words, 2000)}</p>'


def table(shown: content.TextTable, links: Sequence[str | None] = ()) -> str:
    """The first `MAX_ROWS` rows. `links` are the ids that their first cells lead to."""
    lines = ["<tr>" + "".join(f"<th>{text(title)}</th>" for title in shown.header) + "</tr>"]
    for index, row in enumerate(shown.rows[:MAX_ROWS]):
        cells = [text(cell, 400) for cell in row]
        if index < len(links) and links[index]:
            cells[0] = f'<a href="#{links[index]}">{cells[0]}</a>'
        lines.append("<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>")
    return f"<table>{''.join(lines)}</table>"
