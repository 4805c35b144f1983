"""A table of the steepest spikes."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.spikes import Spike
from sidecar.readers._diagnosis.wording import (
    Naming,
    rounded,
)
from sidecar.readers._rendering.report import markup

_SHOWN = 10
_HEADER = ["At", "Rank", "Site", "Sample", "Timestep", "Norm", "Times the usual"]


def render(analysis: Analysis) -> Iterator[str]:
    spikes = sorted(analysis.diagnosis.spikes, key=lambda spike: -spike.factor)
    if not spikes:
        return
    rows = [_row(spike, analysis.naming) for spike in spikes[:_SHOWN]]
    yield markup.heading("Spikes", len(rows), len(spikes), "spike")
    yield markup.table(_HEADER, rows, wide=_HEADER.index("Site"))


def _row(spike: Spike, naming: Naming) -> list[str]:
    values = (
        naming.step(spike.attempt, spike.step),
        spike.rank,
        None if spike.site is None else naming.site(spike.model, spike.site),
        _sample(spike, naming),
        spike.t,
        None if spike.l2 is None else f"{spike.l2:.3g}",
        rounded(spike.factor),
    )
    return [markup.cell(value) for value in values]


def _sample(spike: Spike, naming: Naming) -> str | None:
    if spike.sample is None:
        return None
    return naming.sample(spike.model, spike.site or "", spike.sample).removeprefix("sample ")
