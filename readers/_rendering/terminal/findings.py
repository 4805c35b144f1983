"""The findings: faults and warnings with their fixes, and apart from them the notes."""

import re
import textwrap
from collections.abc import Iterator

from rich.console import ConsoleOptions, RenderableType
from rich.text import Text

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.wording import CODE

_MARKS = {"fault": ("x", "bold red"), "warning": ("!", "bold yellow")}
_INDENT = "  "
_GLUE = "\0"  # stands for a space at which no line may break


def render_problems(analysis: Analysis, options: ConsoleOptions) -> Iterator[RenderableType]:
    for finding in analysis.diagnosis.findings:
        if finding.level != "note":
            mark, style = _MARKS[finding.level]
            words = _paragraph(f"{mark} {finding.text}", options, first_indent="")
            words.stylize(style, 0, len(mark))
            if finding.fix:
                fix = _paragraph(f"Fix: {finding.fix}", options, _INDENT)
                fix.stylize("bold green", 0, len(f"{_INDENT}Fix:"))
                words = Text("\n").join([words, fix])
            yield words


def render_notes(analysis: Analysis, options: ConsoleOptions) -> Iterator[RenderableType]:
    notes = [
        _paragraph(f"- {finding.text} {finding.fix or ''}", options, first_indent="")
        for finding in analysis.diagnosis.findings
        if finding.level == "note"
    ]
    if notes:
        yield Text("\n").join(notes)


def _paragraph(words: str, options: ConsoleOptions, first_indent: str) -> Text:
    """Wrapped words. A piece of code stays on one line if it fits, so that it can be copied."""
    width = max(options.max_width, 20)

    def glued(code: re.Match[str]) -> str:
        fits = len(f"{_INDENT}{code[0]}.") <= width
        return code[0].replace(" ", _GLUE) if fits else code[0]

    lines = textwrap.fill(
        CODE.sub(glued, words),
        width,
        initial_indent=first_indent,
        subsequent_indent=_INDENT,
        break_on_hyphens=False,
    )
    text = Text(lines.replace(_GLUE, " "))
    text.highlight_regex(CODE.pattern, "cyan")
    return text
