"""Whether two quantities vary together over the samples of a batch.

Each gives a matrix of inner products between samples. The correlation of two such matrices, after
the U-centring of Szekely and Rizzo, has the mean 0 if the quantities are independent. Sums give it
without the centred matrices, so that each lag can have its own samples at little cost.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sidecar.terms.health import FEWEST_SAMPLES


def to_unit_size(values: Tensor) -> Tensor:
    """Scales each `[samples, features]` so that its largest element is 1. Non-finite ones are 0."""
    values = values.nan_to_num(0.0, 0.0, 0.0)
    return values / values.abs().amax((-2, -1), keepdim=True).clamp_min(1e-37)


def centred(values: Tensor, mask: Tensor) -> Tensor:
    """`[..., samples, features]` less the mean of the samples in `mask`, and 0 at the others."""
    weights = mask[..., None]
    mean = (values * weights).sum(-2, keepdim=True) / weights.sum(-2, keepdim=True).clamp_min(1)
    return (values - mean).mul_(weights)


def gram(values: Tensor) -> Tensor:
    """The inner products between different samples."""
    matrix = values @ values.mT
    matrix.diagonal(dim1=-2, dim2=-1).zero_()
    return matrix


class Pattern(NamedTuple):
    """A Gram matrix, and its sums over the samples that each row of a mask has."""

    matrix: Tensor
    """`[samples, samples]`, or one for each row, which is zero outside its samples."""
    sums: Tensor
    size: Tensor
    """Its norm after centring."""


class Samples:
    """Rows of a mask, `[rows, samples]` in float32. Every result has a value for each row."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self.count = mask.sum(1)
        self._n = self.count.clamp_min(FEWEST_SAMPLES)

    def pattern(self, matrix: Tensor) -> Pattern:
        """Prepares a result of `gram`."""
        sums = matrix.sum(-1) if matrix.dim() == 3 else (self.mask @ matrix) * self.mask
        squares = self._inner(matrix, matrix)
        variance = self._centred_inner(squares, sums, sums)
        # What centring leaves of a quantity that does not vary is rounding error.
        varies = variance > 1e-4 * squares + 1e-20
        return Pattern(matrix, sums, torch.where(varies, variance.sqrt(), torch.inf))

    def correlation(self, a: Pattern, b: Pattern) -> Tensor:
        """From -1 to 1. `b` must have one matrix for all rows."""
        inner = self._centred_inner(self._inner(a.matrix, b.matrix), a.sums, b.sums)
        return (inner / a.size / b.size).clamp_(-1, 1)

    def _inner(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dim() == 2:
            return ((self.mask @ (a * b)) * self.mask).sum(1)
        if b.dim() == 2:
            return a.flatten(1) @ b.flatten()
        return (a * b).sum((1, 2))

    def _centred_inner(self, inner: Tensor, a_sums: Tensor, b_sums: Tensor) -> Tensor:
        by_row = 2 * (a_sums * b_sums).sum(1)
        overall = a_sums.sum(1) * b_sums.sum(1) / (self._n - 1)
        return inner + (overall - by_row) / (self._n - 2)
