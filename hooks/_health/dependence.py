"""The dependence test: does the error at the origin depend on the inputs some timesteps back?"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sidecar.terms.health import FEWEST_SAMPLES, Measured

from .._base.devices import send
from .._signals.collector import SitePass
from .._signals.masks import nonzero, resized
from .measures import measure
from .similarity import Samples, centred, gram, to_unit_size
from .trajectory import (
    MOST_LAGS,
    Trajectory,
    counted_from,
    first_true,
    fixed_random,
    padded_cat,
    taken,
)

_TAIL_STARTS = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
_TAIL_FEATURES = 16
_FLATTENINGS = 8  # evens out the components that have over 2 ** -8 of the variance


class Lagged(NamedTuple):
    """A trajectory with its samples lined up at their origins. All are `[lags, samples, ...]`."""

    inputs: Tensor
    present: Tensor
    grads: Tensor
    """Only as far as the window goes."""
    inside: Tensor
    """The sample is present, and the lag is inside the window."""
    state: Tensor
    """At lag 0 only."""
    first_input: Tensor
    """One row: each sample's earliest input inside the window."""

    @classmethod
    def of(cls, window: Trajectory, before: tuple[Tensor, Tensor] | None) -> "Lagged":
        """`before` has the inputs from before the window, and where they are present."""
        origin = first_true(nonzero(window.grads, 2) & window.present)
        index, inside = counted_from(origin, window.present, min(len(window.grads), MOST_LAGS))
        length = (window.present.cumsum(0) < window.present.sum(0)).sum(0)
        first, _ = counted_from(length, window.present, 1)
        rest = taken(window.grads, index), inside, taken(window.states, index[:1])
        inputs, present = window.inputs, inside
        if before is not None:
            inputs = padded_cat([inputs, before[0]], 0)
            known = torch.cat((window.present, before[1]))
            index, present = counted_from(origin, known, min(len(known), MOST_LAGS))
            present = present & inside[0]
        return cls(taken(inputs, index), present, *rest, taken(window.inputs, first))

    @classmethod
    def pooled(cls, parts: list["Lagged"], most_samples: int) -> "Lagged":
        """The samples of several, as one batch."""
        fields = zip(*parts, strict=True)
        return cls._make(padded_cat(list(field), 1)[:, :most_samples] for field in fields)


def measure_dependence(at: SitePass, lagged: Lagged) -> None:
    """Reports the three kinds of `dependence`, and what arrives at each lag by any way."""
    present = lagged.present.to(torch.float32)
    has_origin = present[:1]
    error = gram(centred(to_unit_size(lagged.grads[0]), present[0]))
    state = gram(centred(to_unit_size(lagged.state[0]), present[0]))
    inputs, first_input = _standardised(lagged, present)
    starts = [start for start in _TAIL_STARTS if start < len(inputs) - 1]
    tails, tails_present = _tails(inputs, present, starts)

    mask = torch.cat((present, has_origin, tails_present))
    by_lag = gram(centred(torch.cat((inputs, first_input)), mask[: len(inputs) + 1]))
    samples = Samples(mask)
    tested = samples.pattern(torch.cat((by_lag, tails)))
    of_error, of_state = samples.pattern(error), samples.pattern(state)
    # What the state still holds of an input has not been lost, whatever the gradient does.
    held = samples.correlation(tested, of_state) * samples.correlation(of_error, of_state)
    values = samples.correlation(tested, of_error) - held
    counts = samples.count * (samples.count >= FEWEST_SAMPLES)

    lags = len(inputs)
    measure(at, Measured.DEPENDENCE, values[:lags], counts[:lags], 0)
    measure(at, Measured.FIRST, values[lags], counts[lags])
    if starts:
        rows = send(starts, torch.int64, values.device)
        spread = [
            each.new_zeros(starts[-1] + 1).index_copy_(0, rows, each[lags + 1 :])
            for each in (values, counts)
        ]
        measure(at, Measured.TAIL, spread[0], spread[1], 0)
    _measure_arriving(at, lagged, error)


def _standardised(lagged: Lagged, present: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs and the first input, with each feature at mean 0 and variance 1."""
    weights, count = present[..., None], present.sum().clamp_min(1)
    inputs = lagged.inputs.nan_to_num(0.0, 0.0, 0.0)
    mean = (inputs * weights).sum((0, 1)) / count
    inputs = inputs.sub_(mean).mul_(weights)
    spread = (inputs.square().sum((0, 1)) / count).sqrt() + 1e-5 * mean.abs() + 1e-20
    first = resized(lagged.first_input, 2, len(mean)).nan_to_num(0.0, 0.0, 0.0)
    return inputs.div_(spread), (first - mean) / spread


def _tails(inputs: Tensor, present: Tensor, starts: list[int]) -> tuple[Tensor, Tensor]:
    """Gram matrices of all inputs from some lags on, for a lag that differs between samples.

    Random ReLU features are summed over those lags. Their components are then evened out, so that
    a rare event counts as much as the noise that fills the other timesteps.
    """
    device, width = inputs.device, inputs.shape[-1]
    weights = send(fixed_random(width + 1, _TAIL_FEATURES), torch.float32, device)
    features = (inputs @ weights[1:]).add_(weights[0]).relu_()
    features = centred(features.flatten(0, 1), present.flatten()).view(len(inputs), -1)
    in_tail = send(np.arange(len(inputs)) >= np.array(starts)[:, None], torch.float32, device)
    mask = (in_tail @ present).clamp_max_(1)
    sums = centred((in_tail @ features).view(*mask.shape, _TAIL_FEATURES), mask)
    matrix = sums @ sums.mT / sums.square().sum((1, 2), keepdim=True).clamp_min(1e-20)
    for _ in range(_FLATTENINGS):  # an eigendecomposition would wait for the device
        matrix = torch.baddbmm(matrix, matrix, matrix, beta=2, alpha=-1)
    matrix.diagonal(dim1=1, dim2=2).zero_()
    return matrix, mask


def _measure_arriving(at: SitePass, lagged: Lagged, error: Tensor) -> None:
    """Attention, pooling or a higher layer may bring the origin's error straight to a timestep."""
    samples = Samples(lagged.inside.to(torch.float32))
    grads = lagged.grads.nan_to_num(0.0, 0.0, 0.0).mul_(samples.mask[..., None])
    sizes = grads.abs().amax(2)
    mean_size = sizes.sum(1) / samples.count.clamp_min(1)
    grads = grads.div_(sizes.amax(1).clamp_min(1e-37)[:, None, None])
    arriving = samples.pattern(gram(centred(grads, samples.mask)))
    likeness = samples.correlation(arriving, samples.pattern(error))
    counts = samples.count * ((samples.count >= FEWEST_SAMPLES) & (mean_size > 0))
    measure(at, Measured.ARRIVING, mean_size / mean_size[0].clamp_min(1e-37), counts, 0)
    measure(at, Measured.SAME_ERROR, likeness, counts, 0)
