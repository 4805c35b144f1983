"""What the checks of one site keep from step to step. None of it leaves the rank."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.private import readable
from .trajectory import Trajectory, counted_from, padded_cat, taken

LAGS_BEFORE = 64
"""How many inputs from before the window are tested."""
_MOST_OVERLAP = 256
_MOST_STEPS = 9
_MOST_CUSTOM_STEPS = 2  # tracing a custom loop costs far more


class _Window(NamedTuple):
    """The end of one step's window. Its inputs go on into the windows before it."""

    step: int
    inputs: Tensor
    present: Tensor
    states: Tensor


class EarlierWindows:
    """Follows a state that is carried, detached, from one step's window to the next."""

    def __init__(self) -> None:
        self.steps_wanted = 0
        """How many steps before a check are to be kept. None are while the state starts at zero."""
        self._last: _Window | None = None

    def advance(
        self, step: int, window: Trajectory, initial: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tensor] | None:
        """Returns the inputs from before this window and their mask, if the last step was kept.

        `initial` is the sketch of the state that the window began with. A custom loop's is not
        known, so its windows are taken to follow one another. If they do not, nothing depends.
        """
        last, self._last = self._last, None
        steps = -(-LAGS_BEFORE // len(window.inputs))
        if initial is None:
            self.steps_wanted = min(steps, _MOST_CUSTOM_STEPS)
        elif not readable(initial) or initial.any():
            self.steps_wanted = min(steps, _MOST_STEPS)
        before = None
        if last and last.step == step - 1 and _are_alike(last.states, window.states):
            cut, is_carried = _cut(last, initial)
            index, present = counted_from(cut, last.present, min(len(last.present), LAGS_BEFORE))
            before = taken(last.inputs, index), present & is_carried
        if keep:
            inputs, present = window.inputs, window.present
            if before is not None:
                inputs = padded_cat([inputs, before[0]], 0)
                present = torch.cat((present, before[1]))
            most = _MOST_OVERLAP + LAGS_BEFORE
            kept = inputs[:most], present[:most], window.states[:_MOST_OVERLAP]
            self._last = _Window(step, *(each.clone() for each in kept))
        return before


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.shape[1:] == b.shape[1:] and a.device == b.device


def _cut(last: _Window, initial: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where each sample's initial state comes from, as windows may overlap, and whether it does."""
    if initial is None:
        return torch.zeros_like(last.present[0], dtype=torch.int64), last.present[0]
    distance, cut = (last.states - initial).square().sum(2).min(0)
    return cut, distance < 0.05 * initial.square().sum(1)
