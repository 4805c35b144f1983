"""Counting a model's steps and updates, and choosing the steps to record."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple


class StepNumber(NamedTuple):
    """Where a backward pass stands in training."""

    step: int
    update: int
    micro: int


class StepCounter:
    """Numbers one model's steps, and its optimizer's updates."""

    def __init__(self, start_step: int) -> None:
        self.now = StepNumber(start_step, 0, 0)
        """Of the step that is in progress, or comes next."""
        self._is_ours: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def count_step(self) -> None:
        """Moves on after a step."""
        step, update, micro = self.now
        self.now = StepNumber(step + 1, update, micro + 1)

    def skip(self, steps: int) -> None:
        """Passes over the numbers of steps that only other ranks took."""
        self.now = self.now._replace(step=self.now.step + steps)

    def count_update(self, optimizer: Any, parameter_ids: Callable[[], set[int]]) -> None:
        """Notes an optimizer's step. Two optimizers, or one inside another, make one update."""
        if not self.now.micro:
            return
        if not self._is_ours.get(optimizer):
            ours = parameter_ids()
            theirs = (id(each) for group in optimizer.param_groups for each in group["params"])
            # Taps alone have no parameters by which to know their optimizer.
            self._is_ours[optimizer] = not ours or not ours.isdisjoint(theirs)
        if self._is_ours[optimizer]:
            self.now = StepNumber(self.now.step, self.now.update + 1, 0)


class Schedule:
    """Chooses every `every`th step, and the next one in place of a step that was missed."""

    def __init__(self, every: int) -> None:
        self._every = every
        self.record_next = False
        """The last step that was due gave nothing, so the next is due too."""

    def is_chosen(self, step: int) -> bool:
        """Whether a step is one of those that the user asked for."""
        return step % self._every == 0

    def is_due(self, step: int) -> bool:
        """Whether a step is to be recorded."""
        return self.record_next or self.is_chosen(step)
