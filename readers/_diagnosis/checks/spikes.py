"""Places the steepest spike, and counts the others."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.wording import (
    rounded,
)


def check(analysis: Analysis) -> Iterator[Finding]:
    spikes, naming = analysis.diagnosis.spikes, analysis.naming
    if not spikes:
        return
    spike = max(spikes, key=lambda spike: spike.factor)
    subject = "A spike" if len(spikes) == 1 else f"The steepest of {len(spikes):,} spikes"
    place = [f"rank {spike.rank}", naming.site(spike.model, spike.site)]
    if spike.sample is not None:
        place.append(f"sample {spike.sample}")
    place.append(f"timestep {spike.t}")
    yield Finding(
        "warning",
        f"{subject} is at {naming.step(spike.attempt, spike.step)}: {', '.join(place)}, "
        f"with {rounded(spike.factor)} times the usual gradient.",
    )
