"""Notes that one step shows no trend."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding


def check(analysis: Analysis) -> Iterator[Finding]:
    if analysis.diagnosis.steps == 1:
        yield Finding(
            "note",
            "Only one step was recorded, so there is nothing on trends or spikes. "
            "Train for longer, or lower --every.",
            "single_step",
        )
