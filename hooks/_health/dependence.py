"""The dependence test: does the error at the origin depend on the input some timesteps back?

The error is the gradient of the state at the origin. For the error and for each input, the test
builds a Gram matrix: the inner products between the samples of a batch. After the U-centring of
Szekely and Rizzo (2014), the correlation of two such matrices has mean 0 if the two are
independent.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sidecar.terms.health import FEWEST_SAMPLES, POOL_BELOW, POOLED_SAMPLES, Measured

from .._base.devices import send
from .._signals.masks import nonzero
from .check import Check
from .windows import (
    MOST_LAGS,
    SAMPLES,
    TIME,
    Inputs,
    Window,
    align_at,
    at_timesteps,
    first_true,
    fixed_random,
    padded_cat,
)

_TAIL_STARTS = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
_TAIL_FEATURES = 16
_FLATTENINGS = 8  # evens out the components that have over 2 ** -8 of the variance
_CHECKS_COMPARED, _FINGERPRINT_WIDTH = 10, 32
_SAME_SAMPLE = 0.9  # a cosine. It leaves room for dropout, and for an embedding that is learning


class AlignedWindow(NamedTuple):
    """A window with its samples lined up at their origins: `[sites, 1 + lags, samples, ...]`."""

    inputs: Tensor
    """Each sample's earliest input inside the window, and then its input at each lag."""
    has_input: Tensor
    grads: Tensor
    """The state at the origin, and then the gradient at each lag inside the window."""
    has_grad: Tensor

    @classmethod
    def of(cls, window: Window, inputs: Inputs) -> "AlignedWindow":
        """Aligns a window's samples. `inputs` may reach back into earlier windows."""
        origin = first_true(nonzero(window.grads, 3))
        time, present = align_at(origin, inputs.present, MOST_LAGS)
        earliest = window.present.cumsum(TIME).argmax(TIME, keepdim=True)
        values = at_timesteps(inputs.values, torch.cat((earliest, time), TIME))
        inside = present
        if inputs.present is not window.present:
            time, inside = align_at(origin, window.present, MOST_LAGS)
            present = present & inside[:, :1]
        state = at_timesteps(window.states, time[:, :1])
        grads = padded_cat((state, at_timesteps(window.grads, time)), TIME)
        has_input = torch.cat((present[:, :1], present), TIME).float()
        has_grad = has_input
        if inside is not present:
            has_grad = torch.cat((inside[:, :1], inside), TIME).float()
        return cls(_finite(values, has_input), has_input, _finite(grads, has_grad), has_grad)


def _finite(values: Tensor, mask: Tensor) -> Tensor:
    return values.nan_to_num_(0.0, 0.0, 0.0).mul_(mask[..., None])


class DependenceTest:
    """Runs the test on the sites of one module. The samples that it keeps are never sent."""

    def __init__(self) -> None:
        self._fingerprints: deque[Tensor] = deque(maxlen=_CHECKS_COMPARED)
        self._pool: AlignedWindow | None = None
        """The samples of the latest checks, if batches are small."""
        self._untested = 0

    def measure(self, check: Check, sites: Sequence[str], aligned: AlignedWindow) -> None:
        """Reports the size of the window, the samples that repeat, and the test's results."""
        samples, lengths = aligned.has_grad[:, 0].sum(1), aligned.has_grad[:, 1:].sum(TIME)
        check.report(sites, Measured.WINDOW, lengths.amax(1), samples)
        check.report(sites, Measured.LENGTH, lengths.sum(1) / samples.clamp_min(1), samples)
        if (repeated := self._share_repeated(aligned)) is not None:
            check.report(sites, Measured.REPEATED, repeated, samples)
        batch, pool, self._pool = lengths.shape[1], self._pool, None
        if batch < POOL_BELOW:
            if pool is not None:
                pairs = zip(aligned, pool, strict=True)
                pooled = (padded_cat(pair, SAMPLES)[:, :, :POOLED_SAMPLES] for pair in pairs)
                aligned = AlignedWindow._make(pooled)
            self._pool = aligned
        self._untested += batch
        if self._untested >= FEWEST_SAMPLES:
            self._untested = 0
            _test(check, sites, aligned)

    def _share_repeated(self, aligned: AlignedWindow) -> Tensor | None:
        """The share of these samples that an earlier check had too, as a mean over those checks.

        If samples repeat, a chance correlation comes back at every check. A sample with a duplicate
        in its own batch is not counted, since that suggests few possible inputs rather than reused
        data.
        """
        new, earlier = _fingerprints(aligned), list(self._fingerprints)
        self._fingerprints.append(new)
        if not earlier:
            return None
        batch, is_same = new.shape[1], new @ torch.cat((new, *earlier), 1).mT > _SAME_SAMPLE
        is_unique = is_same[..., :batch].sum(-1) == 1
        repeats = is_same[..., batch:].sum(-1).clamp_max_(len(earlier))
        return (repeats * is_unique).sum(1) / (len(earlier) * batch)


