"""Finds the padding in a site's inputs, and how much of it lies between the loss and the data."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._signals.collector import SitePass
from .measures import measure

MOST_SAMPLES = 64
_MOST_FEATURES = 64
_NEARLY_ALL, _FAINT = 0.9, 0.01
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
        return cls(_padding_at(x, 0), len(x) - _padding_at(x, -1))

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


def narrowed(x: Tensor) -> Tensor:
    """`[..., samples, features]` with few samples and features, and the same rows alike.

    A weighted sum stands for a row whose first features are zeros, as a one-hot token's are.
    """
    x = x[..., :MOST_SAMPLES, :]
    if x.is_complex():
        x = x.abs()
    first = x[..., :_MOST_FEATURES].to(torch.float32)
    if x.shape[-1] <= _MOST_FEATURES:
        return first
    if not x.is_floating_point():
        x = x.to(torch.float32)
    weights = torch.linspace(1, 2, x.shape[-1], device=x.device).to(x.dtype)
    whole = (x @ weights)[..., None] * (first == 0).all(-1, keepdim=True)
    return torch.cat((first, whole.to(torch.float32)), -1)


def measure_padding(at: SitePass, extent: Extent, sizes: Tensor, is_reverse: bool) -> None:
    """Reports the median, least and most padding that the samples' gradients must cross.

    `sizes` are those of the entering gradients. Faint ones do not count: a module below another
    gets some at every timestep.
    """
    enters = sizes > _FAINT * sizes.amax(0)
    live = enters.any(0)
    crossed = torch.where(live, extent.padding_crossed(enters, is_reverse), len(enters))
    samples = live.sum()
    last = (samples - 1).clamp(0)
    picked = crossed.sort().values.gather(0, torch.stack((last // 2, last * 0, last)))
    for name, value in zip(("padding", "padding_least", "padding_most"), picked, strict=True):
        measure(at, name, value, samples)


def _is_like(x: Tensor, row: Tensor) -> Tensor:
    """Whether each row of `x` is `row`, but for the zeros that dropout puts into either."""
    shared = (x != 0) & (row != 0)
    compared = shared | ~shared.any(-1, keepdim=True)
    return ((x - row).abs_() * compared).amax(-1) <= _TOLERANCE * row.abs().amax(-1)


def _padding_at(x: Tensor, end: int) -> Tensor:
    """The length of each sample's run of one row at timestep `end`, which is 0 or -1.

    It is 0 where that is not padding: a single row, the whole sample, a blank that the data has
    often too, or a value that each sample holds for itself.
    """
    rows = x[end]
    is_like = _is_like(x, rows)
    if end == 0:
        is_like = is_like.flip(0)
    data = _last(~is_like) + 1
    run = len(x) - data
    within_data = is_like.sum(0) - run
    has_run = (run > 1) & (4 * within_data < data)
    run = run * has_run
    alike = has_run & _is_like(rows, rows.index_select(0, run.argmax()[None]))
    return run * alike * (alike.sum() >= _NEARLY_ALL * has_run.sum())


def _last(mask: Tensor) -> Tensor:
    """Each sample's last true timestep, or -1."""
    counted = torch.arange(1, len(mask) + 1, device=mask.device)[:, None]
    return (counted * mask).amax(0) - 1


def _first(mask: Tensor) -> Tensor:
    """Each sample's first true timestep, or the number of timesteps."""
    return len(mask) - 1 - _last(mask.flip(0))
