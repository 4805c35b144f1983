"""What `sidecar inspect` shows. Text from a run goes into a `Text`, which rich does not parse."""

import io
import textwrap
from collections.abc import Iterator

import numpy as np
from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from sidecar.readers._data.series import Floats
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.comparison import Compared
from sidecar.readers._diagnosis.wording import plain
from sidecar.readers._rendering import content

_STYLES = {"healthy": "bold green", "fault": "bold red", "warning": "bold yellow", "note": "bold"}
_MARKS = {"fault": "x", "warning": "!", "note": "-"}
_CELL_STYLES = {"exploding": "red", "vanishing": "yellow", "unknown": "dim"}
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_BAR_COUNT = 12
_DECADES = 4
_WIDTH_WITHOUT_SITE = 78  # of the table with its bars


class Summary:
    """What `sidecar inspect` shows. `print` gives it as plain text, and rich in colour."""

    def __init__(self, shown: Analysis | Compared) -> None:
        self._shown = shown

    def __rich_console__(
        self, console: Console, options: ConsoleOptions
    ) -> Iterator[RenderableType]:
        shown, screen = self._shown, _Screen(options)
        blocks = screen.run(shown) if isinstance(shown, Analysis) else screen.comparison(shown)
        for index, block in enumerate(filter(None, blocks)):
            yield Group("", *block) if index else Group(*block)

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, color_system=None, force_jupyter=False).print(self, soft_wrap=True)
        return text.getvalue().rstrip()


class _Screen:
    """Lays out blocks of lines. It wraps all but code, which `soft_wrap` then leaves whole."""

    def __init__(self, options: ConsoleOptions) -> None:
        self._width = max(options.max_width, 20)
        self._bars = _ASCII_BARS if options.ascii_only else _BARS

    def run(self, analysis: Analysis) -> Iterator[list[RenderableType]]:
        """The headline and the loss, the problems, the table of sites, and the notes."""
        losses = [
            self._wrapped(f"{line}  {self._sparkline(curve.smoothed)}".rstrip())
            for line, curve in content.loss_lines(analysis)
        ]
        yield [_headline(analysis), *losses]
        notes: list[RenderableType] = []
        for finding in analysis.diagnosis.findings:
            if finding.level == "note":
                notes += self._paragraphs(f"{finding.text} {finding.fix or ''}", "-", "")
            else:
                lines = self._paragraphs(
                    finding.text, _MARKS[finding.level], _STYLES[finding.level]
                )
                yield [*lines, *(self._paragraphs(f"Fix: {finding.fix}") if finding.fix else ())]
        if analysis.sites:
            yield [self._sites(analysis), self._wrapped(content.LEGEND, style="dim")]
        yield notes

    def comparison(self, compared: Compared) -> Iterator[list[RenderableType]]:
        """The runs, their losses and settings, how their findings changed, and their sites."""
        runs = enumerate(compared.analyses)
        yield [_headline(analysis, f"{content.letter(index)} ") for index, analysis in runs]
        yield [self._wrapped(line) for line in content.compared_losses(compared)]
        if compared.settings:
            yield [_table(content.settings_table(compared), numbers_from=None)]
        for finding in content.problems(compared):
            label = f"{content.change_text(finding)} {finding.code or finding.level}"
            style = _STYLES[finding.level if finding.by_run[-1] else "healthy"]
            yield [*self._paragraphs(content.finding_text(compared, finding), label, style)]
        if not content.problems(compared):
            yield [Text(content.NO_FINDINGS)]
        yield [self._wrapped(line, style="dim") for line in content.caveats(compared)]
        if compared.sites:
            yield [_table(content.compared_site_table(compared), numbers_from=3)]

    def _wrapped(self, words: str, first: str = "", later: str = "", style: str = "") -> Text:
        lines = textwrap.fill(
            words,
            self._width,
            initial_indent=first,
            subsequent_indent=later,
            break_on_hyphens=False,
            break_long_words=False,
        )
        return Text(lines, style)

    def _paragraphs(self, words: str, label: str = " ", style: str = "") -> Iterator[Text]:
        """Indented words after a label, with any code to paste on a line of its own."""
        for index, (part, is_code) in enumerate(content.paragraphs(words)):
            if is_code:
                yield Text(f"    {part}", "cyan")
                continue
            text = self._wrapped(part, "  " if index else f"{label} ", "  ")
            text.stylize(style, 0, 0 if index else len(label))
            text.highlight_regex(content.INLINE_CODE, "cyan")
            text.highlight_regex(r"\bFix:", "bold green")
            yield text

    def _sites(self, analysis: Analysis) -> Table:
        header, rows = content.site_table(analysis, analysis.sites)
        if self._width >= _WIDTH_WITHOUT_SITE + min(max(len(row[0]) for row in rows), 30):
            header.append("reach (log)")
            for row, site in zip(rows, analysis.sites, strict=True):
                shares = np.nan_to_num(site.latest.back.values).clip(10.0**-_DECADES)
                top = float(np.log10(shares.max(initial=1)))
                row.append(self._sparkline(np.log10(shares), (min(0, top - _DECADES), top)))
        return _table(content.TextTable(header, rows), numbers_from=2)

    def _sparkline(self, values: Floats, limits: tuple[float, float] | None = None) -> str:
        """Values as a row of bars. By default the bars start at 0, so that noise looks flat."""
        values = values[np.isfinite(values)]
        if len(values) < 2:
            return ""
        picked = values[np.linspace(0, len(values) - 1, _BAR_COUNT).round().astype(int)]
        limits = limits or (min(picked.min(), 0), max(picked.max(), 0))
        heights = np.interp(picked, limits, (0, len(self._bars) - 1))
        return "".join(self._bars[height] for height in heights.round().astype(int))


def _headline(analysis: Analysis, prefix: str = "") -> Text:
    words, level = content.headline(analysis)
    title = prefix + plain(analysis.source.title)
    about = f" ({content.overview(analysis)})"
    return Text.assemble((title, "bold"), ": ", (words, _STYLES[level]), about)


def _table(shown: content.TextTable, numbers_from: int | None) -> Table:
    """`numbers_from` is the first column of numbers. With None, any column may wrap."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(shown.header):
        if numbers_from is None or not index:
            table.add_column(title, overflow="fold")
        else:
            table.add_column(
                title, justify="right" if index >= numbers_from else "left", no_wrap=True
            )
    for name, *cells in shown.rows:
        table.add_row(Text(name), *(Text(cell, _CELL_STYLES.get(cell, "")) for cell in cells))
    return table
