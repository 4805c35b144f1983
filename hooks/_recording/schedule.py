"""Counting a model's steps and updates, and choosing the steps to record."""

import gc
import weakref
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .copy_queue import host_float


class StepNumber(NamedTuple):
    """A backward pass's number, the optimizer updates before it, and its index since the last."""

    step: int
    update: int
    micro: int


_step_number = partial(tuple.__new__, StepNumber)  # the constructor itself is Python


class StepCounter:
    """Numbers one model's steps, and its optimizer's updates."""

    def __init__(self, start_step: int) -> None:
        self.now = StepNumber(start_step, start_step, 0)
        """The number of the step that is in progress, or comes next."""
        self._last_optimizer: weakref.ref[Any] | None = None

    def resume(self, parameters: Collection[Tensor], pass_number: int) -> None:
        """Goes on from the count of updates of an optimizer that was loaded from a checkpoint."""
        counts = _update_counts(pass_number)
        if updates := max((counts.get(id(each), 0) for each in parameters), default=0):
            self.now = self.now._replace(update=updates)

    def count_step(self) -> None:
        """Moves on after a step."""
        step, update, micro = self.now
        self.now = _step_number((step + 1, update, micro + 1))

    def skip(self, steps: int) -> None:
        """Skips the numbers of steps that only other ranks took."""
        self.now = self.now._replace(step=self.now.step + steps)

    def count_update(self, optimizer: Any, parameters: Callable[[], Collection[Tensor]]) -> None:
        """Notes an optimizer's step. Two optimizers, or one inside another, make one update."""
        if not self.now.micro:
            return
        if (last := self._last_optimizer) is None or last() is not optimizer:
            theirs = [each for group in optimizer.param_groups for each in group["params"]]
            if not _updates(theirs, parameters()):
                return
            self._last_optimizer = weakref.ref(optimizer)
        self.now = _step_number((self.now.step, self.now.update + 1, 0))


@lru_cache(maxsize=1)  # one search serves all the models of a pass
def _update_counts(pass_number: int) -> dict[int, int]:
    """By the id of each parameter, the steps that its optimizer says it has taken."""
    classes: list[type] = [torch.optim.Optimizer]
    for each in classes:
        classes += each.__subclasses__()
    counts: dict[int, int] = {}
    # Optimizers are seen only when they step, which is after the first record is numbered.
    for found in gc.get_referrers(*classes):
        if not issubclass(type(found), torch.optim.Optimizer):
            continue
        states = vars(found).get("state", {})
        for group in vars(found).get("param_groups", ()):
            steps = (states.get(each, group).get("step") for each in group["params"])
            step = next((each for each in steps if each is not None), group.get("step"))
            if isinstance(step, int | float) or (isinstance(step, Tensor) and step.numel() == 1):
                count = int(host_float(step) if isinstance(step, Tensor) else step)
                counts |= {id(x): max(count, counts.get(id(x), 0)) for x in group["params"]}
    return counts


def _updates(optimized: list[Tensor], ours: Collection[Tensor]) -> bool:
    """Whether an optimizer of these tensors trains our parameters, or float32 copies of them."""
    if not ours:  # taps alone have no parameters by which to know their optimizer
        return True
    if not set(map(id, ours)).isdisjoint(map(id, optimized)):
        return True
    trained = [each for each in ours if each.requires_grad]
    is_half = any(each.element_size() == 2 for each in trained)
    if not is_half or any(each.dtype is not torch.float32 for each in optimized):
        return False
    # Another model's are Parameters. The copies may be flattened, and split among the ranks.
    is_same_size = sum(map(Tensor.numel, optimized)) == sum(map(Tensor.numel, trained))
    return is_same_size or not any(isinstance(each, nn.Parameter) for each in optimized)


class Schedule:
    """Chooses every `every`th step, and the next one in place of a step that was missed."""

    def __init__(self, every: int) -> None:
        self.every, self.is_paused = every, False
        self.record_next = False
        """The last selected step gave no record, so the next is recorded in its place."""

    def is_chosen(self, step: int) -> bool:
        """Whether a step is one of those that the user asked for."""
        return step % self.every == 0 and not self.is_paused

    def is_due(self, step: int) -> bool:
        """Whether a step is to be recorded."""
        return self.record_next or (step % self.every == 0 and not self.is_paused)
