"""Puts the terminal's sections together.

A section is a function of a module here, as `render(analysis, options)`, which yields rich
renderables, or none if it has nothing to show. A blank line goes between any two. Text from the run
must be put in a `Text`, which rich does not parse. To add one, write it and list it in `SECTIONS`.
"""

import io
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console, ConsoleOptions, RenderableType

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._rendering.terminal import findings, sites, title

Section = Callable[[Analysis, ConsoleOptions], Iterable[RenderableType]]

SECTIONS: tuple[Section, ...] = (
    title.render,
    findings.render_problems,
    sites.render,
    findings.render_notes,
)


class Summary:
    """What `sidecar inspect` shows. `print` gives it as plain text, and rich in colour."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis

    def __rich_console__(
        self, console: Console, options: ConsoleOptions
    ) -> Iterator[RenderableType]:
        parts = [part for section in SECTIONS for part in section(self._analysis, options)]
        for index, part in enumerate(parts):
            if index:
                yield ""
            yield part

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, color_system=None, force_jupyter=False).print(self)
        return text.getvalue().rstrip()
