"""Rows of samples and timesteps, as a PackedSequence has them, and their padded form."""

import itertools
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._base.devices import send
from .chunk import Span


class Layout:
    """Timestep t has `sizes[t]` rows, longest sample first. `order` gives the caller's numbers."""

    def __init__(self, sizes: list[int], order: Tensor | None, device: torch.device) -> None:
        self.sizes, self.order, self.device = sizes, order, device
        self.steps, self.batch, self.rows = len(sizes), sizes[0], sum(sizes)
        self.dense = order is None and sizes[-1] == sizes[0]

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(self.sizes)]

    def spans(self, most_rows: int, reverse: bool) -> list[Span]:
        """Spans that cover all the rows, in the order of the forward pass."""
        spans, first, row = [], 0, 0
        for samples, same in itertools.groupby(self.sizes):
            left = len(list(same))
            count = -(-left // max(1, most_rows // samples))
            for k in range(count, 0, -1):
                steps = left // k
                spans.append(Span(first, steps, samples, row, reverse))
                first, row, left = first + steps, row + steps * samples, left - steps
        return spans[::-1] if reverse else spans

    @cached_property
    def _index(self) -> Tensor:
        """Where each row lies in `[steps * batch]`."""
        t = np.repeat(np.arange(self.steps), self.sizes)
        sample = send(np.arange(self.rows) - np.asarray(self.offsets)[t], torch.int64, self.device)
        if self.order is not None:
            sample = self.order[sample]
        return sample + send(t * self.batch, torch.int64, self.device)

    def pad(self, rows: Tensor) -> Tensor:
        """`[steps, batch, ...]` in the caller's order, zero where a sample is absent."""
        if not self.dense:
            padded = rows.new_zeros((self.steps * self.batch, *rows.shape[1:]))
            rows = padded.index_copy_(0, self._index, rows)
        return torch.unflatten(rows, 0, (self.steps, self.batch))

    def unpad(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.dense else rows.index_select(0, self._index)

    @cached_property
    def mask(self) -> Tensor | None:
        if self.sizes[-1] == self.batch:
            return None
        return self.pad(torch.ones(self.rows, dtype=torch.bool, device=self.device))

    def final_rows(self, reverse: bool) -> Tensor:
        """The row at which each sample, longest first, makes its final state."""
        sample = np.arange(self.batch)
        if reverse:
            return send(sample, torch.int64, self.device)
        lengths = np.searchsorted(-np.asarray(self.sizes), -sample)
        return send(np.asarray(self.offsets)[lengths - 1] + sample, torch.int64, self.device)