def _fingerprints(aligned: AlignedWindow) -> Tensor:
    """A random projection of each sample's inputs to unit length, less their mean over time."""
    mask = aligned.has_grad[:, 1:, :, None]
    inputs = aligned.inputs[:, 1 : 1 + mask.shape[TIME]]
    mean = (inputs * mask).sum(TIME, keepdim=True) / mask.sum(TIME, keepdim=True).clamp_min(1)
    _, lags, samples, features = inputs.shape
    by_lag = fixed_random(MOST_LAGS, _FINGERPRINT_WIDTH, inputs.device)[:lags]
    by_feature = fixed_random(features, _FINGERPRINT_WIDTH, inputs.device)
    projected = (inputs - mean).mul_(mask).flatten(2).mT @ by_lag
    marks = (projected.unflatten(1, (samples, features)) * by_feature).sum(2)
    return torch.nn.functional.normalize(marks, dim=2, eps=1e-30)


def _test(check: Check, sites: Sequence[str], aligned: AlignedWindow) -> None:
    """Correlates the error with each input, each tail of inputs, and each lag's gradient."""
    inputs = _standardised(aligned.inputs, aligned.has_input)
    sizes = aligned.grads.abs().amax(-1)
    grads = aligned.grads / sizes.amax(SAMPLES).clamp_min_(1e-37)[..., None, None]
    masks = [aligned.has_input, aligned.has_grad]
    grams = [_gram(_centred(inputs, masks[0])), _gram(_centred(grads, masks[1]))]
    lags = inputs.shape[TIME] - 1
    if starts := tuple(start for start in _TAIL_STARTS if start < lags - 1):
        tails, has_tail = _tails(inputs[:, 1:], aligned.has_input[:, 1:], starts)
        grams, masks = [*grams, tails], [*masks, has_tail]
    del inputs, grads
    gram, mask = torch.cat(grams, TIME), torch.cat(masks, TIME)
    del grams
    gram.diagonal(dim1=-2, dim2=-1).zero_()
    state, end = 1 + lags, 1 + lags + sizes.shape[TIME]
    samples = mask.sum(SAMPLES)
    found = _correlations(gram, gram[:, state : state + 2], mask, samples)
    with_error, with_state, of_both = found[..., 0, 2], found[..., 0, 1], found[..., 1, 2]
    # Subtract what the state explains: an input that it still holds has not been forgotten.
    values = with_error.addcmul(with_state, of_both, value=-1)
    counts = torch.threshold(samples, FEWEST_SAMPLES - 1, 0)

    check.report(sites, Measured.FIRST, values[:, 0], counts[:, 0])
    check.report(sites, Measured.DEPENDENCE, values[:, 1:state], counts[:, 1:state], 0)
    if starts:
        _, rows = _tail_indices(lags, starts, values.device)
        both = torch.stack((values[:, end:], counts[:, end:]))
        by_lag = both.new_zeros(2, len(sites), starts[-1] + 1).index_copy_(2, rows, both)
        check.report(sites, Measured.TAIL, by_lag[0], by_lag[1], 0)
    # Attention, pooling or a higher layer may bring the origin's error straight to a timestep.
    arriving = slice(state + 1, end)
    size = sizes[:, 1:].sum(SAMPLES) / samples[:, arriving].clamp_min(1)
    counts = counts[:, arriving] * (size > 0)
    check.report(sites, Measured.ARRIVING, size / size[:, :1].clamp_min(1e-37), counts, 0)
    check.report(sites, Measured.SAME_ERROR, with_error[:, arriving], counts, 0)


