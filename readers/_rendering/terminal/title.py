"""The first line: the run's path, state and size."""

from collections.abc import Iterator

from rich.console import ConsoleOptions, RenderableType
from rich.text import Text

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.wording import overview, plain


def render(analysis: Analysis, options: ConsoleOptions) -> Iterator[RenderableType]:
    path = plain(analysis.source.snapshot.path)
    yield Text.assemble((path, "bold"), ": ", overview(analysis.diagnosis))
