"""How much of each signal the rules changed."""

from dataclasses import dataclass

from sidecar.readers._diagnosis.measures.sweep import Sweep


@dataclass(frozen=True)
class Clipped:
    """The share of a signal's recorded elements that rules changed."""

    model: str
    site: str
    signal: str
    share: float


def find_clipped(sweep: Sweep) -> list[Clipped]:
    """The signals of a model in which a rule changed at least one element."""
    return [
        Clipped(sweep.timeline.model, site, signal, float(clipped / count))
        for (site, signal), (clipped, count) in sweep.elements.items()
        if clipped
    ]
