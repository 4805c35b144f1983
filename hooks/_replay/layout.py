"""How a batch of sequences lies in `[rows, features]`, as in a PackedSequence, and when padded."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._base.devices import send


@dataclass(frozen=True, slots=True)
class TimeSlice:
    """Consecutive timesteps that have the same samples."""

    first: int
    """The lowest of its timesteps."""
    steps: int
    samples: int
    row: int
    """The row at which timestep `first` starts."""
    reverse: bool
    """True if the forward pass ran from the highest timestep to the lowest."""

    def of(self, rows: Tensor) -> Tensor:
        """A view of its part of `[rows, features]`, as `[steps, samples, features]`."""
        part = rows[self.row : self.row + self.steps * self.samples]
        return torch.unflatten(part, 0, (self.steps, self.samples))

    def backward_order(self) -> range:
        """Its timesteps, in the order of the backward pass."""
        times = range(self.first, self.first + self.steps)
        if self.reverse:
            return times
        return times[::-1]

    def earliest(self, values: Tensor) -> Tensor:
        """The timestep of `[steps, ...]` that the forward pass ran first."""
        if self.reverse:
            return values[-1]
        return values[0]

    def last(self, values: Tensor) -> Tensor:
        """The timestep of `[steps, ...]` that the forward pass ran last."""
        if self.reverse:
            return values[0]
        return values[-1]

    def previous(self, initial: Tensor, states: Tensor) -> Tensor:
        """The state that each timestep started from, given the states that they made."""
        if self.steps == 1:
            return initial[None]
        if self.reverse:
            return torch.cat((states[1:], initial[None]))
        return torch.cat((initial[None], states[:-1]))


class Layout:
    """The rows of one call: timestep t has `sizes[t]` of them, longest sample first.

    `order[k]` is the caller's index of the k-th longest sample. None means that they are the same.
    """

    def __init__(self, sizes: list[int], order: Tensor | None, device: torch.device) -> None:
        self.sizes = sizes
        self.order = order
        self.device = device
        self.steps = len(sizes)
        self.batch = sizes[0]
        self.rows = sum(sizes)
        self.dense = order is None and sizes[-1] == sizes[0]
        """True if the rows are already `[steps, batch]` in the caller's order."""

    @cached_property
    def offsets(self) -> list[int]:
        """The row at which each timestep starts, and then the number of rows."""
        return [0, *itertools.accumulate(self.sizes)]

    def slices(self, most_rows: int, reverse: bool) -> list[TimeSlice]:
        """Cuts the timesteps into even slices, in the order of the forward pass.

        A slice has at most `most_rows` rows, unless a single timestep has more.
        """
        slices = []
        first = row = 0
        for samples, equal_sizes in itertools.groupby(self.sizes):
            steps_left = len(list(equal_sizes))
            most_steps = max(1, most_rows // samples)
            for slices_left in range(math.ceil(steps_left / most_steps), 0, -1):
                steps = steps_left // slices_left
                slices.append(TimeSlice(first, steps, samples, row, reverse))
                first += steps
                row += steps * samples
                steps_left -= steps
        if reverse:
            slices.reverse()
        return slices

    @cached_property
    def _padded_index(self) -> Tensor:
        """Where each row lies in `[steps * batch]`."""
        t = np.repeat(np.arange(self.steps), self.sizes)
        sample = send(np.arange(self.rows) - np.asarray(self.offsets)[t], torch.int64, self.device)
        if self.order is not None:
            sample = self.order[sample]
        return sample + send(t * self.batch, torch.int64, self.device)

    def pad(self, rows: Tensor) -> Tensor:
        """The rows as `[steps, batch, ...]` in the caller's order, zero past a sample's end."""
        if not self.dense:
            padded = rows.new_zeros((self.steps * self.batch, *rows.shape[1:]))
            rows = padded.index_copy_(0, self._padded_index, rows)
        return torch.unflatten(rows, 0, (self.steps, self.batch))

    def unpad(self, padded: Tensor) -> Tensor:
        """The inverse of `pad`."""
        rows = padded.flatten(0, 1)
        if self.dense:
            return rows
        return rows.index_select(0, self._padded_index)

    @cached_property
    def mask(self) -> Tensor | None:
        """`[steps, batch]`, true where a sample is present. None if all have the same length."""
        if self.sizes[-1] == self.batch:
            return None
        return self.pad(torch.ones(self.rows, dtype=torch.bool, device=self.device))

    def final_rows(self, reverse: bool) -> Tensor:
        """The row at which each sample, longest first, makes its final state."""
        sample = np.arange(self.batch)
        if reverse:
            return send(sample, torch.int64, self.device)
        # A sample's length is the number of timesteps with more rows than its index.
        lengths = np.searchsorted(-np.asarray(self.sizes), -sample)
        return send(np.asarray(self.offsets)[lengths - 1] + sample, torch.int64, self.device)
