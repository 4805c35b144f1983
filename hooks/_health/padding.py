"""Finds the padding in a site's inputs, and how much of it lies between the loss and the data."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.devices import send
from .._base.private import readable
from .check import HealthCollector

_MOST_FEATURES = 64
_NEARLY_ALL, _FAINT = 0.9, 0.01
_TOLERANCE = 1e-4  # equal rows that went through a matrix product may differ by rounding


class Padding(NamedTuple):
    """How many timesteps of padding each sample has, in the order in which the site ran."""

    before: Tensor
    after: Tensor

    @classmethod
    def of_inputs(cls, x: Tensor) -> "Padding":
        """Finds the padding in `[timesteps, samples, features]`: one row repeated at either end.

        A run of equal rows is not padding if it is one row long, fills the whole sample, is also
        common inside the data, or differs from sample to sample.
        """
        ends = x[:: len(x) - 1]
        if readable(x) and not (_is_like(x[1], x[0]) | _is_like(x[-2], x[-1])).any():
            return cls(*x.new_zeros((2, x.shape[1]), dtype=torch.int64))
        from_start, from_end = _is_like(x, ends[:, None])
        is_like = torch.stack((from_start, from_end.flip(0)))
        run = is_like.cumprod(1).sum(1)
        within_data = is_like.sum(1) - run
        has_run = (run > 1) & (run.add(within_data, alpha=4) < len(x))
        longest = (run * has_run).argmax(1)[:, None, None].expand(-1, 1, x.shape[-1])
        alike = has_run & _is_like(ends, ends.gather(1, longest))
        is_shared = alike.sum(1, keepdim=True) >= _NEARLY_ALL * has_run.sum(1, keepdim=True)
        return cls(*run * (alike & is_shared))

    def reversed(self) -> "Padding":
        """The same, for a site that ran from the last timestep."""
        return Padding(self.after, self.before)


def narrowed(x: Tensor) -> Tensor:
    """Reduces the last axis to a few features. Rows that were equal stay equal.

    A weighted sum stands for a row whose first features are zeros, as a one-hot token's are.
    """
    if x.is_complex():
        x = x.abs()
    first = x[..., :_MOST_FEATURES].float()
    if x.shape[-1] <= _MOST_FEATURES:
        return first
    if not x.is_floating_point():
        x = x.float()
    weights = torch.linspace(1, 2, x.shape[-1], device=x.device).to(x.dtype)
    whole = (x @ weights).float()[..., None].masked_fill_(first.any(-1, keepdim=True), 0)
    return torch.cat((first, whole), -1)


def _is_like(x: Tensor, row: Tensor) -> Tensor:
    """Whether each row of `x` is `row`, but for the zeros that dropout puts into either."""
    shared = x.logical_and(row)
    compared = shared >= shared.any(-1, keepdim=True)
    return (x - row).abs_().mul_(compared).amax(-1) <= row.abs().amax(-1).mul_(_TOLERANCE)


def measure_padding(site: HealthCollector, padding: Padding, sizes: Tensor) -> None:
    """Reports the median, least and most padding that the samples' gradients must cross.

    `sizes` are the magnitudes of the gradients that enter the site, in the order in which it ran.
    Very small ones are ignored, since a module below another gets some gradient at every timestep.
    """
    has_gradient, earliest = (sizes > _FAINT * sizes.amax(0)).max(0)
    crossed = (earliest + padding.after).sub(len(sizes) - 1.0).clamp_min_(0)
    in_order = crossed.where(has_gradient, len(sizes)).sort().values
    samples = has_gradient.sum(dtype=torch.float32)
    places = send([0.5, 0, 1], torch.float32, sizes.device) * (samples - 1).clamp_min_(0)
    names = "padding", "padding_least", "padding_most"
    for name, value in zip(names, in_order.gather(0, places.long()), strict=True):
        site.report(name, value, samples)
