"""Tells whether a script changes its gradients in place between backward and the optimizer's step.

Clipping does, even where the norm is under its bound. So no fix advises clipping a second time.
"""

import weakref
from collections.abc import Iterable

from torch import Tensor

from .._base.private import version


class ClippingWatch:
    """Follows the `.grad` of one parameter by its version counter, which needs no device."""

    def __init__(self) -> None:
        self.is_seen = False
        self._parameter: weakref.ref[Tensor] | None = None
        self._after_pass: int | None = None

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """Called after a pass. It follows the first of these that has a gradient, or none."""
        with_grad = (weakref.ref(each) for each in parameters if each.grad is not None)
        self._parameter = next(with_grad, None)
        self.after_pass()

    def after_pass(self) -> None:
        self._after_pass = self._version()

    def on_optimizer_step(self) -> None:
        now, before = self._version(), self._after_pass
        self.is_seen |= now is not None and before is not None and now > before
        self._after_pass = None  # `zero_grad` may write to it next

    def _version(self) -> int | None:
        parameter = None if self._parameter is None else self._parameter()
        return None if parameter is None or parameter.grad is None else version(parameter.grad)
