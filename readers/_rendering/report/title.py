"""The run's path, health, state and command."""

import shlex
from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.wording import (
    HEALTHY,
    gravest,
    judgement,
    overview,
)
from sidecar.readers._rendering.report import markup


def render(analysis: Analysis) -> Iterator[str]:
    snapshot = analysis.source.snapshot
    about = overview(analysis.diagnosis)
    if command := snapshot.manifest.get("command"):
        about += f" · {shlex.join(map(str, command))}"
    verdict = judgement(analysis.diagnosis, analysis.is_checked)
    level = gravest(analysis.diagnosis) if verdict != HEALTHY else "healthy"
    yield f'<h1>{markup.text(analysis.source.title)}: <span class="{level}">{verdict}</span></h1>'
    yield f'<p class="quiet">{markup.text(about, 400)}</p>'
