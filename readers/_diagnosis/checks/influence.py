"""The influence findings."""

from collections.abc import Iterable

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding


def check(analysis: Analysis) -> Iterable[Finding]:
    """Gives none yet."""
    return ()
