"""Keeps the inputs from before a window, where a detached state is carried from step to step.

The dependence test needs them to tell that the window is too short. They are never sent.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.private import readable
from .windows import TIME, Window, counted_from, padded_cat, taken

LAGS_BEFORE = 64
"""How many inputs from before the window are tested."""
_MOST_OVERLAP = 256
_MOST_STEPS = 9
_MOST_CUSTOM_STEPS = 2  # tracing a custom loop costs far more


class StepsBefore:
    """How many steps before a check must keep their inputs. Zero while all states start at zero."""

    def __init__(self) -> None:
        self.host = np.zeros(1, np.int64)
        """The number of steps. A GPU writes it asynchronously, so reading it causes no sync."""
        self._pinned: Tensor | None = None
        self._on_device: Tensor | None = None

    def note(self, window: Window, initial: Tensor | None) -> None:
        """Raises the number to what a window needs. `initial` is None if that is not known."""
        steps = -(-LAGS_BEFORE // window.present.shape[TIME])
        steps = min(steps, _MOST_CUSTOM_STEPS if initial is None else _MOST_STEPS)
        if steps <= self.host[0]:
            return
        if initial is not None and initial.is_cuda:
            self._raise_later(initial.any()[None] * steps)
        elif initial is None or not readable(initial) or initial.any():
            self.host[0] = steps

    def _raise_later(self, steps: Tensor) -> None:
        if self._pinned is None:
            self._pinned = torch.from_numpy(self.host).pin_memory()
            self.host = self._pinned.numpy()
        if self._on_device is not None and self._on_device.device == steps.device:
            steps = torch.maximum(steps, self._on_device)
        self._on_device = steps.clamp_min_(int(self.host[0]))
        self._pinned.copy_(steps, non_blocking=True)


class Inputs(NamedTuple):
    """Inputs and their mask, with the axes of a `Window`."""

    values: Tensor
    present: Tensor

    def extended(self, earlier: "Inputs | None") -> "Inputs":
        """These inputs, and further back those of `earlier`."""
        if earlier is None:
            return self
        return Inputs._make(padded_cat(pair, TIME) for pair in zip(self, earlier, strict=True))


class EarlierWindows:
    """Keeps the last step's inputs and states, to extend the next window backwards."""

    def __init__(self) -> None:
        self._last: tuple[int, Inputs, Tensor] | None = None
        """The last window's step, inputs and states."""

    def advance(self, step: int, window: Window, initial: Tensor | None, keep: bool) -> Inputs:
        """A window's inputs, with those from before it if the last step was kept.

        A custom loop's `initial` state is not known, so its windows are taken to follow one
        another. If they do not, the test finds no dependence.
        """
        last, self._last = self._last, None
        inputs = Inputs(window.inputs, window.present)
        if last and last[0] == step - 1 and _are_alike(last[2], window.states):
            inputs = inputs.extended(_inputs_before(*last[1:], window, initial))
        if keep:
            kept = Inputs._make(each[:, : _MOST_OVERLAP + LAGS_BEFORE].clone() for each in inputs)
            self._last = step, kept, window.states[:, :_MOST_OVERLAP].clone()
        return inputs


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.shape[TIME + 1 :] == b.shape[TIME + 1 :] and a.device == b.device


def _inputs_before(last: Inputs, states: Tensor, window: Window, initial: Tensor | None) -> Inputs:
    """Returns the inputs before a window.

    Windows may overlap, so each sample's initial state is looked up among the last `states`.
    """
    is_carried = window.present[:, -1:]
    if initial is None:
        start = torch.zeros_like(is_carried, dtype=torch.int64)
    else:
        distance, start = (states - initial).square().sum(-1).min(TIME, keepdim=True)
        is_carried = is_carried & (distance < 0.05 * initial.square().sum(-1))
    time, present = counted_from(start, last.present, LAGS_BEFORE)
    return Inputs(taken(last.values, time), present & is_carried)
