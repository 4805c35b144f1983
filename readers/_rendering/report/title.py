"""The run's path, state and command."""

import shlex
from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.wording import (
    overview,
)
from sidecar.readers._rendering.report import markup


def render(analysis: Analysis) -> Iterator[str]:
    snapshot = analysis.source.snapshot
    about = overview(analysis.diagnosis)
    if command := snapshot.manifest.get("command"):
        about += f" · {shlex.join(map(str, command))}"
    yield f"<h1>{markup.text(snapshot.path)}</h1>"
    yield f'<p class="quiet">{markup.text(about, 400)}</p>'
