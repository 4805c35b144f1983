"""Notes a GradScaler's routine overflows."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.terms.words import counted


def check(analysis: Analysis) -> Iterator[Finding]:
    if overflows := analysis.diagnosis.overflows:
        steps = counted(overflows, "recorded step")
        yield Finding(
            "note", f"The GradScaler overflowed on {steps}, which is routine.", code="overflow"
        )
