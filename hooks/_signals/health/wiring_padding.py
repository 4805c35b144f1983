"""Finds the padding in a site's inputs, and how much of it lies between the loss and the data."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..collector import SitePass
from .measures import measure

MOST_SAMPLES = 64
_MOST_FEATURES = 256
_TOLERANCE = 1e-4  # equal rows that went through a matrix product may differ by rounding


class Extent(NamedTuple):
    """Where each sample's data lies: from timestep `start` up to, but not including, `end`."""

    start: Tensor
    end: Tensor

    @classmethod
    def of_lengths(cls, lengths: Tensor) -> "Extent":
        """Of a packed batch."""
        return cls(torch.zeros_like(lengths), lengths)

    @classmethod
    def of_inputs(cls, x: Tensor) -> "Extent":
        """Of `[timesteps, samples, features]`, where padding is one row repeated at either end."""
        # A weighted sum stands for a wide row, such as a one-hot token, in little memory.
        if x.shape[-1] > _MOST_FEATURES:
            weights = torch.linspace(1, 2, x.shape[-1], device=x.device).to(x.dtype)
            x = torch.cat((x[..., :_MOST_FEATURES], (x @ weights)[..., None]), -1)
        leading = _padding_at_end(_is_like(x, x[0]).flip(0))
        return cls(leading, len(x) - _padding_at_end(_is_like(x, x[-1])))

    def timesteps_read(self, enters: Tensor, is_reverse: bool) -> Tensor:
        """The timesteps of data that each sample has read where its furthest gradient enters."""
        if is_reverse:
            return self.end - _first(enters)
        return _last(enters) + 1 - self.start

    def padding_crossed(self, enters: Tensor, is_reverse: bool) -> Tensor:
        """The timesteps that each sample's nearest gradient goes back before it meets data."""
        if is_reverse:
            return (self.start - _last(enters)).clamp(0)
        return (_first(enters) + 1 - self.end).clamp(0)


def measure_padding(at: SitePass, extent: Extent, enters: Tensor, is_reverse: bool) -> None:
    """Reports the median, least and most padding that the samples' gradients must cross."""
    live = enters.any(0)
    crossed = torch.where(live, extent.padding_crossed(enters, is_reverse), len(enters))
    samples = live.sum()
    last = (samples - 1).clamp(0)
    picked = crossed.sort().values.gather(0, torch.stack((last // 2, last * 0, last)))
    for name, value in zip(("padding", "padding_least", "padding_most"), picked, strict=True):
        measure(at, name, value, samples)


def _is_like(x: Tensor, row: Tensor) -> Tensor:
    """`[timesteps, samples]`, true where a sample's input is its `row`."""
    return (x - row).abs_().amax(-1) <= _TOLERANCE * row.abs().amax(-1)


def _padding_at_end(is_like_last: Tensor) -> Tensor:
    """The length of each sample's final run of one row, or 0 if that is not padding.

    It is not if it is a single row, or the whole sample, or a blank that the data has often too.
    """
    steps = len(is_like_last)
    data = _last(~is_like_last) + 1
    run = steps - data
    within_data = is_like_last.sum(0) - run
    return torch.where((run > 1) & (4 * within_data < data), run, 0)


def _last(mask: Tensor) -> Tensor:
    """Each sample's last true timestep, or -1."""
    counted = torch.arange(1, len(mask) + 1, device=mask.device)[:, None]
    return (counted * mask).amax(0) - 1


def _first(mask: Tensor) -> Tensor:
    """Each sample's first true timestep, or the number of timesteps."""
    return len(mask) - 1 - _last(mask.flip(0))
