"""Warns of a NaN at a site without state signals, which alone show the forward pass."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.measures.decay import Unfit
from sidecar.readers._diagnosis.measures.nonfinite import Nonfinite
from sidecar.readers._diagnosis.measures.sites import SiteTrace


def check(analysis: Analysis) -> Iterator[Finding]:
    origin = analysis.diagnosis.first_nonfinite
    if any(_lacks_state(trace) and _has_nan(trace, origin) for trace in analysis.traces):
        yield Finding(
            "warning",
            "The state was not recorded, so a NaN that began in the forward pass shows only where "
            "the gradient starts.",
            "missing_state",
            "Add state to --signals to find its origin.",
        )


def _lacks_state(trace: SiteTrace) -> bool:
    return all(step.state is None for step in trace.steps)


def _has_nan(trace: SiteTrace, origin: Nonfinite | None) -> bool:
    """Whether the first NaN is at this site or, if none was placed, its reach has one."""
    if origin is not None:
        return (origin.model, origin.site) == (trace.site.model, trace.site.site)
    return any(step.fit.unfit is Unfit.NONFINITE for step in trace.steps)
