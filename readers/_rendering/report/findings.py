"""The findings, coloured by level."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._rendering.report import markup


def render(analysis: Analysis) -> Iterator[str]:
    yield '<ul class="findings">'
    for finding in analysis.diagnosis.findings:
        yield f'<li class="{finding.level}">{markup.text(finding.text, 2000)}</li>'
    yield "</ul>"
