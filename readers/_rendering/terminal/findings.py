"""The findings, each marked with its level, and followed by its fix."""

from collections.abc import Iterator

from rich.console import ConsoleOptions, RenderableType
from rich.table import Table
from rich.text import Text

from sidecar.readers._diagnosis.analysis import Analysis

_MARKS = {"fault": ("x", "bold red"), "warning": ("!", "bold yellow"), "note": ("-", "dim")}


def render(analysis: Analysis, options: ConsoleOptions) -> Iterator[RenderableType]:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in analysis.diagnosis.findings:
        table.add_row(Text(*_MARKS[finding.level]), Text(finding.text))
        if finding.fix:
            table.add_row("", Text.assemble(("Fix: ", "bold green"), finding.fix))
    if table.rows:
        yield table
