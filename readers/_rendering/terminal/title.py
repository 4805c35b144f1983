"""The first line: the run's path, whether it is healthy, and its state and size."""

from collections.abc import Iterator

from rich.console import ConsoleOptions, RenderableType
from rich.text import Text

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.wording import HEALTHY, gravest, judgement, overview, plain

_STYLES = {"fault": "bold red", "warning": "bold yellow", "note": "bold"}


def render(analysis: Analysis, options: ConsoleOptions) -> Iterator[RenderableType]:
    path = plain(analysis.source.title)
    diagnosis = analysis.diagnosis
    verdict = judgement(diagnosis, analysis.is_checked)
    style = "bold green" if verdict == HEALTHY else _STYLES[gravest(diagnosis)]
    yield Text.assemble((path, "bold"), ": ", (verdict, style), f" ({overview(diagnosis)})")
