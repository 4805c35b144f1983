"""What `sidecar inspect A B` shows."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from sidecar.readers._diagnosis.comparison import Compared
from sidecar.readers._diagnosis.wording import plain
from sidecar.readers._rendering.comparison import wording

_LEVELS = {"fault": "bold red", "warning": "bold yellow"}


def render(compared: Compared) -> RenderableType:
    """The runs, how their findings changed, their sites and their losses."""
    parts = [_runs(compared), "", _findings(compared)]
    parts += [Text(line, "dim") for line in wording.caveats(compared)]
    if compared.sites:
        parts += ["", _sites(compared)]
    if compared.losses:
        parts += ["", *map(Text, wording.loss_lines(compared))]
    return Group(*parts)


def _runs(compared: Compared) -> RenderableType:
    lines = []
    for index, analysis in enumerate(compared.analyses):
        name = f"{wording.letter(index)} {plain(analysis.source.title)}"
        lines.append(Text.assemble((name, "bold"), ": ", wording.state(analysis)))
    return Group(*lines)


def _findings(compared: Compared) -> RenderableType:
    findings = wording.shown_findings(compared)
    if not findings:
        return Text(wording.NO_FINDINGS)
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        style = _LEVELS[finding.level] if finding.by_run[-1] else "bold green"
        table.add_row(
            Text(wording.change_text(finding), style),
            Text(finding.code or finding.level, "bold"),
            Text(wording.finding_text(compared, finding)),
        )
    return table


def _sites(compared: Compared) -> RenderableType:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    site, run, verdict, *numbers = wording.SITE_HEADER
    table.add_column(site, overflow="fold")
    table.add_column(run, no_wrap=True)
    table.add_column(verdict, no_wrap=True)
    for title in numbers:
        table.add_column(title, justify="right", no_wrap=True)
    for row in wording.site_rows(compared):
        table.add_row(*map(Text, row))
    return table