def _standardised(inputs: Tensor, mask: Tensor) -> Tensor:
    """The inputs with each feature at mean 0 and variance 1."""
    rows, weights = (TIME, SAMPLES), mask[..., None]
    count = weights[:, 1:].sum(rows, keepdim=True).clamp_min_(1)
    mean = inputs[:, 1:].sum(rows, keepdim=True) / count
    inputs = inputs.addcmul(mean, weights, value=-1)
    spread = (inputs[:, 1:].square().sum(rows, keepdim=True) / count).sqrt_()
    return inputs.div_(spread.add_(mean.abs(), alpha=1e-5).add_(1e-20))


def _centred(values: Tensor, mask: Tensor) -> Tensor:
    """`[..., samples, features]` less the mean of the samples in `mask`. The others must be 0."""
    weights = mask[..., None]
    mean = values.sum(-2, keepdim=True) / weights.sum(-2, keepdim=True).clamp_min_(1)
    return values.addcmul(mean, weights, value=-1)


def _gram(values: Tensor) -> Tensor:
    return values @ values.mT


@lru_cache(maxsize=16)
def _tail_indices(
    lags: int, starts: tuple[int, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """A mask of the lags in each tail, and each tail's first lag."""
    in_tail = np.arange(lags) >= np.array(starts)[:, None]
    return send(in_tail, torch.float32, device), send(starts, torch.int64, device)


def _tails(inputs: Tensor, mask: Tensor, starts: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Gram matrices of tails, which find a dependence whose lag differs between samples.

    A tail is all the inputs from some lag backwards.

    Random ReLU features are summed over those lags. Their components are then evened out, so that
    a rare event counts as much as the noise that fills the other timesteps.
    """
    sites, lags, samples, width = inputs.shape
    weights = fixed_random(width + 1, _TAIL_FEATURES, inputs.device)
    features = (inputs @ weights[1:]).add_(weights[0]).relu_().mul_(mask[..., None])
    features = _centred(features.flatten(1, 2), mask.flatten(1)).view(sites, lags, -1)
    in_tail = _tail_indices(lags, starts, inputs.device)[0].expand(sites, -1, -1)
    has_tail = torch.bmm(in_tail, mask).clamp_max_(1)
    sums = torch.bmm(in_tail, features).view(*has_tail.shape, _TAIL_FEATURES)
    sums = _centred(sums, has_tail).flatten(0, 1)
    gram = _gram(sums).div_(sums.square().sum((1, 2), keepdim=True).clamp_min_(1e-20))
    for _ in range(_FLATTENINGS):  # an eigendecomposition would wait for the device
        gram = torch.baddbmm(gram, gram, gram, beta=2, alpha=-1)
    return gram.view(sites, -1, samples, samples), has_tail


def _correlations(grams: Tensor, shared: Tensor, mask: Tensor, samples: Tensor) -> Tensor:
    """`[sites, rows, 3, 3]`: the correlations among a row of `grams` and the two in `shared`.

    Each row has its own samples, in `mask`. Sums give the result without the centred matrices.
    """

    def row_sums(matrices: Tensor) -> Tensor:
        """`[sites, rows, matrices, samples]`, over each row's samples."""
        sums = mask @ matrices.flatten(1, 2).mT
        return torch.unflatten(sums, 2, matrices.shape[1:3]) * mask[:, :, None]

    flat = grams.flatten(2)
    own = torch.linalg.vector_norm(flat, dim=2, keepdim=True).square_()
    mixed = flat @ shared.flatten(2).mT
    pairs = row_sums((shared[:, :, None] * shared[:, None]).flatten(1, 2)).sum(-1)
    entries = own, mixed, mixed[..., :1], pairs[..., :2], mixed[..., 1:], pairs[..., 2:]
    inner = torch.unflatten(torch.cat(entries, -1), -1, (3, 3))
    sums = torch.cat((grams.sum(-1)[:, :, None], row_sums(shared)), 2)
    totals, n = sums.sum(-1, keepdim=True), samples.clamp_min(FEWEST_SAMPLES)[..., None, None]
    centring = (totals * totals.mT).div_(n - 1).sub_(_gram(sums), alpha=2)
    covariance = inner.addcdiv(centring, n - 2)
    variance, squares = (each.diagonal(dim1=-2, dim2=-1) for each in (covariance, inner))
    # What centring leaves of a quantity that does not vary is rounding error.
    varies = variance.sub(squares, alpha=1e-4) > 1e-20
    scale = variance.rsqrt().where(varies, 0)[..., None]
    return covariance.mul_(scale).mul_(scale.mT).clamp_(-1, 1)
