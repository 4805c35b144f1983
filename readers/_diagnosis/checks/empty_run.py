"""Says why a run has no stored step."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding


def check(analysis: Analysis) -> Iterator[Finding]:
    diagnosis = analysis.diagnosis
    if diagnosis.sites:
        return
    if diagnosis.drops:
        yield Finding("warning", "No step was stored: every chosen step was dropped.", "empty_run")
    elif diagnosis.state == "live":
        yield Finding(
            "note",
            "No step has been recorded yet. The first comes with a backward pass.",
            "empty_run",
        )
    else:
        yield Finding(
            "warning",
            "No step was recorded. Recording needs a backward pass through a recurrent module.",
            "empty_run",
            "Name any other module with --sites.",
        )
