"""How a batch of sequences lies in `[rows, features]`, as in a PackedSequence, and when padded."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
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

    def __init__(
        self, sizes: list[int], order: Tensor | None, device: torch.device, is_packed: bool = False
    ) -> None:
        self.is_packed = is_packed
        """True if the kernel was given a PackedSequence."""
        self.sizes = sizes
        self.order = order
        self.device = device
        self.steps = len(sizes)
        self.batch = sizes[0]
        self.rows = sum(sizes)
        self.is_ragged = sizes[-1] != sizes[0]
        """True if the samples differ in length."""
        self.dense = order is None and not self.is_ragged
        """True if the rows are already `[steps, batch]` in the caller's order."""
        self._sent: dict[tuple[str, bool], Tensor] = {}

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

    def _timesteps_and_samples(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The timestep of each row, and its sample, counting from the longest."""
        t = np.repeat(np.arange(self.steps), self.sizes)
        return t, np.arange(self.rows) - np.asarray(self.offsets)[t]

    def _lengths(self) -> NDArray[np.intp]:
        """A sample's length is the number of timesteps with more rows than its index."""
        return np.searchsorted(-np.asarray(self.sizes), -np.arange(self.batch))

    def _index(self, name: str, reverse: bool, make: Callable[[], NDArray[np.intp]]) -> Tensor:
        """An index that is made on the host, and sent to the device once."""
        if (name, reverse) not in self._sent:
            self._sent[name, reverse] = send(make(), torch.int64, self.device)
        return self._sent[name, reverse]

    @cached_property
    def _padded_index(self) -> Tensor:
        """Where each row lies in `[steps * batch]`."""
        t, sample = self._timesteps_and_samples()
        if self.order is None:
            return send(t * self.batch + sample, torch.int64, self.device)
        sent = send(np.stack((t * self.batch, sample)), torch.int64, self.device)
        return sent[0] + self.order[sent[1]]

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
        if not self.is_ragged:
            return None
        return self.pad(torch.ones(self.rows, dtype=torch.bool, device=self.device))

    def final_rows(self, reverse: bool) -> Tensor:
        """The row at which each sample, longest first, makes its final state."""

        def make() -> NDArray[np.intp]:
            starts = 0 if reverse else np.asarray(self.offsets)[self._lengths() - 1]
            return np.arange(self.batch) + starts

        return self._index("final", reverse, make)

    def first(self, rows: Tensor, reverse: bool) -> Tensor:
        """Each sample's row at the timestep that the forward pass ran first."""
        if not reverse:
            return rows[: self.batch]
        return rows.index_select(0, self.final_rows(reverse=False))

    def shifted(self, rows: Tensor, initial: Tensor, reverse: bool) -> Tensor:
        """For each row, its sample's row of the timestep that ran before, or else `initial`."""
        if not self.is_ragged:
            batch = self.batch
            return torch.cat((rows[batch:], initial) if reverse else (initial, rows[:-batch]))

        def make() -> NDArray[np.intp]:
            t, sample = self._timesteps_and_samples()
            before = t + 1 if reverse else t - 1
            exists = (before >= 0) & (before < self._lengths()[sample])
            return np.where(exists, np.asarray(self.offsets)[before], self.rows) + sample

        return torch.cat((rows, initial)).index_select(0, self._index("shifted", reverse, make))

    def mirrored(self, rows: Tensor) -> Tensor:
        """The rows with each sample's timesteps in the opposite order."""

        def make() -> NDArray[np.intp]:
            t, sample = self._timesteps_and_samples()
            starts: NDArray[np.intp] = np.asarray(self.offsets)[self._lengths()[sample] - 1 - t]
            return starts + sample

        return rows.index_select(0, self._index("mirrored", False, make))
