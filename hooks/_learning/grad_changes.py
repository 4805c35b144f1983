"""Sees what a script does to `.grad` around an optimizer's step: clearing it, and clipping it."""

import weakref
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.private import version
from .._recording.copy_queue import CopyQueue
from .parameters import Weight, norms


class ClearingWatch:
    """Tells whether gradients are cleared between an optimizer's steps, for one update per check.

    `.grad` is read before every backward pass in between, since accumulation, or another model's
    loss, may add to it before it is cleared. It counts as cleared if it is None or all zeros, so
    `zero_grad` need not be called.
    """

    def __init__(self, copy_queue: CopyQueue) -> None:
        self._copy_queue = copy_queue
        self._uncleared: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
        """By optimizer, the parameters not yet seen to be cleared since its step."""
        self._missed: Counter[str] = Counter()
        self._followed: Counter[str] = Counter()

    def restart(self) -> None:
        """Stops following the optimizers. An update that is still in progress is not counted."""
        for uncleared in self._uncleared.values():
            self._followed.subtract(uncleared)
        self._uncleared.clear()

    @property
    def is_following(self) -> bool:
        """Some gradient has not been seen to be cleared since its optimizer's step."""
        return any(self._uncleared.values())

    @property
    def is_done(self) -> bool:
        """Whether an optimizer has stepped in this check, and no gradient is still followed."""
        return bool(self._uncleared) and not self.is_following

    def on_optimizer_step(self, optimizer: Any, names: set[str]) -> None:
        """Called before the next pass. `names` are the model's parameters that it holds."""
        if optimizer not in self._uncleared:
            self._uncleared[optimizer] = names
            self._followed.update(names)
        else:
            uncleared = self._uncleared[optimizer]
            self._uncleared[optimizer] = set()
            # The norms may still be copying from the GPU. The queue runs this callback after
            # theirs.
            self._copy_queue.read([], lambda _: self._missed.update(uncleared))

    def before_pass(self, found: dict[Weight, Tensor], is_complete: bool) -> None:
        """Notes which gradients have been cleared.

        `is_complete` is False for `autograd.grad`. The script then sets `.grad` by hand, so all
        gradients count as cleared.
        """
        for uncleared in self._uncleared.values():
            grads = {
                w.name: x.grad for w, x in found.items() if w.name in uncleared and is_complete
            }
            kept = {name: grad for name, grad in grads.items() if grad is not None}
            uncleared.intersection_update(kept)
            if kept:
                self._copy_queue.read(
                    norms(kept.values()), partial(_drop_zeros, uncleared, [*kept])
                )

    def not_cleared(self, weights: list[Weight]) -> list[Weight]:
        """The parameters whose gradient was not cleared in at least half of the updates."""
        missed, followed = self._missed, self._followed
        return [w for w in weights if missed[w.name] >= max(2, followed[w.name] / 2)]


def _drop_zeros(uncleared: set[str], names: list[str], parts: list[Tensor]) -> None:
    sizes = torch.cat(parts).tolist()
    uncleared.difference_update(name for name, size in zip(names, sizes, strict=True) if not size)


class ClippingWatch:
    """Tells whether the script changes gradients in place before the optimizer's step.

    Clipping does so even if the norm is under its bound, and a script that clips is not advised to.
    This watches the version counter of the smallest `.grad`, so nothing is read from a GPU. It
    holds no parameter, as even a weak reference to one breaks `swap_tensors`.
    """

    def __init__(self) -> None:
        self.is_seen = False
        self._grad: Tensor | None = None
        self._after_pass = 0

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """Called after a pass. Follows one of their gradients until the optimizer steps."""
        grads = (each.grad for each in parameters if each.grad is not None)
        # The tensor itself: a copy that is detached here would not share its counter.
        self._grad = min(grads, key=Tensor.numel, default=None)
        self.after_pass()

    def after_pass(self) -> None:
        if self._grad is not None:
            self._after_pass = version(self._grad)

    def on_optimizer_step(self) -> None:
        grad, self._grad = self._grad, None
        self.is_seen |= grad is not None and version(grad) > self._after_pass
