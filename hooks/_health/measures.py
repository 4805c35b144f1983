"""What the collectors of a health check report, and the sink that takes it."""

import torch
from torch import Tensor

from .._base.devices import with_float64
from .._base.options import Scale
from .._recording.payload import Measure
from .._signals.blocks import SignalBlock
from .._signals.collector import SitePass
from .._sites.site import Site


class HealthSink:
    """Takes the measures of one check."""

    statistics = False
    entering = False

    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self.measures: list[Measure] = []

    def add(self, block: SignalBlock) -> None:
        """Takes a block of a signal that the check asked for."""

    def miss(self, site: Site, signal: str, reason: str) -> None:
        """Takes the reason why a signal cannot be had."""


def measure(
    at: SitePass, name: str, value: Tensor, samples: Tensor | int, first_lag: int | None = None
) -> None:
    """Reports a measure of the site: one value, or one for each lag from `first_lag` on."""
    assert isinstance(at.sink, HealthSink)
    values = with_float64(value).reshape(-1).to(torch.float64)
    if isinstance(samples, Tensor):
        counts = samples.to(values).expand_as(values)
    else:
        counts = torch.full_like(values, samples)
    at.sink.measures.append(
        Measure(at.site.name, name, torch.stack((counts, values), 1), first_lag)
    )
