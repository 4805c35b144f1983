"""The table of sites, with a sparkline of each one's decay."""

from collections.abc import Iterator

import numpy as np
from rich import box
from rich.console import ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.curves import Curve
from sidecar.readers._diagnosis.wording import LEGEND, decay_text, horizon_text

_VERDICTS = {"exploding": "red", "vanishing": "", "stable": "", "unknown": "dim"}
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_DECADES = 4
_BAR_COUNT = 12
_WIDTH_WITHOUT_SITE = 78  # of the table with its bars


def render(analysis: Analysis, options: ConsoleOptions) -> Iterator[RenderableType]:
    if analysis.sites:
        yield Group(_table(analysis, options), Text(LEGEND, "dim"))


def _table(analysis: Analysis, options: ConsoleOptions) -> Table:
    naming = analysis.naming
    bars = _ASCII_BARS if options.ascii_only else _BARS
    labels = [naming.site(trace.model, trace.name) for trace in analysis.sites]
    with_bars = options.max_width >= _WIDTH_WITHOUT_SITE + min(max(map(len, labels)), 30)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("site", overflow="fold")
    table.add_column("verdict", no_wrap=True)
    step_title = "attempt:step" if naming.shows_attempt else "step"
    for title in ("decay", "horizon", "timesteps", "samples", "sequences", step_title):
        table.add_column(title, justify="right", no_wrap=True)
    if with_bars:
        table.add_column("reach (log)", no_wrap=True)
    for trace in analysis.sites:
        site = trace.result
        cells: list[RenderableType] = [
            Text(naming.site(site.model, site.site)),
            Text(site.verdict, _VERDICTS[site.verdict]),
            decay_text(site),
            horizon_text(site),
            *(f"{count:,}" for count in (site.timesteps, site.samples, site.sequences)),
            f"{site.attempt}:{site.step}" if naming.shows_attempt else f"{site.step}",
        ]
        if with_bars:
            cells.append(Text(_sparkline(trace.latest.back, bars), "cyan"))
        table.add_row(*cells)
    return table


def _sparkline(curve: Curve, bars: str) -> str:
    """A curve as a row of bars, whose heights span `_DECADES` powers of ten or more."""
    if not len(curve.values):
        return ""
    picked = np.linspace(0, len(curve.values) - 1, _BAR_COUNT).round().astype(int)
    logs = np.log10(np.clip(np.nan_to_num(curve.values[picked]), 10.0**-_DECADES, None))
    low = max(-_DECADES, min(0, logs.max() - _DECADES))
    heights = (logs - low) / (max(logs.max(), 0) - low) * (len(bars) - 1)
    return "".join(bars[height] for height in heights.clip(0).round().astype(int))
